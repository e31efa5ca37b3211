"""The resident tensors. A write is made durable first and only then applied, so a failed one changes nothing."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from opserve._disk.folder import DataFolder
from opserve._disk.snapshots import Snapshot
from opserve._errors import ConflictError, NotFoundError, StartupError
from opserve._names import name_problem
from opserve._store.budget import Budget, Lease, MemoryAccount
from opserve._store.device_copies import DeviceCopies
from opserve._store.idempotency import RECORD_SECONDS, IdempotencyRecord, IdempotencyRecords
from opserve._store.locks import NameLocks
from opserve._store.resident import Resident, SnapshotReader, allocate
from opserve_kernels._blocking import may_block
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import BoundOp, rows_after, write_rows, written_rows
from opserve_kernels._errors import InvalidArgumentError, TooLargeError, show

_BARE_REPLY_BYTES = 4096


class WriteIntent(NamedTuple):
    """What a request means to write."""

    name: str
    account: MemoryAccount
    if_version: int | None = None
    key: str | None = None
    fingerprint: bytes = b""


class Store:
    def __init__(self, max_bytes: int, data: Path | None, max_device_bytes: int | None) -> None:
        self.device_copies = DeviceCopies(max_device_bytes)
        self.budget = Budget(max_bytes, lambda: self._records.drop_expired() or self._drop_a_reader())
        self.files: Mapping[str, Resident] = {}  # read-only; replaced whole by the repository
        self.folder = DataFolder(data) if data else None
        self._tensors: dict[str, Resident] = {}
        self._locks = NameLocks()
        self._readers: set[SnapshotReader] = set()
        self._records = IdempotencyRecords(max_bytes)
        # New names start above every deleted tensor's version, so no name has one twice, and nothing is kept per name.
        self._version_floor = 0
        self._floor_guard = threading.Lock()
        if self.folder:
            self._restore(self.folder)

    def _restore(self, folder: DataFolder) -> None:
        for entry in folder.entries():
            try:
                (lease := Lease(self.budget)).resize(entry.spec.nbytes, f"the stored tensor {entry.name!r}")
            except TooLargeError as error:
                raise StartupError(str(error)) from None
            array = allocate(entry.spec)
            folder.restore(entry, array)
            self._tensors[entry.name] = Resident(array, entry.version, lease)
        self._version_floor = folder.version_floor()
        folder.remove_strays()

    def _drop_a_reader(self) -> bool:
        greediest = max(self._readers.copy(), key=lambda reader: reader.extra_bytes, default=None)
        if greediest is None or not greediest.extra_bytes:
            return False
        greediest.close()
        return True

    def available_bytes(self, account: MemoryAccount) -> int:
        """The further bytes that a request could have, if it were alone. Downloads give way, so they do not count."""
        yielding = sum(reader.extra_bytes for reader in self._readers.copy()) if self._readers else 0
        return self.budget.limit - max(self.budget.resident_bytes - yielding, 0) - account.counted

    def find(self, name: str) -> Resident:
        """Without the name's lock, only the result's datatype, shape and version may be read."""
        resident = self._tensors.get(name) or self.files.get(name)
        if resident is None:
            check_name(name)
            raise NotFoundError(f"there is no resident tensor {name!r}")
        return resident

    def all(self) -> dict[str, Resident]:
        return dict(sorted({**self.files, **self._tensors.copy()}.items()))

    def hidden_files(self) -> list[str]:
        """Return the names of the table files that a stored tensor hides."""
        return [name for name in self.files if name in self._tensors]

    def check_writable(self, name: str) -> None:
        check_name(name)
        if name not in self._tensors and name in self.files:
            raise ConflictError(f"{name!r} is a file in the models folder, so it is read-only")

    def stage(self, array: Array) -> AbstractContextManager[Snapshot | None]:
        """Put a whole tensor on disk, ready for `Transaction.replace`. That needs no lock."""
        return self.folder.stage(array) if self.folder else nullcontext()

    @contextmanager
    def transaction(self, reads: Iterable[str], write: WriteIntent | None = None) -> Iterator["Transaction"]:
        locks = dict.fromkeys(reads, False)
        if write is not None:
            may_block()
            locks[write.name] = True
            if write.key is not None:
                locks[f" {write.key}"] = True  # No tensor's name has a space.
        while True:
            with self._locks.holding(locks):
                if write is None or self.folder is None or not self.folder.log_is_full(write.name):
                    yield (transaction := Transaction(self, write))
                    if write is None:  # A write has checked before its commit.
                        transaction.check_files()
                    return
            self.folder.wait_for_checkpoint(write.name)  # The checkpoint needs the tensor's lock.


def check_name(name: str) -> None:
    if problem := name_problem(name):
        raise InvalidArgumentError(f"{show(name)} cannot name a tensor: {problem}")


class Transaction:
    """A request's hold on the tensors that it names. It may make its one write."""

    def __init__(self, store: Store, write: WriteIntent | None) -> None:
        self._store = store
        self._write = write
        self._read: dict[int, Resident] = {}  # by the identity of their arrays
        self.versions: dict[str, int] = {}  # of what was read
        self.earlier_reply = None if write is None else self._earlier_reply(write)
        if write is not None and self.earlier_reply is None:
            store.check_writable(write.name)
            current = store._tensors.get(write.name)
            found = current.version if current else 0
            if write.if_version not in (None, found):
                state = f"is at version {found}" if current else "does not exist"
                raise ConflictError(f"if_version is {write.if_version}, but {write.name!r} {state}")
            self.next_version = (found or store._version_floor) + 1

    def _earlier_reply(self, write: WriteIntent) -> bytes | None:
        record = None if write.key is None else (self._store.folder or self._store._records).find_record(write.key)
        if record is not None and record.fingerprint != write.fingerprint:
            raise ConflictError(f"the Idempotency-Key {show(write.key)} was used for another request")
        return record and record.reply

    @property
    def keeps_reply(self) -> bool:
        return self._write is not None and self._write.key is not None

    def read(self, name: str) -> Array:
        resident = self._store.find(name)
        if resident.file is not None:
            may_block()  # Its pages may be on disk.
            if resident.file.has_changed():
                resident.file.reload()
                resident = self._store.find(name)
        self.versions[name] = resident.version
        self._read[id(resident.array)] = resident
        if resident.file is not None:
            resident.file.check_unchanged()
        return resident.array

    def check_files(self) -> None:
        """Refuse to go on if a table file changed while it was being read."""
        for resident in self._read.values():
            if resident.file is not None:
                resident.file.check_unchanged()

    def on_device(self, tensor: Array) -> Array:
        """The device's copy of a tensor that this access has read. Any other tensor stays as it is."""
        resident = self._read.get(id(tensor))
        return tensor if resident is None else self._store.device_copies.of(resident)

    @property
    def _account(self) -> MemoryAccount:
        assert self._write is not None
        return self._write.account

    def reserve(self, nbytes: int, what: str) -> None:
        self._account.reserve(nbytes, what)

    def open_reader(self, name: str) -> SnapshotReader:
        """A view that stays steady after this access ends."""
        return SnapshotReader(self._read[id(self.read(name))], self._store.budget, self._store._readers)

    @contextmanager
    def _committing(self, reply: bytes) -> Iterator[tuple[str, IdempotencyRecord | None]]:
        assert self._write is not None
        self.check_files()
        name, account, _, key, fingerprint = self._write
        record = None if key is None else IdempotencyRecord(key, fingerprint, reply, time.time() + RECORD_SECONDS)
        if record is None or self._store.folder:
            yield name, record
            return
        counted = len(reply) if len(reply) > _BARE_REPLY_BYTES else 0  # Only one with outputs is worth it.
        account.reserve(counted, "keeping the reply")
        yield name, record
        self._store._records.add(record, account.transfer(counted))

    def replace(self, array: Array, snapshot: Snapshot | None, reply: bytes) -> None:
        """Make `array`, which nothing else may hold, and whose bytes are set aside, the whole tensor."""
        store = self._store
        with self._committing(reply) as (name, record):
            if store.folder and snapshot:
                store.folder.commit_tensor(name, self.next_version, snapshot, record)
            old = store._tensors.get(name)
            store._tensors[name] = Resident(array, self.next_version, self._account.transfer(array.nbytes))
            if old:
                old.retire()

    def update_rows(self, bound: BoundOp, reply: bytes) -> None:
        """Run an op that writes rows of the tensor, at a cost that follows the update and not the tensor."""
        store = self._store
        with self._committing(reply) as (name, record):
            resident = store._tensors[name]
            if store.folder:
                rows, values = rows_after(bound)
                store.folder.commit_rows(name, self.next_version, rows, values, record)
                _preserve(resident, rows, values)
                if values.size:
                    resident.array.reshape(-1, values.shape[1])[rows] = values
            else:
                if resident.readers:
                    table, rows = written_rows(bound)
                    _preserve(resident, rows, table)
                write_rows(bound)
            resident.version = self.next_version

    def delete(self, reply: bytes) -> None:
        store = self._store
        with self._committing(reply) as (name, record):
            resident = store.find(name)
            if store.folder:
                store.folder.commit_delete(name, self.next_version, record)
            with store._floor_guard:
                store._version_floor = max(store._version_floor, self.next_version)
            del store._tensors[name]
            resident.retire()


def _preserve(resident: Resident, rows: Array, matrix: Array) -> None:
    for reader in resident.readers:
        reader.preserve(rows, matrix.shape[1] * matrix.itemsize)
