"""A keyed table: its columns, and an index from key to row. Its rows have no gaps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve._storage.disk.changes import KeyedRows
from opserve._storage.disk.snapshots import TableLayout
from opserve._storage.formats.table_schema import (
    KEY,
    MAX_ROW_BYTES,
    ColumnType,
    Definition,
    Schema,
    row_bytes,
    stored_columns,
)
from opserve._storage.tables.columns import Column, NumberColumn
from opserve._storage.tables.key_order import KeyOrder
from opserve._storage.tables.row_labels import RowLabels
from opserve._storage.tables.text_column import TextColumn
from opserve._storage.tables.writes import KeyedWrite, distinct, has_duplicates, values_after
from opserve_kernels._api import SORT_COST, TEXT_COST, Array, Cost, TooLargeError, usable_memory
from opserve_kernels._api.tables import KeyIndex

_SMALL_SHARE = 256  # A table that takes less than about 1/256 of the budget grows by copying.
_MIN_RETURNED_BYTES = 1 << 18
_REBUILDING_PASSES = 16


class PreparedRows(NamedTuple):
    """The combined result of some writes, and the current row of each of their keys, or -1 for an absent key."""

    change: KeyedRows
    rows: Array
    table_bytes: int  # After the writes, the table has about this many bytes.


def _new_column(column_type: ColumnType, budget: Budget) -> Column:
    return TextColumn(column_type, budget) if column_type.is_text else NumberColumn(column_type, budget)


class Table:
    def __init__(self, definition: Definition, version: int, budget: Budget, account: MemoryAccount) -> None:
        self.definition = definition
        self.state = version, 0  # The version and the number of rows change together, for readers without the lock.
        self.columns = {name: _new_column(each, budget) for name, each in stored_columns(self.schema).items()}
        self.keys = self.columns[KEY]
        self.key_order = KeyOrder(self.keys, self.rows_of_cells, budget)
        self.row_labels: set[RowLabels] = set()  # This changes only under the table's lock.
        self.row_bytes = row_bytes(self.schema)
        self._texts = [column for column in self.columns.values() if column.type.is_text]
        self._index = KeyIndex()
        self._index_lease = Lease(budget)
        self._budget = budget
        self._room = 0  # Memory for this many rows is reserved in the budget.
        self._has_deleted = False  # Memory of deleted rows may still be held.
        self._reserve_room(self.columns, 1, 1, account)

    @property
    def schema(self) -> Schema:
        return self.definition.schema

    @property
    def version(self) -> int:
        return self.state[0]

    @property
    def row_count(self) -> int:
        return len(self.keys.cells)

    @property
    def nbytes(self) -> int:
        """Return the size of a snapshot or a download."""
        return sum(column.nbytes for column in self.columns.values())

    @property
    def held_bytes(self) -> int:
        """Return what the table takes of the budget."""
        return self._index_lease.nbytes + sum(column.held_bytes for column in self.columns.values())

    @property
    def layout(self) -> TableLayout:
        text_bytes = {name: column.nbytes for name, column in self.columns.items() if column.type.is_text}
        return TableLayout(self.definition, self.row_count, text_bytes)

    def rows_of_cells(self, cells: Array) -> Array:
        """Return the row of each cell of the keys, or -1."""
        return self._index.find(cells)

    def rows_of(self, keys: Array) -> Array:
        """Return the row of each key, or -1."""
        return self._index.find(self.keys.cells_of(keys))

    def retire(self) -> None:
        self._index_lease.release()
        self.key_order.forget()
        for column in self.columns.values():
            column.retire()

    def _reserve_room(self, columns: Mapping[str, Column], room: int, capacity: int, account: MemoryAccount) -> None:
        for_index = max(KeyIndex.nbytes_for(room) - self._index_lease.nbytes, 0)
        for_columns = [column.missing_bytes(room) for column in columns.values()]
        account.reserve(for_index + sum(for_columns), "the table's growth")
        self._index_lease.absorb(account.transfer(for_index))
        for column, nbytes in zip(columns.values(), for_columns, strict=True):
            column.grow(account.transfer(nbytes), capacity)

    def _most_rows(self) -> int:
        return min(self._budget.limit, usable_memory()) // self.row_bytes

    def _is_small(self, rows: int) -> bool:
        share = self._most_rows() // _SMALL_SHARE
        power_of_two = (1 << share.bit_length()) // 2  # This rounds down, since a small table's room doubles.
        return rows <= power_of_two

    def _room_for(self, rows: int) -> int:
        return 1 << (rows - 1).bit_length() if self._is_small(rows) else rows

    def _capacity_for(self, room: int) -> int:
        """Return how many rows to get addresses for. A large table takes those for the whole budget."""
        return room if self._is_small(room) else max(self._most_rows(), room)

    def _make_room(self, rows: int, account: MemoryAccount) -> None:
        """Make room for so many rows. That changes no row, so it may come before the commit."""
        if rows > self._room:
            room = self._room_for(rows)
            self._reserve_room(self.columns, room, self._capacity_for(room), account)
            self._room = room
        self._index.make_room(self._room, self.keys.cells)

    def start_restoring(self, rows: int, account: MemoryAccount) -> None:
        """Give a new table its rows, for a snapshot to fill. `finish_restoring` must follow."""
        self._make_room(rows, account)
        for column in self.columns.values():
            column.start_with_rows(rows)

    def finish_restoring(self) -> None:
        self._index.assign(self.keys.cells, np.arange(self.row_count))
        self.state = self.version, self.row_count

    def prepare_columns(self, definition: Definition, account: MemoryAccount) -> dict[str, Column]:
        """Return the columns that `definition` adds. They must go to `redefine`, or be retired."""
        types = stored_columns(definition.schema)
        added = {name: _new_column(each, self._budget) for name, each in types.items() if name not in self.columns}
        room = max(self._room, 1)
        most_rows = self._most_rows() * self.row_bytes // row_bytes(definition.schema)
        self._reserve_room(added, room, min(self._capacity_for(room), max(most_rows, room)), account)
        for column in added.values():
            column.start_with_rows(self.row_count)
        return added

    def redefine(self, definition: Definition, added: Mapping[str, Column], version: int) -> None:
        self.columns = {**self.columns, **added}
        self._texts = [column for column in self.columns.values() if column.type.is_text]
        self.definition = definition
        self.row_bytes = row_bytes(self.schema)
        self.state = version, self.row_count

    def cost_of(self, write: KeyedWrite) -> Cost:
        """Estimate `prepare` and `apply` for one write."""
        count = write.keys.size
        nbytes = count * (SORT_COST + 8 * self.row_bytes)
        if self._texts:
            nbytes += TEXT_COST * write.nbytes + sum(column.compacting_bytes(count) for column in self._texts)
        rows = self.row_count + count
        if write.columns is not None and rows > self._room:
            if self._is_small(self._room):  # Its columns are about to be copied.
                nbytes += 4 * self.row_count * self.row_bytes
            if self._is_small(self._room) or KeyIndex.nbytes_for(rows) > self._index.nbytes:
                nbytes += _REBUILDING_PASSES * KeyIndex.nbytes_for(rows)
        if (write.columns is None or self._has_deleted) and self._index_is_sparse(self.row_count - count):
            nbytes += _REBUILDING_PASSES * self._index.nbytes
        signature = hash((*self.schema.values(), count, write.adds, write.kind))
        # The write may have to wait for a reader that is copying a piece.
        return Cost(nbytes, may_wait=self._is_being_read(), signature=signature)

    def _is_being_read(self) -> bool:
        return any(column.resident.readers for column in self.columns.values())

    def _combined(self, writes: Sequence[KeyedWrite]) -> tuple[KeyedRows, Array]:
        """Return the writes as one, with distinct keys, and the rows that those keys have."""
        first = writes[0]
        if len(writes) == 1 and not (first.reads_old_values or has_duplicates(first.keys)):
            return KeyedRows(first.keys, first.columns), self.rows_of(first.keys)
        keys, positions = distinct(np.concatenate([write.keys for write in writes]))
        rows = self.rows_of(keys)
        if first.columns is None:
            return KeyedRows(keys, None), rows
        columns = {name: values_after(writes, name, self.columns[name], rows, positions) for name in first.columns}
        return KeyedRows(keys, columns), rows

    def _reserve_texts(self, change: KeyedRows, rows: Array, account: MemoryAccount) -> None:
        assert change.columns is not None
        longest = change.row_sizes().max(initial=0)
        if longest > MAX_ROW_BYTES:
            raise TooLargeError(f"a row would have {longest} bytes; the limit is {MAX_ROW_BYTES}")
        self.keys.reserve_values(change.keys[rows < 0], account)
        for name, values in change.columns.items():
            self.columns[name].reserve_values(values, account)

    def prepare(self, writes: Sequence[KeyedWrite], account: MemoryAccount) -> PreparedRows:
        """Combine writes of one `kind`, and do everything that can fail or wait. No row changes yet."""
        change, rows = self._combined(writes)
        if writes[0].skips_absent:
            change = change.only(rows >= 0)
            rows = rows[rows >= 0]
        new_count = 0 if change.columns is None else int(np.count_nonzero(rows < 0))
        self._make_room(self.row_count + new_count, account)
        if change.columns is not None:
            if self._texts:
                self._reserve_texts(change, rows, account)
            for labels in self.row_labels:
                written = rows.size if labels.column in change.columns else new_count
                labels.reserve(self.row_count + new_count, written, account)
        return PreparedRows(change, rows, self.nbytes + new_count * self.row_bytes)

    def apply(self, prepared: PreparedRows, version: int) -> None:
        keys, columns = prepared.change
        rows = prepared.rows
        if columns is None:
            self._delete(rows[rows >= 0])
        else:
            self._upsert(keys, rows, columns)
        if (self._has_deleted or self._texts) and not self._is_being_read():  # A download may need the old rows.
            self._give_back_memory()
        self.state = version, self.row_count

    def _upsert(self, keys: Array, rows: Array, columns: Mapping[str, Array]) -> None:
        old_count = self.row_count
        is_new = rows < 0
        new_rows = np.arange(old_count, old_count + np.count_nonzero(is_new))
        if new_rows.size:
            rows[is_new] = new_rows
            for name, column in self.columns.items():
                column.append_rows(new_rows, will_be_set=name == KEY or name in columns)
            self.keys.set_rows(new_rows, keys[is_new][:, None])
            cells = self.keys.cells[old_count:]
            self._index.assign(cells, new_rows)
            self.key_order.note(cells)
        for name, values in columns.items():
            self.columns[name].set_rows(rows, values)
        for labels in self.row_labels:
            labels.note_written(rows if labels.column in columns else new_rows, old_count)

    def _delete(self, rows: Array) -> None:
        """Move the last rows into the gaps."""
        remaining = self.row_count - rows.size
        stays = np.ones(rows.size, bool)
        stays[rows[rows >= remaining] - remaining] = False
        gaps = rows[rows < remaining]
        moved = remaining + np.flatnonzero(stays)
        cells = self.keys.cells[rows]
        self._index.remove(cells)
        self._index.assign(self.keys.cells[moved], gaps)
        self.key_order.note(cells)
        for column in self.columns.values():
            column.remove_rows(rows, gaps, moved)
        for labels in self.row_labels:
            labels.note_removed(rows, gaps, moved)
        self._has_deleted = True

    def _index_is_sparse(self, rows: int) -> bool:
        spare_bytes = self._index.nbytes - KeyIndex.nbytes_for(rows)
        return spare_bytes >= max(self._index.nbytes // 2, _MIN_RETURNED_BYTES)

    def _give_back_memory(self) -> None:
        """Return the memory of deleted rows and texts to the budget, once there is enough of it to be worth it."""
        compacted = [column for column in self._texts if column.compact()]
        if self._has_deleted:
            room = self._room_for(max(self.row_count, 1))
            if (self._room - room) * self.row_bytes >= _MIN_RETURNED_BYTES:
                for column in self.columns.values():
                    column.shrink(room, self._room)
                self._room = room
        if self.keys in compacted or (self._has_deleted and self._index_is_sparse(self._room)):
            self.key_order.forget()
            self._index.rebuild(self._room, self.keys.cells)
            self._index_lease.try_resize(self._index.nbytes)
        self._has_deleted = False
