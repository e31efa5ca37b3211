"""Replaces a tensor's or a table's snapshot once its log has grown, which bounds the folder and the time to restart."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING

from opserve._runtime.context import WorkContext
from opserve._runtime.errors import NotFoundError
from opserve._storage.disk.folder import DataFolder
from opserve._storage.resident import SnapshotLostError, SnapshotReader
from opserve._storage.tables.reader import TableReader

if TYPE_CHECKING:
    from opserve._storage.transaction import Transaction

_log = logging.getLogger("opserve")
_IDLE_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_PAUSE_SECONDS = 0.005  # Waiting writers can commit during this pause between two batches of pruning.


async def _succeeds(step: Awaitable[None]) -> bool:
    try:
        await step
    except Exception as error:  # The log still holds every write.
        _log.warning("a checkpoint failed, and will be tried again: %r", error)
        return False
    return True


async def _wait_for(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)


class Checkpointer:
    def __init__(self, folder: DataFolder, lock: Callable[[str], AbstractAsyncContextManager["Transaction"]]) -> None:
        """`lock` opens a transaction that may read one tensor."""
        self._folder = folder
        self._lock = lock
        self._has_work = asyncio.Event()
        self._stopping = asyncio.Event()
        self._waiting: list[asyncio.Future[None]] = []
        self._is_failing = False
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """Finish the checkpoint under way, and close the folder."""
        self._stopping.set()
        self._has_work.set()
        if self._task is not None:
            await self._task
        self._folder.close()

    def note_write(self, name: str) -> None:
        if self._folder.needs_upkeep(name):
            self._has_work.set()

    def is_behind(self, name: str) -> bool:
        """Return whether a write must wait for a checkpoint. No write waits while they fail, as on a full disk."""
        return self._folder.log_is_full(name) and not self._is_failing

    async def wait_for_progress(self, context: WorkContext) -> None:
        progress = asyncio.get_running_loop().create_future()
        self._waiting.append(progress)
        await context.wait(progress)

    def _note_progress(self) -> None:
        while self._waiting:
            progress = self._waiting.pop(0)
            if not progress.cancelled():
                progress.set_result(None)

    async def _run(self) -> None:
        while not self._stopping.is_set():
            self._has_work.clear()
            overdue = await asyncio.to_thread(self._folder.overdue)
            outcomes = [await _succeeds(self._checkpoint(name)) for name in overdue]
            outcomes.append(await _succeeds(self._prune()))
            self._is_failing = not all(outcomes)
            self._note_progress()
            if self._is_failing:
                await _wait_for(self._stopping, _RETRY_SECONDS)
            elif not overdue:  # After a checkpoint, what was written meanwhile may already call for the next.
                await _wait_for(self._has_work, _IDLE_SECONDS)

    async def _prune(self) -> None:
        while await asyncio.to_thread(self._folder.prune_some) and not self._stopping.is_set():
            self._note_progress()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _checkpoint(self, name: str) -> None:
        with suppress(NotFoundError):
            try:
                async with self._lock(name) as transaction:
                    reader = transaction.open_stored(name)
                await asyncio.to_thread(self._save, name, reader)
            except SnapshotLostError:  # There is no memory for the rows written meanwhile, so writers must wait.
                async with self._lock(name) as transaction:
                    await asyncio.to_thread(self._save, name, transaction.open_stored(name))

    def _save(self, name: str, reader: SnapshotReader | TableReader) -> None:
        with reader:
            if not self._stopping.is_set():
                self._folder.checkpoint(name, reader.version, reader.spec, reader.pieces())
