"""The indexes of a store's tables. Each has a keeper, and they share one thread that gives way to requests."""

import asyncio
import os
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from opserve._storage.store import Store
from opserve._tables.index import files
from opserve._tables.index.keeper import IndexKeeper
from opserve._tables.index.vector_index import index_class
from opserve_kernels._api import Caller, UnsupportedError, this_thread

_NICENESS = 10  # Under full load, building then gets about a tenth of a core.


class Indexes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "opserve-index", self._set_up_thread)
        self._keepers: dict[str, dict[str, IndexKeeper]] = {}
        self._stopping: dict[tuple[str, str], IndexKeeper] = {}

    def _set_up_thread(self) -> None:
        scheduler = self._store.scheduler
        this_thread.caller = Caller(1, scheduler.compiler)
        if sys.platform == "linux":  # There, a priority is a thread's own, and FAISS's threads inherit it.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        with suppress(UnsupportedError):  # A keeper reports that.
            index_class().use_threads(scheduler.cores)

    @staticmethod
    def check_available() -> None:
        index_class()

    def of(self, name: str) -> Mapping[str, IndexKeeper]:
        return self._keepers.get(name, {})

    def note_write(self, name: str) -> None:
        for keeper in self.of(name).values():
            keeper.wake()

    def _stop(self, name: str, column: str, keeper: IndexKeeper) -> None:
        def forget(_: object) -> None:
            if self._stopping.get((name, column)) is keeper:
                del self._stopping[name, column]

        self._stopping[name, column] = keeper
        keeper.stop(is_dropped=True)
        keeper.task.add_done_callback(forget)

    def follow(self, name: str) -> None:
        """Start and stop keepers, so that they are those that a table's definition calls for."""
        store = self._store
        table = store.tables.get(name)
        wanted = table.definition.indexes if table else {}
        keepers = {}
        for column, keeper in self._keepers.pop(name, {}).items():
            if keeper.table is table and keeper.settings == wanted.get(column):
                keepers[column] = keeper
            else:
                self._stop(name, column, keeper)
        for column in wanted.keys() - keepers.keys():
            path = files.path_of(store.folder.indexes, name, column) if store.folder else None
            keepers[column] = IndexKeeper(store, name, column, path, self._thread, self._stopping.get((name, column)))
        if keepers:
            self._keepers[name] = keepers

    def start(self) -> None:
        store = self._store
        if store.folder:
            folder = store.folder.indexes
            tables = store.tables.items()
            named = {files.path_of(folder, name, column) for name, each in tables for column in each.definition.indexes}
            for path in set(folder.glob("[0-9a-f]" * 32 + files.SUFFIX)) - named:
                path.unlink()
        for name in list(store.tables):
            self.follow(name)

    async def close(self) -> None:
        keepers = [*self._stopping.values(), *(each for table in self._keepers.values() for each in table.values())]
        for keeper in keepers:
            keeper.stop(is_dropped=False)
        await asyncio.gather(*(keeper.task for keeper in keepers))
        self._thread.shutdown()
