"""Loads what has changed in the models folder, once its files have stopped changing."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from opserve._repository.layout import is_folder, is_pipeline, name_of, top_entries
from opserve._repository.repository import Repository, Scan
from opserve._repository.skipped import walk
from opserve_kernels._api import OpError

Stamps: TypeAlias = frozenset[tuple[Path, int, int, int]]
_MAX_FILES = 10_000
_log = logging.getLogger("opserve")


def _stamps(path: Path) -> Iterator[tuple[Path, int, int, int]]:
    for each in islice(walk(path, 1), _MAX_FILES):
        with suppress(OSError):
            status = each.stat()
            yield (each, 0, 0, 0) if is_folder(each) else (each, status.st_ino, status.st_size, status.st_mtime_ns)


class Poller:
    def __init__(self, repository: Repository, root: Path) -> None:
        """Note the folder's state. Make this before the models first load, so that no change is missed."""
        self._repository, self._root = repository, root
        self._seen, self._pipelines = self._survey(repository.at_start)
        self._loaded = dict(self._seen)
        self._guard = threading.Lock()

    def _survey(self, found: Scan) -> tuple[Mapping[str, Stamps], set[str]]:
        """Return the stamps of each name's files, and which of the names are pipelines."""
        base = self._root if is_folder(self._root) else self._root.parent
        files: dict[str, list[Path]] = {name: [*source.claimants] for name, source in found.models.items()}
        for path, name in found.tables.items():
            files.setdefault(name, []).append(path)
        entries, stamps = top_entries(base), {}
        for name, paths in files.items():
            own = {base / path.relative_to(base).parts[0] for path in paths if path != base}
            # A lone model's external weights lie beside it, usually under a name that starts with its own.
            prefixes = tuple(f"{name_of(entry)}.onnx" for entry in own)
            own |= {entry for entry in entries if entry.name.startswith(prefixes)}
            stamps[name] = frozenset(stamp for entry in own for stamp in _stamps(entry))
        return stamps, {name for name, source in found.models.items() if any(map(is_pipeline, source.files.values()))}

    def do_on_request(self, action: Callable[[str], list[str]], name: str) -> list[str]:
        """Load or unload a name for a caller. That then stands until the name's files change."""
        with self._guard:
            stamps = self._survey(self._repository.scan())[0].get(name)
            warnings = action(name)
            if stamps is None:
                self._loaded.pop(name, None)
            else:
                self._loaded[name] = stamps
            return warnings

    def poll(self) -> None:
        with self._guard:
            self._follow_changes()

    def _follow_changes(self) -> None:
        if not os.access(self._root, os.R_OK):  # A volume that is away for a while must not unload everything.
            return
        before, (self._seen, self._pipelines) = self._seen, self._survey(self._repository.scan())
        settled = [name for name in {*self._seen, *self._loaded} if self._seen.get(name) == before.get(name)]
        changed = [name for name in settled if self._seen.get(name) != self._loaded.get(name)]
        waiting = [name for name in self._pipelines if changed and self._repository.has_failures(name)]
        for name in sorted({*changed, *waiting} & {*settled}, key=lambda name: (name in self._pipelines, name)):
            try:
                if name in self._seen:
                    self._loaded[name] = self._seen[name]
                    self._repository.load(name)
                else:
                    del self._loaded[name]
                    self._repository.unload(name)
            except OpError as error:
                _log.warning("a change to %r is not served: %r", name, str(error))
