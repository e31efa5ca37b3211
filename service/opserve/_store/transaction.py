"""A request's reads, and its one write. A write is made durable and only then applied, so none is ever undone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from opserve._disk.catalogue import IdempotencyRecord
from opserve._disk.snapshots import Snapshot
from opserve._errors import ConflictError
from opserve._scheduler.context import WorkContext
from opserve._store.budget import MemoryAccount
from opserve._store.idempotency import RECORD_SECONDS
from opserve._store.resident import Resident, SnapshotReader
from opserve_kernels._api import Array, RowWrite, may_block

if TYPE_CHECKING:
    from opserve._store.store import Store

_BARE_REPLY_BYTES = 4096


class WriteIntent(NamedTuple):
    """What a request means to write."""

    name: str
    account: MemoryAccount
    if_version: int | None = None
    key: str | None = None
    fingerprint: bytes = b""


class Transaction:
    """A request's hold on the tensors that it names. If it has an `earlier_reply`, it is a retry and holds none."""

    def __init__(self, store: "Store", context: WorkContext, write: WriteIntent | None, earlier_reply: bytes | None):
        self._store, self._context, self.write, self.earlier_reply = store, context, write, earlier_reply
        self._read: dict[int, Resident] = {}  # The keys are the identities of their arrays.
        self.versions_read: dict[str, int] = {}
        if write is not None and earlier_reply is None:
            store.check_writable(write.name)
            found = current.version if (current := store.tensors.get(write.name)) else 0
            if write.if_version not in (None, found):
                state = f"is at version {found}" if current else "does not exist"
                raise ConflictError(f"if_version is {write.if_version}, but {write.name!r} {state}")
            self.next_version = (found or store.version_floor) + 1

    def read(self, name: str) -> Array:
        resident = self._store.find(name)
        if resident.file is not None:
            self._context.may_use_loop = False  # Its pages may be on disk.
            may_block()
            if resident.file.has_changed():
                resident.file.reload()
                resident = self._store.find(name)
            if resident.file is not None:
                resident.file.check_unchanged()
        self.versions_read[name], self._read[id(resident.array)] = resident.version, resident
        return resident.array

    def check_files(self) -> None:
        """Refuse to go on if a table file changed while it was being read."""
        for resident in self._read.values():
            if resident.file is not None:
                resident.file.check_unchanged()

    def on_device(self, tensor: Array) -> Array:
        """Return the device's copy of a tensor that this transaction has read. Any other tensor stays as it is."""
        resident = self._read.get(id(tensor))
        return tensor if resident is None else self._store.device_copies.of(resident)

    def open_reader(self, tensor: Array) -> SnapshotReader:
        """Return a reader, which outlives this transaction, of a tensor that it has read."""
        return SnapshotReader(self._read[id(tensor)], self._store.budget, self._store.readers)

    @contextmanager
    def _committing(self, reply: bytes) -> Iterator[tuple[WriteIntent, IdempotencyRecord | None]]:
        store, write = self._store, self.write
        assert write is not None
        self.check_files()
        expires = time.time() + RECORD_SECONDS
        record = None if write.key is None else IdempotencyRecord(write.key, write.fingerprint, reply, expires)
        counted = len(reply) if len(reply) > _BARE_REPLY_BYTES and not store.folder else 0
        write.account.reserve(counted, "keeping the reply")
        yield write, record
        self._context.is_committed = True
        if store.checkpointer:
            store.checkpointer.note_write(write.name)
        elif record is not None:
            store.records.add(record, write.account.transfer(counted))

    async def replace(self, array: Array, snapshot: Snapshot | None, reply: bytes) -> None:
        """Make `array` the whole tensor. Nothing else may hold it, and its bytes must have been reserved."""
        store, version = self._store, self.next_version
        with self._committing(reply) as (write, record):
            if store.folder and snapshot:
                await self._context.on_worker(
                    partial(store.folder.commit_tensor, write.name, version, snapshot, record)
                )
            old = store.tensors.get(write.name)
            store.tensors[write.name] = Resident(array, version, write.account.transfer(array.nbytes))
            if old:
                old.retire()

    async def update_rows(self, update: RowWrite, reply: bytes) -> None:
        """Change rows of the tensor in place, at a cost that follows the update and not the tensor."""
        folder, context = self._store.folder, self._context
        with self._committing(reply) as (write, record):
            resident = self._store.tensors[write.name]
            if folder is None:
                await context.compute(partial(resident.update_rows, update))
            else:
                rows, values = await context.compute(update.preview)
                await context.on_worker(
                    partial(folder.commit_rows, write.name, self.next_version, rows, values, record)
                )
                context.is_committed = True
                await context.compute(partial(resident.set_rows, rows, values))
            resident.version = self.next_version

    async def delete(self, reply: bytes) -> None:
        store = self._store
        with self._committing(reply) as (write, record):
            store.find(write.name)
            if store.folder:
                await self._context.on_worker(
                    partial(store.folder.commit_delete, write.name, self.next_version, record)
                )
            store.version_floor = max(store.version_floor, self.next_version)
            store.tensors.pop(write.name).retire()
