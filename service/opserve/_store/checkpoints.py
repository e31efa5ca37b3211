"""Replaces a tensor's snapshot once its log has grown, which bounds the folder and the time to restart."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from opserve._disk.folder import DataFolder
from opserve._errors import NotFoundError
from opserve._store.resident import SnapshotLostError, SnapshotReader
from opserve._store.store import Store

_log = logging.getLogger("opserve")
_IDLE_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_PAUSE_SECONDS = 0.005  # between batches, so that waiting writers get their turn


def _succeeds(chore: Callable[[], None]) -> bool:
    try:
        chore()
    except Exception as error:  # The log still holds every write.
        _log.warning("a checkpoint failed, and will be tried again: %r", error)
        return False
    return True


class Checkpointer:
    def __init__(self, store: Store, folder: DataFolder) -> None:
        self._store, self._folder = store, folder
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opserve-checkpoint", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Finish the checkpoint under way, and close the folder."""
        self._stopping.set()
        self._folder.has_work.set()
        self._thread.join()
        self._folder.close()

    def _run(self) -> None:
        while True:
            self._folder.has_work.clear()
            if self._stopping.is_set():
                return
            outcomes = [_succeeds(partial(self._checkpoint, name)) for name in self._folder.overdue()]
            self._folder.note_checkpoints(succeeded := _succeeds(self._prune) and all(outcomes))
            if not succeeded:
                self._stopping.wait(_RETRY_SECONDS)
            elif not outcomes:  # After a checkpoint, what was written meanwhile may already call for the next.
                self._folder.has_work.wait(_IDLE_SECONDS)

    def _prune(self) -> None:
        while self._folder.prune_some() and not self._stopping.wait(_PAUSE_SECONDS):
            pass

    def _checkpoint(self, name: str) -> None:
        with suppress(NotFoundError):
            try:
                with self._store.transaction([name]) as transaction:
                    reader = transaction.open_reader(name)
                self._save(name, reader)
            except SnapshotLostError:  # No memory for the rows written meanwhile, so writers must wait instead.
                with self._store.transaction([name]) as transaction:
                    self._save(name, transaction.open_reader(name))

    def _save(self, name: str, reader: SnapshotReader) -> None:
        with reader:
            if not self._stopping.is_set():
                self._folder.checkpoint(name, reader.version, reader.spec, reader.pieces())
