"""Stable labels for the values of one column, since a delete moves rows. A vector index holds these labels."""

import numpy as np

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve_kernels._api import INT64, Array

GONE = -1


def _with_room(array: Array, size: int) -> Array:
    grown = np.empty(size, INT64)
    grown[: array.size] = array
    return grown


class RowLabels:
    """A row gets the next label whenever its value is written. So the labels from some number on are the newer rows.

    A commit keeps this up to date, which takes only a few assignments and cannot fail.
    """

    def __init__(self, column: str, row_count: int, first: int, budget: Budget) -> None:
        """The rows that exist get the labels from `first` on."""
        self.column = column
        self.count = first + row_count
        self.changes = 0  # So many rows have been written or deleted.
        self._lease = Lease(budget)
        self._lease.resize(INT64.itemsize * (row_count + self.count), "the index")
        self._label_of = np.arange(first, self.count)
        self._row_of = np.concatenate([np.full(first, GONE), np.arange(row_count)])

    @property
    def nbytes(self) -> int:
        return self._lease.nbytes

    def rows_of(self, labels: Array | slice) -> Array:
        """Return each label's row, or GONE if that has been deleted or written again."""
        rows: Array = self._row_of[: self.count][labels]
        return rows

    def reserve(self, row_count: int, written: int, account: MemoryAccount) -> None:
        """Get ready for a write of so many rows, after which the table has `row_count`."""
        needs = (self._label_of, row_count), (self._row_of, self.count + written)
        row_room, label_room = (array.size if size <= array.size else size + size // 4 for array, size in needs)
        missing = INT64.itemsize * (row_room + label_room) - self._lease.nbytes
        if missing > 0:
            account.reserve(missing, "the index's growth")
            self._lease.absorb(account.transfer(missing))
            if row_room > self._label_of.size:
                self._label_of = _with_room(self._label_of, row_room)
            if label_room > self._row_of.size:
                self._row_of = _with_room(self._row_of, label_room)

    def _assign(self, labels: Array, rows: Array) -> None:
        self._label_of[rows] = labels
        self._row_of[labels] = rows

    def note_written(self, rows: Array, old_row_count: int) -> None:
        self._row_of[self._label_of[rows[rows < old_row_count]]] = GONE
        self._assign(np.arange(self.count, self.count + rows.size), rows)
        self.count += rows.size
        self.changes += rows.size

    def note_removed(self, rows: Array, gaps: Array, moved: Array) -> None:
        self._row_of[self._label_of[rows]] = GONE
        self._assign(self._label_of[moved], gaps)
        self.changes += rows.size

    def relabel(self, old: Array, new: Array) -> None:
        """Give rows other labels, which are below `first`. Rows that have changed meanwhile keep what they have."""
        rows = self._row_of[old]
        self._row_of[old] = GONE
        self._assign(new[rows != GONE], rows[rows != GONE])

    def retire(self) -> None:
        self._lease.release()
