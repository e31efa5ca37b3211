"""Makes writes durable. `commit` returns only once its changes would survive a power loss."""

import errno
import logging
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from opserve._runtime.errors import StartupError, StorageFullError
from opserve._storage.disk.catalogue import Catalogue, Entry, IdempotencyRecord
from opserve._storage.disk.changes import Change, Deletion, KeyedRows, LogPart, Replacement, RowsChange
from opserve._storage.disk.epoch import Epoch
from opserve._storage.disk.last_write import LastWrite, check_not_lost
from opserve._storage.disk.layout import (
    CATALOGUE,
    INDEXES,
    LAST_WRITE,
    RESERVE,
    SNAPSHOTS,
    claim,
    damaged,
    mark_as_current,
)
from opserve._storage.disk.snapshots import Snapshot, StoredSpec, TextTarget, read_snapshot, write_snapshot
from opserve_client._wire.tensors import Buffer
from opserve_kernels._api import Array

MAX_LOGGED_ROW_BYTES = 1 << 26  # A write to longer rows is stored as a snapshot.
_MIN_LOG_BYTES = 1 << 22
_FULL_LOG = 1.5  # Writers wait when a log has this many times the size that starts a checkpoint.
_MIN_RECORD_BYTES = 1 << 14  # Even a tiny update takes as long to replay as this many bytes.
_EMPTY_RECORD_BYTES = 1 << 10
_RESERVE_BYTES = 1 << 21
_RESERVE_STEP = 1 << 17
_KEPT_FOR_DROPS = 1 << 19  # Deleting rows frees no space until a checkpoint, so it may not use this last part.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SQLITE_NO_SPACE = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_CANTOPEN")
_log = logging.getLogger("opserve")


def _deletes(change: Change) -> bool:
    if isinstance(change, RowsChange):
        return isinstance(change.rows, KeyedRows) and change.rows.columns is None
    return isinstance(change, Deletion)


