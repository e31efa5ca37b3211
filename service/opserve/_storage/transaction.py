"""A request's reads, and its one write. A write is made durable and only then applied, so none is ever undone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from opserve._runtime.budget import MemoryAccount
from opserve._runtime.context import WorkContext
from opserve._runtime.errors import ConflictError
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.commits import RowsCommit, WholeCommit
from opserve._storage.disk.catalogue import IdempotencyRecord
from opserve._storage.disk.changes import Change, Deletion, Redefinition, Replacement, RowsChange
from opserve._storage.disk.folder import MAX_LOGGED_ROW_BYTES
from opserve._storage.disk.snapshots import Snapshot
from opserve._storage.formats.table_schema import Definition, Schema
from opserve._storage.idempotency import RECORD_SECONDS
from opserve._storage.resident import Resident, SnapshotReader
from opserve._storage.row_writes import RowsWrite, TableWrite, TensorWrite
from opserve._storage.tables.reader import TableReader
from opserve._storage.tables.table import Table
from opserve._storage.tables.writes import KeyedWrite
from opserve_kernels._api import Array, Device, RowWrite

if TYPE_CHECKING:
    from opserve._storage.store import Store

_UNBUDGETED_REPLY_BYTES = 4096  # A reply that is kept for a retry counts against the budget only above this size.
SHARED_UPDATE_BYTES = 1 << 20  # Larger updates go one by one, so that together they cannot overfill the log.
# This completes a write's reply once its version is final, and returns the bytes to keep for a retry.
CompleteReply: TypeAlias = Callable[[], bytes]


class WriteIntent(NamedTuple):
    """What a request means to write."""

    name: str
    account: MemoryAccount
    if_version: int | None = None
    key: str | None = None
    fingerprint: bytes = b""
    updates_rows_only: bool = False  # The request updates rows of the tensor, and does not read it in any other way.
    is_table: bool = False  # The name is the stored name of a keyed table.


class Transaction:
    """A request's access to the tensors that it has locked. With an `earlier_reply`, it is a retry and locks none."""

    def __init__(
        self,
        store: "Store",
        context: WorkContext,
        write: WriteIntent | None,
        earlier_reply: bytes | None,
        is_shared: bool,
    ) -> None:
        self._store = store
        self._context = context
        self.write = write
        self.earlier_reply = earlier_reply
        self._is_shared = is_shared  # Other row updates of the written tensor are under way too.
        self.tensors_read: dict[int, Resident] = {}  # The keys are the identities of their arrays.
        self.versions_read: dict[str, int] = {}
        if write is not None and earlier_reply is None:
            if not write.is_table:
                store.check_writable(write.name)
            current = store.tensors.get(write.name) or store.tables.get(write.name)
            found = current.version if current else 0
            if write.if_version not in (None, found):
                state = f"is at version {found}" if current else "does not exist"
                raise ConflictError(f"if_version is {write.if_version}, but {write.name!r} {state}")
            self.next_version = (found or store.version_floor) + 1

    def read(self, name: str) -> Array:
        resident = self._store.find(name)
        if resident.file is not None:
            if resident.file.has_changed():
                resident.file.reload()
                resident = self._store.find(name)
            if resident.file is not None:
                resident.file.check_unchanged()
        self.versions_read[name] = resident.version
        self.tensors_read[id(resident.array)] = resident
        return resident.array

    def read_table(self, name: str) -> Table:
        table = self._store.find_table(name)
        self.versions_read[name] = table.version
        return table

    def read_column(self, table: Table, name: str) -> Array:
        """Return the cells of a column of a table that this transaction has read."""
        column = table.columns[name].resident
        self.tensors_read[id(column.array)] = column
        return column.array

    def check_files(self) -> None:
        """Refuse to go on if a table file changed while it was being read."""
        for resident in self.tensors_read.values():
            if resident.file is not None:
                resident.file.check_unchanged()

    def is_resident(self, tensor: Array) -> bool:
        """Return whether this transaction has read the tensor from the store."""
        return id(tensor) in self.tensors_read

    def on_device(self, tensor: Array, device: Device) -> Array:
        """Return a device's copy of a tensor that this transaction has read. Any other tensor stays as it is."""
        resident = self.tensors_read.get(id(tensor))
        return tensor if resident is None else self._store.device_copies.of(resident, device)

    def open_reader(self, tensor: Array) -> SnapshotReader:
        """Return a reader, which outlives this transaction, of a tensor that it has read."""
        return SnapshotReader(self.tensors_read[id(tensor)], self._store.budget, self._store.readers)

    def open_stored(self, name: str) -> SnapshotReader | TableReader:
        """Return a reader, which outlives this transaction, of the tensor or the table with this stored name."""
        store = self._store
        if name.startswith(TABLE_PREFIX):
            return TableReader(self.read_table(name), store.budget, store.readers)
        return self.open_reader(self.read(name))

    def _record(self, complete: CompleteReply, version: int) -> IdempotencyRecord | None:
        write = self.write
        assert write is not None
        if self._is_shared:
            self.next_version = version
            self.versions_read[write.name] = version - 1
        reply = complete()
        expires = time.time() + RECORD_SECONDS
        return None if write.key is None else IdempotencyRecord(write.key, write.fingerprint, reply, expires)

    @contextmanager
    def _committing(self, complete: CompleteReply) -> Iterator[WriteIntent]:
        store = self._store
        write = self.write
        assert write is not None
        self.check_files()
        record = None if store.folder else self._record(complete, self.next_version)
        counted = 0
        if record and len(record.reply) > _UNBUDGETED_REPLY_BYTES:
            counted = len(record.reply)
        write.account.reserve(counted, "keeping the reply")
        yield write
        self._context.is_committed = True
        if record is not None:
            store.records.add(record, write.account.transfer(counted))
        if store.checkpointer:
            store.checkpointer.note_write(write.name)
            if write.key is not None:
                store.recent_keys.add(write.key)

    async def _commit_whole(self, change: Change, complete: CompleteReply) -> None:
        await self._context.run_job(self._store.commits, WholeCommit(change, partial(self._record, complete)))

    async def replace(self, array: Array, snapshot: Snapshot | None, complete: CompleteReply) -> None:
        """Make `array` the whole tensor. Nothing else may hold it, and its bytes must have been reserved."""
        store = self._store
        version = self.next_version
        with self._committing(complete) as write:
            if snapshot is not None:
                await self._commit_whole(Replacement(write.name, version, snapshot), complete)
            old = store.tensors.get(write.name)
            store.tensors[write.name] = Resident(array, version, write.account.transfer(array.nbytes))
            if old:
                old.retire()

    def can_update_rows(self, update: RowWrite) -> bool:
        """Return whether an update can be made in place. If not, the whole tensor must be replaced."""
        fits_log = update.table.shape[1] * update.table.itemsize <= MAX_LOGGED_ROW_BYTES
        if self._is_shared and not fits_log:  # The update was small when the lock was chosen.
            raise ConflictError("a tensor that this write reads was replaced while it waited; send it again")
        return fits_log or self._store.folder is None

    async def _write_rows(self, rows_of: Callable[[WriteIntent], RowsWrite], complete: CompleteReply) -> None:
        """Change rows of a tensor or a table. The cost depends on the size of the write, not of what is stored."""
        store = self._store
        context = self._context
        with self._committing(complete) as write:
            rows = rows_of(write)
            if store.folder or write.is_table:  # Otherwise the rows change in place.
                write.account.charge(rows.nbytes)
            await rows.load_loops(context)
            if store.folder is None:
                await context.run(partial(rows.apply_now, self.next_version), rows.cost())
                return
            await context.run_job(store.commits, RowsCommit(write.name, rows, partial(self._record, complete)))

    async def update_rows(self, update: RowWrite, complete: CompleteReply) -> None:
        await self._write_rows(lambda write: TensorWrite(self._store.tensors[write.name], update), complete)

    async def write_keys(self, keyed: KeyedWrite, complete: CompleteReply) -> None:
        await self._write_rows(lambda write: TableWrite(self._store.tables[write.name], keyed, write.account), complete)

    async def create_table(self, schema: Schema) -> Table:
        store = self._store
        with self._committing(bytes) as write:
            table = Table(Definition(schema), self.next_version, store.budget, write.account)
            try:
                async with store.stage(self._context, table.layout, []) as snapshot:
                    if snapshot is not None:
                        await self._commit_whole(Replacement(write.name, table.version, snapshot), bytes)
            except BaseException:
                table.retire()
                raise
            store.tables[write.name] = table
        return table

    async def redefine_table(self, definition: Definition) -> None:
        """Add columns to a table, or change its indexes. The cost does not depend on its rows."""
        with self._committing(bytes) as write:
            table = self._store.tables[write.name]
            added = table.prepare_columns(definition, write.account)
            try:
                if self._store.folder:
                    change = RowsChange(write.name, self.next_version, 1, Redefinition(definition), table.nbytes)
                    await self._commit_whole(change, bytes)
            except BaseException:
                for column in added.values():
                    column.retire()
                raise
            table.redefine(definition, added, self.next_version)

    async def delete(self, complete: CompleteReply) -> None:
        store = self._store
        with self._committing(complete) as write:
            deleted = store.find_table(write.name) if write.is_table else store.find(write.name)
            if store.folder:
                await self._commit_whole(Deletion(write.name, self.next_version), complete)
            store.version_floor = max(store.version_floor, self.next_version)
            if write.is_table:
                del store.tables[write.name]
            else:
                del store.tensors[write.name]
            deleted.retire()
