"""The resident tensors and keyed tables, and the transactions through which requests reach them."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from opserve._disk.catalogue import IdempotencyRecord
from opserve._disk.folder import DataFolder
from opserve._disk.snapshots import Snapshot, StoredSpec
from opserve._errors import ConflictError, NotFoundError, StartupError
from opserve._names import TABLE_PREFIX, check_tensor_name
from opserve._scheduler.context import WorkContext
from opserve._scheduler.scheduler import Scheduler
from opserve._settings import Settings
from opserve._store.budget import ALLOWANCE, Budget, MemoryAccount
from opserve._store.checkpoints import Checkpointer
from opserve._store.commits import CommitQueue
from opserve._store.device_copies import DeviceCopies
from opserve._store.idempotency import IdempotencyRecords, RecentKeys
from opserve._store.locks import Mode, NameLocks
from opserve._store.resident import Resident, SnapshotReader
from opserve._store.restoring import restore_table, restore_tensor
from opserve._store.table import Table
from opserve._store.transaction import Transaction, WriteIntent
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._api import Array, TensorSpec, TooLargeError, show


def no_table_error(stored_name: str) -> NotFoundError:
    return NotFoundError(f"there is no table {stored_name.removeprefix(TABLE_PREFIX)!r}")


def reused_key_error(key: str | None) -> ConflictError:
    return ConflictError(f"the Idempotency-Key {show(key)} was used for another request")


class Store:
    def __init__(self, settings: Settings, scheduler: Scheduler) -> None:
        self.device_copies = DeviceCopies(settings.max_device_bytes)
        self.budget = Budget(settings.max_memory_bytes, lambda: self.records.drop_expired() or self._drop_a_reader())
        self.records = IdempotencyRecords(settings.max_memory_bytes)
        self.tensors: dict[str, Resident] = {}  # Only a transaction changes this.
        self.tables: dict[str, Table] = {}  # These go by their stored names.
        self.files: Mapping[str, Resident] = {}  # The repository replaces this whole.
        self.readers: set[SnapshotReader] = set()
        # New names start above every deleted tensor's version, so no name has one twice, and nothing is kept per name.
        self.version_floor = 0
        self.folder = DataFolder(settings.data, settings.is_shard) if settings.data else None
        self.checkpointer = self.folder and Checkpointer(
            self.folder, lambda name: self.transaction(WorkContext(scheduler), [name])
        )
        self._locks = NameLocks()
        if self.folder:
            self._restore(self.folder)
            self.commits, self.recent_keys = CommitQueue(self.folder, scheduler), RecentKeys(self.folder.keys())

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

    def _drop_a_reader(self) -> bool:
        greediest = max(self.readers.copy(), key=lambda reader: reader.extra_bytes, default=None)
        if greediest is None or not greediest.extra_bytes:
            return False
        greediest.close()
        return True

    def available_bytes(self, account: MemoryAccount) -> int:
        """Return the further bytes that a request could have if it were alone. Downloads give way to it."""
        yielding = sum(reader.extra_bytes for reader in self.readers.copy()) if self.readers else 0
        free = self.budget.limit - max(self.budget.resident_bytes - yielding, 0) - account.counted
        return max(free, ALLOWANCE - account.held)  # So much is not counted, so even a full server has it.

    def find(self, name: str) -> Resident:
        """Look a tensor up. Without its lock, only its datatype, shape and version may be read."""
        resident = self.tensors.get(name) or self.files.get(name)
        if resident is None:
            check_tensor_name(name)
            raise NotFoundError(f"there is no resident tensor {name!r}")
        return resident

    def find_table(self, stored_name: str) -> Table:
        """Look a table up. Without its lock, only its schema and its state may be read."""
        if (table := self.tables.get(stored_name)) is None:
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
        snapshot = await context.on_worker(partial(self.folder.stage, spec, pieces))
        try:
            yield snapshot
        finally:
            if not snapshot.committed:
                await WorkContext(context.scheduler).on_worker(partial(self.folder.discard, snapshot))

    def stage_tensor(self, context: WorkContext, array: Array) -> AbstractAsyncContextManager[Snapshot | None]:
        return self.stage(context, TensorSpec(array.dtype, array.shape), [to_bytes(array)])

    async def earlier_reply(self, context: WorkContext, key: str, fingerprint: bytes) -> bytes | None:
        record: IdempotencyRecord | None = self.records.find_record(key)
        if self.folder and key in self.recent_keys:
            record = await context.on_worker(partial(self.folder.find_record, key))
        if record is not None and record.fingerprint != fingerprint:
            raise reused_key_error(key)
        return record and record.reply

    def _mode(self, name: str, write: WriteIntent | None, is_small: bool) -> Mode:
        if write is None:
            return Mode.SHORT_READ if is_small else Mode.READ
        if name != write.name:
            return Mode.READ
        shares_commit = is_small and self.folder and write.is_blind and write.if_version is None
        return Mode.UPDATE_ROWS if shares_commit else Mode.EXCLUSIVE

    @asynccontextmanager
    async def transaction(
        self, context: WorkContext, reads: Iterable[str], write: WriteIntent | None = None, is_small: bool = False
    ) -> AsyncIterator[Transaction]:
        """Hold the locks of all the tensors that a request names. Taking them in name order rules out deadlock.

        With `is_small`, the work may end in a `NeedsFullTurnError`.
        """
        held: list[tuple[str, bool]] = []
        names, earlier_reply = sorted({*reads, write.name} if write else {*reads}), None
        try:
            if write and write.key is not None:
                key_lock = f" {write.key}"  # No tensor's name has a space.
                held.append((key_lock, await self._locks.acquire(key_lock, Mode.EXCLUSIVE, context)))
                earlier_reply = await self.earlier_reply(context, write.key, write.fingerprint)
            while earlier_reply is None:
                for name in names:
                    overtook = await self._locks.acquire(name, self._mode(name, write, is_small), context)
                    context.is_overtaking |= overtook
                    held.append((name, overtook))
                if not (write and self.checkpointer and self.checkpointer.is_behind(write.name)):
                    context.check_active()
                    break
                for _ in names:  # The checkpoint needs the tensor's lock.
                    self._locks.release(*held.pop())
                await self.checkpointer.wait_for_progress(context)
            is_shared = write is not None and self._mode(write.name, write, is_small) is Mode.UPDATE_ROWS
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
            context.is_overtaking = False
            for lock in held:
                self._locks.release(*lock)
