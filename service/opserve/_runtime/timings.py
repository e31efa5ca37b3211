"""Where a request's time went, for its Server-Timing header and its log line."""

import time

from opserve._runtime.record import PHASES, RequestRecord

_MAX_HEADER_BYTES = 2800  # By default, nginx takes 4 KB of a reply's headers.
_MAX_NAME_LENGTH = 100
_ENTRY_BYTES = 20


def _part_seconds(record: RequestRecord) -> dict[str, dict[str, float]]:
    """Return the entries of each part. A part that ran several times has their sum."""
    parts: dict[str, dict[str, float]] = {}
    for kind, whole_name, started, ended, waited in record.parts:
        name = whole_name[-_MAX_NAME_LENGTH:]
        spent = {f"wait.{name}": waited} if kind == "step" else {}
        spent[f"{kind}.{name}"] = ended - started - waited
        entries = parts.setdefault(f"{kind}.{name}", {})
        for entry, seconds in spent.items():
            entries[entry] = entries.get(entry, 0.0) + seconds
    return parts


def milliseconds(record: RequestRecord) -> dict[str, float]:
    """Return the phases, and then the parts in order. If a header has no room for all, the quickest are left out."""
    seconds = dict(zip(PHASES, record.seconds, strict=False))
    parts = _part_seconds(record)
    room = _MAX_HEADER_BYTES
    for name in sorted(parts, key=lambda name: -sum(parts[name].values())):
        room -= sum(len(entry) + _ENTRY_BYTES for entry in parts[name])
        if room < 0:
            del parts[name]
    for entries in parts.values():
        seconds |= entries
    return {name: round(1000 * each, 3) for name, each in seconds.items()}


def server_timing(record: RequestRecord) -> str:
    entries = milliseconds(record) | {"total": 1000 * (time.monotonic() - record.started)}
    return ", ".join(f"{name};dur={each:.3f}" for name, each in entries.items())
