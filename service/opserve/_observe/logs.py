"""The log, as text or as JSON. A thread writes it, so that a slow reader of stderr stalls no request."""

import contextlib
import json
import logging
import queue
import sys
import threading
import time
import traceback
from datetime import UTC, datetime
from typing import Any

from opserve._observe.record import RequestRecord
from opserve._settings import Settings

_MAX_WAITING_LINES = 10_000  # Further lines are dropped.
_MAX_TEXT = 1000
_SLOW_SECONDS = 1.0
# Only errors with these codes have their messages logged. Any other may quote the caller's values.
_ABOUT_THE_SERVER = ("overloaded", "storage_full", "timeout", "disconnected", "internal")
_log = logging.getLogger("opserve")


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if frames := getattr(record, "frames", None):
            trace = {"traceback": frames}
        if self._as_json:
            return json.dumps(
                {"time": when, "level": record.levelname, "message": record.getMessage()} | fields | trace
            )
        # As JSON strings, callers' texts cannot start a line or move a terminal's cursor.
        quoted = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        return "\n".join([" ".join([when, record.levelname, record.getMessage(), *quoted]), *trace.values()])


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MAX_WAITING_LINES)
        threading.Thread(target=self._write, name="opserve-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record) + "\n")

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a thread that is stuck here would hold while the interpreter exits.
        with open(sys.stderr.fileno(), "w", 1, errors="backslashreplace", closefd=False) as stream:
            while line := self._lines.get():
                with contextlib.suppress(OSError):
                    stream.write(line)
                self._lines.task_done()

    def flush(self) -> None:
        deadline = time.monotonic() + 0.5
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


def start_logging(log_format: str) -> None:
    writer = _Writer()
    writer.setFormatter(_Lines(log_format == "json"))
    logging.basicConfig(handlers=[writer])
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)


def _frames_of(bug: Exception) -> str:
    """Return a traceback without the error's message, which may quote what the caller sent."""
    frames = "".join(traceback.format_tb(bug.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(bug).__name__}"


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self._logs_all = settings.log_format == "json" if settings.access_log is None else settings.access_log
        self._keys = sorted(filter(None, (settings.api_key, settings.read_key)), key=len, reverse=True)

    def _without_keys(self, text: str) -> str:
        """Blank the keys in a caller's text, since a caller may put one where it does not belong."""
        for key in self._keys:
            text = text.replace(key, "[key]")
        return text[:_MAX_TEXT]

    def write(self, record: RequestRecord, seconds: float, bug: Exception | None) -> None:
        if record.status == 200 and seconds < _SLOW_SECONDS and not (self._logs_all and record.kind != "probe"):
            return
        fields = {
            "request_id": self._without_keys(record.id),
            "client": record.client,
            "method": record.method,
            "path": self._without_keys(record.path),
            "status": record.status,
            "seconds": round(seconds, 6),
            "received": record.received,
            "sent": record.sent,
        }
        if record.code:
            fields["code"] = record.code
        if record.code in _ABOUT_THE_SERVER:
            fields["error"] = self._without_keys(record.error)
        extra = {"fields": fields, "frames": bug and _frames_of(bug)}
        _log.log(logging.ERROR if bug else logging.INFO, "request", extra=extra)
