"""The resident tensors and keyed tables, and the transactions through which requests reach them."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TypeAlias

from opserve._runtime.budget import ALLOWANCE, Budget, Ledger, MemoryAccount
from opserve._runtime.context import WorkContext
from opserve._runtime.errors import ConflictError, NotFoundError, StartupError
from opserve._runtime.names import TABLE_PREFIX, check_tensor_name
from opserve._runtime.scheduler import Scheduler
from opserve._runtime.settings import Settings
from opserve._storage.checkpoints import Checkpointer
from opserve._storage.commits import CommitQueue
from opserve._storage.device_copies import DeviceCopies
from opserve._storage.disk.catalogue import IdempotencyRecord
from opserve._storage.disk.folder import DataFolder
from opserve._storage.disk.snapshots import Snapshot, StoredSpec
from opserve._storage.idempotency import IdempotencyRecords, RecentKeys
from opserve._storage.locks import Mode, NameLocks
from opserve._storage.resident import Resident, SnapshotReader
from opserve._storage.restoring import restore_table, restore_tensor
from opserve._storage.tables.table import Table
from opserve._storage.transaction import Transaction, WriteIntent
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._api import WAITS, Array, TensorSpec, TooLargeError, show

# This estimates, without any lock, whether a read is short enough to overtake a write, or a write to share a commit.
IsSmall: TypeAlias = Callable[[], bool]


def no_table_error(stored_name: str) -> NotFoundError:
    return NotFoundError(f"there is no table {stored_name.removeprefix(TABLE_PREFIX)!r}")


def reused_key_error(key: str | None) -> ConflictError:
    return ConflictError(f"the Idempotency-Key {show(key)} was used for another request")


class Store:
    def __init__(self, settings: Settings, scheduler: Scheduler, ledger: Ledger | None = None) -> None:
        self.scheduler = scheduler
        self.device_copies = DeviceCopies(settings.max_device_bytes)
        self.budget = Budget(settings.max_memory_bytes, self._reclaim, ledger)
        self.records = IdempotencyRecords(settings.max_memory_bytes)
        self.tensors: dict[str, Resident] = {}  # Only a transaction changes this.
        self.tables: dict[str, Table] = {}  # The keys are stored names, which start with TABLE_PREFIX.
        self.files: Mapping[str, Resident] = {}  # The repository replaces this whole.
        self.readers: set[SnapshotReader] = set()
        # A new name starts above every deleted version, so no name repeats a version and no tombstones are needed.
        self.version_floor = 0
        self.folder = DataFolder(settings.data, settings.is_shard) if settings.data else None
        self.checkpointer: Checkpointer | None = None
        self._locks = NameLocks()
        if self.folder:
            self.checkpointer = Checkpointer(self.folder, lambda name: self.transaction(WorkContext(scheduler), [name]))
            try:
                self._restore(self.folder)
            except BaseException:
                self.folder.close()  # The process may go on, and open it again.
                raise
            self.commits = CommitQueue(self.folder, scheduler)
            self.recent_keys = RecentKeys(self.folder.keys())

    def _restore(self, folder: DataFolder) -> None:
        for entry in folder.entries:
            try:
                if isinstance(entry.spec, TensorSpec):
                    self.tensors[entry.name] = restore_tensor(folder, entry, entry.spec, self.budget)
                else:
                    self.tables[entry.name] = restore_table(folder, entry, entry.spec, self.budget)
            except TooLargeError as error:
                raise StartupError(str(error)) from None
        self.version_floor = folder.version_floor
        folder.open_for_writing()

    def _reclaim(self) -> bool:
        """Drop expired records, or close the reader that holds the most memory. Return whether any was freed."""
        if self.records.drop_expired():
            return True
        greediest = max(self.readers.copy(), key=lambda reader: reader.extra_bytes, default=None)
        if greediest is None or not greediest.extra_bytes:
            return False
        greediest.close()
        return True

    def available_bytes(self, account: MemoryAccount) -> int:
        """Return how many more bytes a request could get if it were alone. Downloads are closed to make room."""
        reclaimable = sum(reader.extra_bytes for reader in self.readers.copy()) if self.readers else 0
        free = self.budget.limit - max(self.budget.resident_bytes - reclaimable, 0) - account.counted
        return max(free, ALLOWANCE - account.held)  # The allowance is outside the budget, so a full server has it too.

    def find(self, name: str) -> Resident:
        """Look a tensor up. Without its lock, only its datatype, shape and version may be read."""
        resident = self.tensors.get(name) or self.files.get(name)
        if resident is None:
            check_tensor_name(name)
            raise NotFoundError(f"there is no resident tensor {name!r}")
        return resident

    def find_table(self, stored_name: str) -> Table:
        """Look a table up. Without its lock, only its schema and its state may be read."""
        table = self.tables.get(stored_name)
        if table is None:
            raise no_table_error(stored_name)
        return table

    def all(self) -> dict[str, Resident]:
        return dict(sorted({**self.files, **self.tensors}.items()))

    def hidden_files(self) -> list[str]:
        """Return the names of the table files that a stored tensor hides."""
        return [name for name in self.files if name in self.tensors]

    def check_writable(self, name: str) -> None:
        check_tensor_name(name)
        if name not in self.tensors and name in self.files:
            raise ConflictError(f"{name!r} is a file in the models folder, so it is read-only")

    @asynccontextmanager
    async def stage(
        self, context: WorkContext, spec: StoredSpec, pieces: Iterable[Buffer]
    ) -> AsyncIterator[Snapshot | None]:
        """Put a snapshot on disk, ready for a commit. That needs no lock."""
        if self.folder is None:
            yield None
            return
        snapshot = await context.run(partial(self.folder.stage, spec, pieces), WAITS)
        try:
            yield snapshot
        finally:
            if not snapshot.committed:
                await WorkContext(context.scheduler).run(partial(self.folder.discard, snapshot), WAITS)

    def stage_tensor(self, context: WorkContext, array: Array) -> AbstractAsyncContextManager[Snapshot | None]:
        return self.stage(context, TensorSpec(array.dtype, array.shape), [to_bytes(array)])

    async def earlier_reply(self, context: WorkContext, key: str, fingerprint: bytes) -> bytes | None:
        record: IdempotencyRecord | None = self.records.find_record(key)
        if self.folder and key in self.recent_keys:
            record = await context.run(partial(self.folder.find_record, key), WAITS)
        if record is None:
            return None
        if record.fingerprint != fingerprint:
            raise reused_key_error(key)
        return record.reply

    def _modes(self, names: list[str], write: WriteIntent | None, is_small: IsSmall) -> dict[str, Mode]:
        """Choose the lock for each name. `is_small` is asked only where its answer matters."""
        if write is None:
            overtakes = self._locks.could_overtake(names) and is_small()
            return dict.fromkeys(names, Mode.SHORT_READ if overtakes else Mode.READ)
        may_share_commit = self.folder is not None and write.updates_rows_only and write.if_version is None
        write_mode = Mode.UPDATE_ROWS if may_share_commit and is_small() else Mode.EXCLUSIVE
        return {name: write_mode if name == write.name else Mode.READ for name in names}

    async def _lock_all(
        self, context: WorkContext, modes: Mapping[str, Mode], write: WriteIntent | None, held: list[tuple[str, bool]]
    ) -> None:
        """Take the locks, and add each to `held`. A write first waits for a checkpoint, if its log is full."""
        while True:
            for name, mode in modes.items():
                overtook = await self._locks.acquire(name, mode, context)
                held.append((name, overtook))
            if not (write and self.checkpointer and self.checkpointer.is_behind(write.name)):
                context.check_active()
                return
            for _ in modes:  # The checkpoint needs the tensor's lock.
                self._locks.release(*held.pop())
            await self.checkpointer.wait_for_progress(context)

    @asynccontextmanager
    async def transaction(
        self,
        context: WorkContext,
        reads: Iterable[str],
        write: WriteIntent | None = None,
        is_small: IsSmall = lambda: False,
    ) -> AsyncIterator[Transaction]:
        """Hold the locks of all the tensors that a request names. Taking them in name order rules out deadlock."""
        names = sorted({*reads, write.name} if write else {*reads})
        held: list[tuple[str, bool]] = []
        earlier_reply = None
        is_shared = False
        try:
            if write and write.key is not None:
                key_lock = f" {write.key}"  # No tensor's name has a space.
                await self._locks.acquire(key_lock, Mode.EXCLUSIVE, context)
                held.append((key_lock, False))
                earlier_reply = await self.earlier_reply(context, write.key, write.fingerprint)
            if earlier_reply is None:
                modes = self._modes(names, write, is_small)
                is_shared = Mode.UPDATE_ROWS in modes.values()
                await self._lock_all(context, modes, write, held)
            if any(name in self.files for name in names):
                context.may_use_loop = False  # A file's pages may be on disk.
            transaction = Transaction(self, context, write, earlier_reply, is_shared)
            try:
                yield transaction
            except Exception:
                if not context.is_committed:
                    transaction.check_files()  # If a file changed under the request, that is the real cause.
                raise
            if write is None:  # A write has checked before its commit.
                transaction.check_files()
        finally:
            for name, overtook in held:
                self._locks.release(name, overtook)
