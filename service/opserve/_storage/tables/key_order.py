"""A table's keys in order. They are sorted when first needed, and later changes are merged in."""

import threading
from collections.abc import Callable

import numpy as np

from opserve._runtime.budget import Budget, Lease
from opserve._storage.tables.columns import Column
from opserve_kernels._api import Array, charge_memory

_NOTE_CELLS = 32  # An entry of the list of changes takes the memory of about so many cells.
_CHANGED_SHARE = 8  # After changes to an eighth of the keys, it is quicker to sort them all again.


class KeyOrder:
    def __init__(self, keys: Column, rows_of: Callable[[Array], Array], budget: Budget) -> None:
        """`rows_of` gives the row of each cell of the keys, or -1."""
        self._keys = keys
        self._rows_of = rows_of
        self._lease = Lease(budget)
        self._sorting = threading.Lock()  # Readers share the table's lock.
        self._ordered: Array | None = None
        self._changed: list[Array] = []
        self._changed_count = 0

    @property
    def is_current(self) -> bool:
        return self._ordered is not None and not self._changed

    def note(self, cells: Array) -> None:
        """Note that the keys with these cells have come or gone."""
        if self._ordered is not None and cells.size:
            self._changed.append(cells.copy())
            self._changed_count += cells.size + _NOTE_CELLS
            if self._changed_count > self._ordered.size // _CHANGED_SHARE:
                self.forget()

    def forget(self) -> None:
        self._ordered = None
        self._changed = []
        self._changed_count = 0
        self._lease.release()

    def _merged(self, ordered: Array) -> Array:
        keys = self._keys
        changed = np.unique(np.concatenate(self._changed))
        kept = ordered[~np.isin(ordered, changed)]
        added = keys.sorted_by_value(changed[self._rows_of(changed) >= 0])
        return np.insert(kept, keys.count_up_to(kept, keys.values_of(added)), added)

    def cells(self) -> Array:
        """Return the keys' cells, sorted by key. They are kept for the next call, if the budget has room."""
        with self._sorting:
            if self._ordered is not None and not self._changed:
                return self._ordered
            cells = self._keys.cells
            charge_memory(cells.nbytes * (6 if self._keys.type.is_text else 3))
            ordered = self._keys.sorted_by_value(cells) if self._ordered is None else self._merged(self._ordered)
            self.forget()
            if self._lease.try_resize(ordered.nbytes + ordered.nbytes // _CHANGED_SHARE):
                self._ordered = ordered
            return ordered
