"""A checked write to a table, and the combining of several into the rows that they leave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from opserve._storage.formats.texts import as_texts, packed_bytes
from opserve._storage.tables.columns import Column
from opserve_kernels._api import BOOL, BYTES, INT64, Array, call

_BYTES_PER_KEY = 96  # Sorting and placing a key takes about this much in temporaries.


@dataclass
class KeyedWrite:
    """An upsert, an add or a delete. `keys` is a vector, and each column a matrix with a line for each key."""

    keys: Array
    columns: Mapping[str, Array] | None  # These go by their stored names. A delete has None.
    adds: bool = False
    skips_absent: bool = False
    given: Mapping[str, Array] = field(default_factory=dict)  # A column with a mask here is set only where it is true.

    @cached_property
    def nbytes(self) -> int:
        """Return about how much memory it takes to make the write."""
        tensors = [self.keys, *(self.columns or {}).values()]
        return _BYTES_PER_KEY * self.keys.size + sum(map(packed_bytes, tensors))

    @property
    def kind(self) -> object:
        """Return a value that is equal for writes which can be logged as one."""
        return None if self.columns is None else (frozenset(self.columns), self.skips_absent)

    @property
    def reads_old_values(self) -> bool:
        return self.adds or bool(self.given)


def has_duplicates(keys: Array) -> bool:
    if keys.dtype == BYTES:
        return len({key for key in keys}) < keys.size  # noqa: C416 - `set` would hold the GIL.
    ordered = np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())


def distinct(keys: Array) -> tuple[Array, Array]:
    """Return the distinct keys, and the position among them of each key."""
    if keys.dtype != BYTES:
        return np.unique(keys, return_inverse=True)
    seen: dict[bytes, int] = {}
    positions = np.array([seen.setdefault(key, len(seen)) for key in keys], INT64)
    return as_texts(list(seen)), positions


def _old_values(column: Column, rows: Array, are_needed: bool) -> Array:
    cells = np.zeros((rows.size, column.type.width), column.cells.dtype)
    if are_needed and len(column.cells):
        np.take(column.cells.reshape(-1, column.type.width), rows, 0, cells, "clip")
        cells[rows < 0] = 0
    return column.values_of(cells)


def values_after(writes: Sequence[KeyedWrite], name: str, column: Column, rows: Array, positions: Array) -> Array:
    """Apply the writes in order to a copy of one column's `rows`. `positions` maps their keys into `rows`."""
    values = _old_values(column, rows, any(write.reads_old_values for write in writes))
    for write in writes:
        assert write.columns is not None
        own = positions[: write.keys.size]
        positions = positions[write.keys.size :]
        updates = write.columns[name]
        if name in write.given:
            own = own[write.given[name]]
            updates = updates[write.given[name]]
        if write.adds and values.dtype != BOOL:  # An add sets the validity of a nullable column.
            call("scatter_nd_add_", x=values, index=own[:, None], updates=updates)
        else:  # The last duplicate wins. This needs no compiled loop, which a commit must not wait for.
            places, from_the_end = np.unique(own[::-1], return_index=True)
            values[places] = updates[own.size - 1 - from_the_end]
    return values
