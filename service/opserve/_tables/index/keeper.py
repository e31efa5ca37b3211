"""Keeps one column's index in step with its table: loads or builds it, adds newer rows, and builds it again."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from opserve._runtime.budget import Lease
from opserve._runtime.context import WorkContext
from opserve._storage.store import Store
from opserve._storage.tables.row_labels import RowLabels
from opserve._tables.index.building import Builder, BuiltIndex
from opserve._tables.index.search import MAX_NEWER_SHARE
from opserve_kernels._api import OpError

T = TypeVar("T")
MIN_ROWS = 10_000  # An exact search of fewer rows is about as quick.
_CHANGED_SHARE = 0.5  # The index is trained again once this share of its rows has been added, replaced or deleted.
_NEWER_ROWS = 2048  # A search scans the rows that are newer than the index, until there are so many.
_IDLE_NEWER_ROWS = 64
_IDLE_SECONDS = 0.5
_RETRY_SECONDS = 10
_log = logging.getLogger("opserve")


class _StoppedError(Exception):
    """The keeper ends between two steps, since cancelling it could leave a lock held or a thread at work."""


class IndexKeeper:
    def __init__(
        self, store: Store, name: str, column: str, path: Path | None, thread: Executor, earlier: "IndexKeeper | None"
    ) -> None:
        """`earlier` had the same file, and may still be stopping."""
        self.table = store.tables[name]
        self.settings = self.table.definition.indexes[column]
        self.built: BuiltIndex | None = None
        self._store = store
        self._name = name
        self._column = column
        self._path = path
        self._thread = thread
        self._builder = Builder(self.table, column, self.settings, store.budget, self)
        self._lease = Lease(store.budget)
        self._attached: list[RowLabels] = []
        self._trained: tuple[RowLabels, int] | None = None  # These count the changes since so many rows were trained.
        self._error: str | None = None
        self._is_stopping = False
        self._is_dropped = False
        self._woken = asyncio.Event()
        self.task: asyncio.Task[None] = asyncio.create_task(self._run(earlier.task if earlier else None))

    def describe(self) -> dict[str, Any]:
        is_building = self._needs_building() or self._is_too_far_behind()
        state = "failed" if self._error else "building" if is_building else "ready"
        described = {**self.settings._asdict(), "state": state, "rows": 0, "bytes": 0, "measured_recall": 1.0}
        built = self.built
        if built:
            described["rows"] = max(self.table.state[1] - self._newer_rows(), 0)
            described["bytes"] = self._lease.nbytes + built.labels.nbytes
            described |= {"lists": built.index.list_count, **built.tuning._asdict()}
        return described | {"error": self._error} if self._error else described

    def wake(self) -> None:
        self._woken.set()

    def stop(self, is_dropped: bool) -> None:
        self._is_stopping = True
        self._is_dropped |= is_dropped
        self.wake()

    async def _with_lock(self, work: Callable[[], T]) -> T:
        async with self._store.transaction(WorkContext(self._store.scheduler), [self._name]):
            return await asyncio.to_thread(work)

    async def locked(self, work: Callable[[], T]) -> T:
        if self._is_stopping:
            raise _StoppedError
        return await self._with_lock(work)

    async def in_background(self, work: Callable[[], T]) -> T:
        if self._is_stopping:
            raise _StoppedError
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _attach(self, first: int) -> tuple[RowLabels, int]:
        """Label the rows from `first` on, and have writes keep that up. Return the labels, and the next free one."""

        def attach() -> tuple[RowLabels, int]:
            labels = RowLabels(self._column, self.table.row_count, first, self._store.budget)
            self._attached.append(labels)
            self.table.row_labels.add(labels)
            return labels, labels.count

        return await self.locked(attach)

    async def _publish(self, built: BuiltIndex | None, trained: tuple[RowLabels, int] | None) -> None:
        """Let searches use an index, or none, and drop the labels that are no longer needed."""
        self._lease.resize(built.index.nbytes_for(built.index.size) if built else 0, "the index")
        self.built = built
        self._trained = trained
        outdated = [labels for labels in self._attached if trained is None or labels is not trained[0]]

        def detach() -> None:
            for labels in outdated:
                self._attached.remove(labels)
                self.table.row_labels.remove(labels)
                labels.retire()

        if outdated:  # A search that still has the old index holds the lock too, so no write comes between.
            await self._with_lock(detach)

    def _needs_building(self) -> bool:
        if self._trained is None:
            return self.table.state[1] >= MIN_ROWS
        labels, rows = self._trained
        return labels.changes >= _CHANGED_SHARE * rows

    def _newer_rows(self) -> int:
        built = self.built
        return built.labels.count - built.label_count if built else 0

    def _is_too_far_behind(self) -> bool:
        """Return whether so many rows are newer than the index that searches are exact until it has caught up."""
        return self._newer_rows() >= max(MAX_NEWER_SHARE * self.table.state[1], _IDLE_NEWER_ROWS)

    async def _build(self) -> None:
        if self.table.state[1] < MIN_ROWS:
            await self._publish(None, None)
            return
        labels, count = await self._attach(0)
        built = await self._builder.build(labels, count, self._path) if count else None
        await self._publish(built, (labels, count))

    async def _load(self, path: Path) -> None:
        try:
            built = await self._builder.catch_up(await self._builder.load(path, self._attach))
            await self._publish(built, (built.labels, built.index.size))
        except _StoppedError:
            raise
        except Exception as error:  # Whatever is wrong with the file, the table has all that is needed.
            _log.warning("the saved index on %r of %r is not used: %r", self._column, self._name, error)
            await self._publish(None, None)

    async def _sleep(self, seconds: float | None) -> bool:
        """Wait for a write, and return whether one came in time."""
        self._woken.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), seconds)
        return self._woken.is_set()

    async def _take_step(self) -> None:
        if self._needs_building():
            await self._build()
            return
        built = self.built
        newer = self._newer_rows()
        if built is None or newer < _IDLE_NEWER_ROWS:
            await self._sleep(None)
        elif newer >= _NEWER_ROWS or self._is_too_far_behind() or not await self._sleep(_IDLE_SECONDS):
            await self._publish(await self._builder.catch_up(built), self._trained)

    async def _recover_from(self, error: Exception) -> None:
        """Give all memory back, so that searches are exact, and wait before the next try."""
        message = str(error) if isinstance(error, OpError) else f"it could not be built ({type(error).__name__})"
        if message != self._error:
            _log.warning("the index on %r of %r failed, so searches are exact: %r", self._column, self._name, error)
        had_index = self.built is not None
        await self._publish(None, None)
        if had_index:  # There may be room for a new one now.
            return
        self._error = message
        until = asyncio.get_running_loop().time() + _RETRY_SECONDS
        while not self._is_stopping and await self._sleep(until - asyncio.get_running_loop().time()):
            pass

    async def _run(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier is not None:
            await earlier
        with suppress(_StoppedError):
            if self._path is not None and self._path.exists():
                await self._load(self._path)
            while not self._is_stopping:
                try:
                    await self._take_step()
                    self._error = None
                except _StoppedError:
                    raise
                except Exception as error:
                    await self._recover_from(error)
        await self._publish(None, None)
        if self._is_dropped and self._path is not None:
            with suppress(OSError):  # The next start removes it.
                self._path.unlink()
