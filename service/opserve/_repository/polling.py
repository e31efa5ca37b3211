"""Tells what has changed in the models folder, from the sizes and times of its files."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from opserve._repository.layout import is_folder, is_pipeline, name_of, top_entries
from opserve._repository.repository import Repository, Scan
from opserve._repository.skipped import walk

_MAX_FILES = 10_000


class Survey(NamedTuple):
    stamps: dict[str, str]  # Each name has a digest, which changes when its files do.
    pipelines: set[str]


def _file_stamps(path: Path) -> Iterator[tuple[str, int, int, int]]:
    for each in islice(walk(path, 1), _MAX_FILES):
        with suppress(OSError):
            status = each.stat()
            if is_folder(each):
                yield str(each), 0, 0, 0
            else:
                yield str(each), status.st_ino, status.st_size, status.st_mtime_ns


def survey(root: Path | None, found: Scan) -> Survey:
    if root is None:
        return Survey({}, set())
    base = root if is_folder(root) else root.parent
    files = {name: list(source.claimants) for name, source in found.models.items()}
    for path, name in found.tables.items():
        files.setdefault(name, []).append(path)
    entries = top_entries(base)
    stamps = {}
    for name, paths in files.items():
        own = {base / path.relative_to(base).parts[0] for path in paths if path != base}
        # A lone model's external weights lie beside it, usually under a name that starts with its own.
        prefixes = tuple(f"{name_of(entry)}.onnx" for entry in own)
        own |= {entry for entry in entries if entry.name.startswith(prefixes)}
        described = sorted(stamp for entry in own for stamp in _file_stamps(entry))
        stamps[name] = hashlib.sha256(ascii(described).encode()).hexdigest()
    pipelines = {name for name, source in found.models.items() if any(map(is_pipeline, source.files.values()))}
    return Survey(stamps, pipelines)


class Poller:
    def __init__(self, repository: Repository, at_start: Survey) -> None:
        """`at_start` must be from before the models first load, so that no change is missed."""
        self._repository = repository
        self._seen = at_start.stamps
        self._handled = dict(at_start.stamps)

    def note_handled(self, name: str, stamp: str | None) -> None:
        """Record that a caller has loaded or unloaded a name, so that polling leaves it until its files change."""
        if stamp is None:
            self._handled.pop(name, None)
        else:
            self._handled[name] = stamp

    def poll(self) -> list[tuple[str, bool]]:
        """Return the names whose files changed and then stayed the same for one poll, each with whether it exists."""
        repository = self._repository
        assert repository.root is not None
        if not os.access(repository.root, os.R_OK):  # A volume that is briefly unavailable must not unload everything.
            return []
        before = self._seen
        seen, pipelines = survey(repository.root, repository.scan())
        self._seen = seen
        settled = {name for name in {*seen, *self._handled} if seen.get(name) == before.get(name)}
        changed = {name for name in settled if seen.get(name) != self._handled.get(name)}
        if changed:  # A pipeline that failed may have been waiting for one of these.
            changed |= {name for name in pipelines & settled if repository.has_failures(name)}
        for name in changed:
            self.note_handled(name, seen.get(name))
        return [(name, name in seen) for name in sorted(changed, key=lambda name: (name in pipelines, name))]