class DataFolder:
    def __init__(self, root: Path, has_epoch: bool = False) -> None:
        self._root = root
        self.indexes = root / INDEXES  # What is in there can be made again, so no write waits for it.
        self._lock_file = claim(root)
        self.epoch = Epoch(root) if has_epoch else None
        with self._reading(root / CATALOGUE):
            self._catalogue = Catalogue(root / CATALOGUE)
            self.entries = self._catalogue.entries()  # These are the tensors that were there at the start.
            self.version_floor = self._catalogue.version_floor()
            self._prunable = set(self._catalogue.logged_names())
            check_not_lost(root / LAST_WRITE, {each.name: each.version for each in self.entries}, self.version_floor)
        self._guard = threading.RLock()
        self._log_bytes: Counter[str] = Counter()  # This much has been logged since each tensor's snapshot.
        self._outdated_bytes: Counter[str] = Counter()  # This much is still in the log, though a snapshot covers it.
        self._checkpoint_at: dict[str, int] = {}  # A log of this size calls for a checkpoint.
        self._failure: str | None = None

    def close(self) -> None:
        with self._guard:
            self._catalogue.close()
            self._last_write.close()
            self._lock_file.close()

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, TypeError, LookupError) as error:
            raise damaged(path, error) from None

    def read_snapshot(self, entry: Entry, into: Sequence[Array | TextTarget]) -> None:
        path = self._root / SNAPSHOTS / str(entry.snapshot)
        with self._reading(path):
            read_snapshot(path, entry.snapshot_checksum, into)

    def replay(self, entry: Entry, apply: Callable[[LogPart], object], whole_bytes: Callable[[], int]) -> None:
        """Apply what was logged since the snapshot."""
        with self._reading(self._root / CATALOGUE):
            for part in self._catalogue.logged_parts(entry):
                if part.contents:
                    apply(part)
                self._count_log(entry.name, len(part.rows) + len(part.contents), whole_bytes())

    def open_for_writing(self) -> None:
        """Migrate and tidy the folder. Call this once all tensors are restored, so that a failed start does neither."""
        try:
            mark_as_current(self._root)
            self._catalogue.use_wal()
            (self._root / f"{CATALOGUE}-journal").unlink(missing_ok=True)
            self._last_write = LastWrite(self._root / LAST_WRITE)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"the data folder {self._root} cannot be written: {error}") from None
        self._remove_strays()
        self._keep_reserve()

    def keys(self) -> Iterator[str]:
        """Yield the idempotency keys that are on record. Call this before any write."""
        return self._catalogue.keys()

    def _remove_strays(self) -> None:
        """Remove the snapshots of writes that were cut off or replaced."""
        named = {entry.snapshot for entry in self.entries}
        for path in (self._root / SNAPSHOTS).glob("[0-9a-f]" * 32 + ".npy"):
            if path.name not in named:
                _log.info("removing %s, which the catalogue does not name", path)
                path.unlink()

    def _keep_reserve(self) -> None:
        """Keep some space that only a delete may use, so that a full disk can be emptied."""
        with suppress(OSError), (self._root / RESERVE).open("ab", buffering=0) as file:
            file.write(bytes(max(_RESERVE_BYTES - file.tell(), 0)))

    def _draw_on_reserve(self, kept: int) -> bool:
        """Free another part of the reserve, and return whether there was any above `kept` bytes."""
        with suppress(OSError):
            size = (self._root / RESERVE).stat().st_size
            if size > kept:
                os.truncate(self._root / RESERVE, max(size - _RESERVE_STEP, kept))
                return True
        return False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._failure:
            raise StorageFullError(f"the data folder failed ({self._failure}), and takes no writes until a restart")
        if self.epoch:
            self.epoch.check()
        try:
            yield
        except OSError as error:
            cause = "is full" if error.errno in _NO_SPACE else "cannot be written"
            raise StorageFullError(f"the data folder {cause} ({error.strerror}); nothing was changed") from None
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", None) in _SQLITE_NO_SPACE:
                raise StorageFullError(f"the data folder is full ({error}); nothing was changed") from None
            # After a failed sync, the disk may or may not hold the write. Only a restart can tell.
            self._failure = str(error)
            raise
        finally:
            if self.epoch:  # A new owner of the folder may have read the catalogue before this write reached it.
                self.epoch.check()

    def stage(self, spec: StoredSpec, pieces: Iterable[Buffer]) -> Snapshot:
        """Write a snapshot that the catalogue does not list yet. The caller must `discard` it afterwards."""
        with self._writing():
            return write_snapshot(self._root / SNAPSHOTS, spec, pieces)

    def discard(self, snapshot: Snapshot) -> None:
        """Remove a staged snapshot, unless it was or may have been committed."""
        if not snapshot.committed and not self._failure:
            self._remove_snapshot(snapshot.file)

    def _remove_snapshot(self, file: str) -> None:
        with suppress(OSError):  # The next start removes it.
            (self._root / SNAPSHOTS / file).unlink()

    def _count_log(self, name: str, nbytes: int, whole_bytes: int) -> None:
        self._log_bytes[name] += max(nbytes, _MIN_RECORD_BYTES) if nbytes else _EMPTY_RECORD_BYTES
        self._checkpoint_at[name] = max(whole_bytes // 2, _MIN_LOG_BYTES)

    def log_is_full(self, name: str) -> bool:
        """Return whether writes have outrun the checkpoint, so that the next one must wait for it."""
        stored = self._log_bytes[name] + self._outdated_bytes[name]
        return stored > self._checkpoint_at.get(name, stored) * _FULL_LOG

    def needs_upkeep(self, name: str) -> bool:
        """Return whether a write to this tensor has left something to checkpoint or to prune."""
        return name in self._prunable or self._log_bytes[name] > self._checkpoint_at.get(name, 0)

    def find_record(self, key: str) -> IdempotencyRecord | None:
        with self._guard:
            return self._catalogue.find_record(key)

    def commit(self, changes: Sequence[Change], records: Sequence[IdempotencyRecord]) -> None:
        """Make changes to distinct tensors in one transaction. Deletions alone may use the reserve."""
        if not all(map(_deletes, changes)):
            self._commit(changes, records)
            return
        kept = 0 if all(isinstance(change, Deletion) for change in changes) else _KEPT_FOR_DROPS
        try:
            while True:
                try:
                    self._commit(changes, records)
                    return
                except StorageFullError:
                    if self._failure or not self._draw_on_reserve(kept):
                        raise
                    with self._guard, suppress(sqlite3.Error):
                        self._catalogue.reuse_wal()
        finally:
            self._keep_reserve()

    def _commit(self, changes: Sequence[Change], records: Sequence[IdempotencyRecord]) -> None:
        with self._guard:
            superseded = []
            with self._writing(), self._catalogue.transaction(records):
                for change in changes:
                    superseded += self._write(change)
            self._last_write.note(changes[-1].name, changes[-1].version)
            for change in changes:
                self._account_for(change)
        for entry in superseded:
            self._remove_snapshot(entry.snapshot)

    def _write(self, change: Change) -> list[Entry]:
        """Put a change in the catalogue, and return the entry whose snapshot it makes useless, if any."""
        if isinstance(change, RowsChange):
            self._catalogue.log_rows(change)
            return []
        superseded = self._catalogue.entries(change.name)
        if isinstance(change, Replacement):
            self._catalogue.set_snapshot(change.name, change.version, change.snapshot, change.version)
        else:
            self._catalogue.remove(change.name, change.version)
        return superseded

    def _account_for(self, change: Change) -> None:
        if isinstance(change, RowsChange):
            self._count_log(change.name, change.rows.nbytes, change.whole_bytes)
            self._log_bytes[change.name] += (change.writes - 1) * _EMPTY_RECORD_BYTES
            return
        if isinstance(change, Replacement):
            change.snapshot.committed = True
        self._checkpoint_at.pop(change.name, None)
        outdated = self._log_bytes.pop(change.name, 0)
        if outdated:
            self._outdated_bytes[change.name] += outdated
            self._prunable.add(change.name)

    def overdue(self) -> list[str]:
        with self._guard:
            return sorted(name for name, limit in self._checkpoint_at.items() if self._log_bytes[name] > limit)

    def checkpoint(self, name: str, version: int, spec: StoredSpec, pieces: Iterable[Buffer]) -> None:
        """Make `pieces`, the tensor as of `version`, its snapshot."""
        with self._guard:
            covered = self._log_bytes[name]
        snapshot = self.stage(spec, pieces)
        try:
            with self._guard:
                entry = next(iter(self._catalogue.entries(name)), None)
                if entry is None or entry.snapshot_version >= version:  # It was deleted or replaced meanwhile.
                    return
                with self._writing(), self._catalogue.transaction():
                    self._catalogue.set_snapshot(name, entry.version, snapshot, version)
                snapshot.committed = True
                self._log_bytes[name] -= covered
                self._outdated_bytes[name] += covered
                self._prunable.add(name)
            self._remove_snapshot(entry.snapshot)
        finally:
            self.discard(snapshot)

    def prune_some(self) -> bool:
        """Remove a batch of outdated updates or idempotency records, and return whether more may be left."""
        with self._guard, self._writing():
            name = next(iter(self._prunable), None)
            with self._catalogue.transaction():
                more = self._catalogue.prune_records() if name is None else self._catalogue.prune_updates(name)
            if name is not None and not more:
                self._prunable.remove(name)
                del self._outdated_bytes[name]
            return more or name is not None or self._catalogue.shrink()
