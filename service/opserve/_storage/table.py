"""A keyed table: a resident tensor for each column, and an index from key to row. Its rows have no gaps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve._storage.disk.changes import KeyedRows
from opserve._storage.formats.table_schema import KEY, Schema, row_bytes
from opserve._storage.resident import PIECE_BYTES, Resident, SnapshotReader
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._api import (
    SORT_COST,
    Array,
    Cost,
    TensorSpec,
    call,
    release_pages,
    usable_memory,
)
from opserve_kernels._api.tables import KeyIndex

_SMALL_SHARE = 256  # A table that takes less than about 1/256 of the budget grows by copying.
_BYTES_PER_KEY = 96  # Sorting and placing a key takes about this much in temporaries.
_MIN_RETURNED_BYTES = 1 << 18
_COLUMN_BYTES = 2048  # Even an empty column takes about this much.
_INDEX = ""  # The index's lease is kept with the columns' leases, under this name, which no column can have.


class KeyedWrite(NamedTuple):
    """A checked upsert, add or delete. `keys` is a vector, and each column a matrix with a row for each key."""

    keys: Array
    columns: Mapping[str, Array] | None  # A delete has None.
    adds: bool = False

    @property
    def nbytes(self) -> int:
        """Return about how much memory it takes to make the write."""
        columns = self.columns or {}
        return _BYTES_PER_KEY * self.keys.size + sum(values.nbytes for values in columns.values())

    @property
    def kind(self) -> object:
        """Return a value that is equal for writes which can be logged as one."""
        return None if self.columns is None else frozenset(self.columns)


class PreparedRows(NamedTuple):
    """The combined result of some writes, and the current row of each of their keys, or -1 for an absent key."""

    change: KeyedRows
    rows: Array
    table_bytes: int  # After the writes, the table has at most this many bytes.


class Table:
    def __init__(self, schema: Schema, version: int, budget: Budget, account: MemoryAccount) -> None:
        self.schema = schema
        self.index = KeyIndex()
        self._budget = budget
        self.state = version, 0  # The version and the number of rows change together, for readers without the lock.
        self._room = 0  # Memory for this many rows is reserved in the budget.
        self._memory: dict[str, Array] = {name: np.zeros((1, *shape), dtype) for name, (dtype, shape) in schema.items()}
        self._leases = {name: Lease(budget) for name in (*schema, _INDEX)}
        self.columns = {name: Resident(each[:0], 0, self._leases[name]) for name, each in self._memory.items()}
        self._reserve_room(1, account)

    @property
    def version(self) -> int:
        return self.state[0]

    @property
    def row_count(self) -> int:
        return len(self.columns[KEY].array)

    @property
    def nbytes(self) -> int:
        return self.row_count * row_bytes(self.schema)

    def spare_row(self, name: str) -> Array:
        """Return one row of a column's memory, which even an empty table has."""
        return self._memory[name][:1]

    def retire(self) -> None:
        self._leases[_INDEX].release()
        for column in self.columns.values():
            column.retire()

    def _reserve_room(self, rows: int, account: MemoryAccount) -> None:
        needs = {name: rows * spec.nbytes + _COLUMN_BYTES for name, spec in self.schema.items()}
        needs[_INDEX] = KeyIndex.nbytes_for(rows)
        extra = {name: max(nbytes - self._leases[name].nbytes, 0) for name, nbytes in needs.items()}
        account.reserve(sum(extra.values()), "the table's growth")
        for name, nbytes in extra.items():
            self._leases[name].absorb(account.transfer(nbytes))

    def _most_rows(self) -> int:
        return min(self._budget.limit, usable_memory()) // row_bytes(self.schema)

    def _is_small(self, rows: int) -> bool:
        share = self._most_rows() // _SMALL_SHARE
        power_of_two = (1 << share.bit_length()) // 2  # This rounds down, since a small table's room doubles.
        return rows <= power_of_two

    def _make_room(self, rows: int, account: MemoryAccount) -> None:
        """Make room for so many rows. That changes no row, so it may come before the commit.

        A large table reserves address space for the whole budget, and the system adds pages as they are written.
        """
        if rows > self._room:
            if self._is_small(rows):
                room = capacity = 1 << (rows - 1).bit_length()
            else:
                room = rows
                capacity = max(self._most_rows(), rows)
            self._reserve_room(room, account)
            for name, (dtype, shape) in self.schema.items():
                if capacity > len(self._memory[name]):
                    old = self.columns[name].array
                    memory = aligned_buffer(capacity * self.schema[name].nbytes, empty=np.zeros)
                    self._memory[name] = np.ndarray((capacity, *shape), dtype, memory)
                    self._memory[name][: len(old)] = old
                    self.columns[name].array = self._memory[name][: len(old)]
            self._room = room
        self.index.make_room(self._room, self.columns[KEY].array)

    def _resize(self, rows: int) -> None:
        for name, column in self.columns.items():
            column.array = self._memory[name][:rows]

    def _matrix(self, name: str) -> Array:
        return self.columns[name].array.reshape(self.row_count, math.prod(self.schema[name].shape))

    def arrays_to_restore(self, rows: int, account: MemoryAccount) -> list[Array]:
        """Return the columns of a new table, for a snapshot to fill. `finish_restoring` must follow."""
        self._make_room(rows, account)
        self._resize(rows)
        return [column.array for column in self.columns.values()]

    def finish_restoring(self) -> None:
        self.index.assign(self.columns[KEY].array, np.arange(self.row_count))
        self.state = self.version, self.row_count

    def _values_after(self, writes: Sequence[KeyedWrite], name: str, rows: Array, positions: Array) -> Array:
        """Apply the writes in order to a copy of one column's `rows`. `positions` maps their keys into `rows`."""
        values = np.zeros((rows.size, math.prod(self.schema[name].shape)), self.schema[name].dtype)
        if self.row_count and any(write.adds for write in writes):
            np.take(self._matrix(name), rows, 0, values, "clip")
            values[rows < 0] = 0
        for write in writes:
            assert write.columns is not None
            own = positions[: write.keys.size]
            if write.adds:
                call("scatter_nd_add_", x=values, index=own[:, None], updates=write.columns[name])
            else:  # The last duplicate wins. This needs no compiled loop, which a commit must not wait for.
                distinct, from_the_end = np.unique(own[::-1], return_index=True)
                values[distinct] = write.columns[name][own.size - 1 - from_the_end]
            positions = positions[write.keys.size :]
        return values

    def cost_of(self, write: KeyedWrite) -> Cost:
        """Estimate `prepare` and `apply` for one write."""
        count = write.keys.size
        nbytes = count * (SORT_COST + 8 * row_bytes(self.schema))
        rows = self.row_count + count
        if write.columns is not None and rows > self._room:
            if self._is_small(self._room):  # Its columns are about to be copied.
                nbytes += 4 * self.nbytes
            if self._is_small(self._room) or KeyIndex.nbytes_for(rows) > KeyIndex.nbytes_for(self._room):
                nbytes += 16 * KeyIndex.nbytes_for(rows)  # Its index is about to be rebuilt.
        # The write may have to wait for a reader that is copying a piece.
        has_readers = any(column.readers for column in self.columns.values())
        signature = hash((*self.schema.values(), count, write.adds, write.kind))
        return Cost(nbytes, may_wait=has_readers, signature=signature)

    def prepare(self, writes: Sequence[KeyedWrite], account: MemoryAccount) -> PreparedRows:
        """Combine writes of one `kind`, and do everything that can fail or wait. No row changes yet."""
        given = np.concatenate([write.keys for write in writes])
        ordered = np.sort(given)
        columns = writes[0].columns
        if len(writes) == 1 and not writes[0].adds and (ordered[1:] != ordered[:-1]).all():
            keys = given
            rows = self.index.find(given)
        else:
            keys, positions = np.unique(given, return_inverse=True)
            rows = self.index.find(keys)
            if columns:
                columns = {name: self._values_after(writes, name, rows, positions) for name in columns}
        row_count = self.row_count
        if columns is not None:
            row_count += int(np.count_nonzero(rows < 0))
        self._make_room(row_count, account)
        return PreparedRows(KeyedRows(keys, columns), rows, row_count * row_bytes(self.schema))

    def apply(self, prepared: PreparedRows, version: int) -> None:
        keys, columns = prepared.change
        rows = prepared.rows
        if columns is None:
            self._delete(keys[rows >= 0], rows[rows >= 0])
        else:
            self._upsert(keys, rows, columns)
        self.state = version, self.row_count

    def _upsert(self, keys: Array, rows: Array, columns: Mapping[str, Array]) -> None:
        is_new = rows < 0
        new_keys = keys[is_new]
        if new_keys.size:
            new_rows = np.arange(self.row_count, self.row_count + new_keys.size)
            rows[is_new] = new_rows
            self._resize(self.row_count + new_keys.size)
            self.index.assign(new_keys, new_rows)
            self.columns[KEY].set_rows(new_rows, new_keys[:, None])
            for name in self.schema.keys() - columns.keys() - {KEY}:  # A deleted row may have left values there.
                zeros = np.zeros((1, math.prod(self.schema[name].shape)), self.schema[name].dtype)
                self.columns[name].set_rows(new_rows, zeros)
        for name, values in columns.items():
            self.columns[name].set_rows(rows, values)

    def _delete(self, keys: Array, rows: Array) -> None:
        """Move the last rows into the gaps."""
        remaining = self.row_count - rows.size
        stays = np.ones(rows.size, bool)
        stays[rows[rows >= remaining] - remaining] = False
        gaps = rows[rows < remaining]
        moved = remaining + np.flatnonzero(stays)
        self.index.remove(keys)
        self.index.assign(self.columns[KEY].array[moved], gaps)
        for name, column in self.columns.items():
            step = max(PIECE_BYTES // self.schema[name].nbytes, 1)
            for at in range(0, gaps.size, step):
                column.set_rows(gaps[at : at + step], self._matrix(name)[moved[at : at + step]])
        self._resize(remaining)
        self._give_back_room()

    def _give_back_room(self) -> None:
        """Return the memory of deleted rows to the budget, once there is enough of it to be worth the work."""
        rows = max(self.row_count, 1)
        spare_bytes = (self._room - rows) * row_bytes(self.schema)
        is_read = any(column.readers for column in self.columns.values())  # A download may still need those rows.
        if self._is_small(self._room) or spare_bytes < _MIN_RETURNED_BYTES or is_read:
            return
        for name, spec in self.schema.items():
            release_pages(self._memory[name][rows : self._room])
            self._leases[name].try_resize(rows * spec.nbytes + _COLUMN_BYTES)
        self._room = rows


class TableReader:
    """A table's columns as of one version, one after the other, as `SnapshotReader` gives a tensor."""

    def __init__(self, table: Table, budget: Budget, open_readers: set[SnapshotReader]) -> None:
        self.version = table.version
        self._stack = ExitStack()
        self._readers = {
            name: self._stack.enter_context(SnapshotReader(column, budget, open_readers))
            for name, column in table.columns.items()
        }
        self.spec: Mapping[str, TensorSpec] = {name: reader.spec for name, reader in self._readers.items()}

    def pieces(self) -> Iterator[bytes | memoryview]:
        for reader in self._readers.values():
            with reader:
                yield from reader.pieces()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
