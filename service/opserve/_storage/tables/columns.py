"""A column of a table. Every kind has one cell of fixed size for each row, so ops and devices take it as a tensor."""

from abc import ABC, abstractmethod

import numpy as np

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve._storage.formats.table_schema import ColumnType
from opserve._storage.resident import PIECE_BYTES, Resident, SnapshotReader
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._api import Array, DType, release_pages

_EMPTY_BYTES = 2048  # Even an empty column takes about this much.


class Column(ABC):
    """Values go in as a matrix with a line for each row. Only `reserve_` methods may fail, so they precede a commit."""

    def __init__(self, column_type: ColumnType, cell_type: DType, budget: Budget) -> None:
        self.type = column_type
        self._memory: Array = np.zeros((1, *column_type.shape), cell_type)
        self._lease = Lease(budget)
        self.resident = Resident(self._memory[:0], 0, self._lease)

    @property
    def cells(self) -> Array:
        return self.resident.array

    @property
    def nbytes(self) -> int:
        """Return the size of the column in a snapshot or a download."""
        return self.cells.nbytes

    @property
    def held_bytes(self) -> int:
        """Return what the column takes of the budget."""
        return self._lease.nbytes

    @abstractmethod
    def values_at(self, rows: Array) -> Array: ...

    @abstractmethod
    def set_rows(self, rows: Array, values: Array) -> None: ...

    @abstractmethod
    def cells_of(self, values: Array) -> Array:
        """Return the cell that each value has. A value that no row has may get a cell that no row has."""

    @abstractmethod
    def sorted_by_value(self, cells: Array) -> Array: ...

    @abstractmethod
    def count_up_to(self, ordered: Array, values: Array) -> Array:
        """Return how many of the cells, which are sorted by value, are at or below each value."""

    def values_of(self, cells: Array) -> Array:
        return cells

    def reserve_values(self, values: Array, account: MemoryAccount) -> None:  # noqa: B027
        """Count the memory that these values will take beside their cells."""

    def compact(self) -> bool:
        """Give back what deleted values have left behind. Return whether that changed the cells."""
        return False

    def compacting_bytes(self, written_rows: int) -> int:
        """Estimate the `compact` that may follow a write."""
        return 0

    def open_reader(self, budget: Budget, open_readers: set[SnapshotReader]) -> SnapshotReader:
        return SnapshotReader(self.resident, budget, open_readers)

    def retire(self) -> None:
        self.resident.retire()

    def spare_row(self) -> Array:
        """Return one row of the column's memory, which even an empty table has."""
        return self._memory[:1]

    def missing_bytes(self, room: int) -> int:
        """Return how much more of the budget the cells of so many rows would take."""
        return max(room * self.type.nbytes + _EMPTY_BYTES - self._lease.nbytes, 0)

    def grow(self, lease: Lease, capacity: int) -> None:
        """Take over a lease, and get addresses for `capacity` rows. The system adds pages as they are written."""
        self._lease.absorb(lease)
        if capacity > len(self._memory):
            old = self.cells
            memory = aligned_buffer(capacity * self.type.nbytes, empty=np.zeros)
            self._memory = np.ndarray((capacity, *self.type.shape), old.dtype, memory)
            self._memory[: len(old)] = old
            self.resident.array = self._memory[: len(old)]

    def shrink(self, room: int, old_room: int) -> None:
        release_pages(self._memory[room:old_room])
        self._lease.try_resize(room * self.type.nbytes + _EMPTY_BYTES)

    def start_with_rows(self, count: int) -> None:
        """Give a new column its first rows, which are zero since its memory is fresh."""
        self.resident.array = self._memory[:count]

    def append_rows(self, rows: Array, will_be_set: bool) -> None:
        self.resident.array = self._memory[: len(self.cells) + rows.size]
        if not will_be_set:  # A deleted row may have left values there.
            self.resident.set_rows(rows, np.zeros((1, self.type.width), self.cells.dtype))

    def remove_rows(self, rows: Array, gaps: Array, moved: Array) -> None:
        """Remove `rows`. The last rows that stay are `moved` into the `gaps`."""
        matrix = self.cells.reshape(-1, self.type.width)
        step = max(PIECE_BYTES // self.type.nbytes, 1)
        for at in range(0, gaps.size, step):
            self.resident.set_rows(gaps[at : at + step], matrix[moved[at : at + step]])
        self.resident.array = self._memory[: len(matrix) - rows.size]


class NumberColumn(Column):
    """A column whose cells are its values: numbers, vectors, timestamps, or the validity of another column."""

    def __init__(self, column_type: ColumnType, budget: Budget) -> None:
        super().__init__(column_type, column_type.dtype, budget)

    def values_at(self, rows: Array) -> Array:
        return self.cells.take(rows, 0)

    def set_rows(self, rows: Array, values: Array) -> None:
        self.resident.set_rows(rows, values)

    def cells_of(self, values: Array) -> Array:
        return values

    def sorted_by_value(self, cells: Array) -> Array:
        return np.sort(cells)

    def count_up_to(self, ordered: Array, values: Array) -> Array:
        return ordered.searchsorted(values, "right")
