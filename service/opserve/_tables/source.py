"""A table as one request reads it."""

from typing import NamedTuple

import numpy as np

from opserve._storage.formats.table_schema import Schema
from opserve._storage.tables.table import Table
from opserve._storage.tables.text_column import TextColumn
from opserve._tables.columns import tensor_name
from opserve._tensors.backends import BackendChoice
from opserve_kernels._api import Array, bind, charge_memory, check_values, device_of, find_op

_COPIES_IN_A_REPLY = 3  # A text is shared with the table until its reply is encoded, which copies it.
_BYTES_PER_TEXT = 64


class Source(NamedTuple):
    """A table whose lock the request holds, and the back ends that work on its columns."""

    table: Table
    backends: BackendChoice

    def column(self, name: str) -> Array:
        """Return a column's cells as a resident tensor, so that a back end may use its copy on a device."""
        assert self.backends.transaction is not None
        return self.backends.transaction.read_column(self.table, name)

    def nonempty(self, name: str) -> Array:
        """Return cells of at least one row, so that the index -1 of an absent key is within bounds."""
        return self.column(name) if self.table.row_count else self.table.columns[name].spare_row()

    def values_of(self, name: str, cells: Array) -> Array:
        """Return the values that some cells of a column stand for, and charge the reply's copies of them."""
        column = self.table.columns[name]
        if isinstance(column, TextColumn):
            charge_memory(_BYTES_PER_TEXT * cells.size + _COPIES_IN_A_REPLY * column.pool.bytes_of(cells))
        return column.values_of(cells)

    def _texts_at(self, name: str, rows: Array, found: Array | None) -> Array:
        cells = np.asarray(self.nonempty(name).take(rows))
        return self.values_of(name, cells if found is None else np.where(found, cells, 0))

    def _numbers_at(self, name: str, rows: Array, found: Array | None, max_bytes: int) -> Array:
        gather = check_values(bind(find_op("gather"), {"x": self.nonempty(name), "indices": rows}), max_bytes)
        values = self.backends.run(gather, keep_on_device=True)["out"]
        if found is None:
            return values
        if device_of(values):
            spread = found.reshape(*found.shape, *[1] * (values.ndim - found.ndim))
            return self.backends.call("where", condition=spread, x=values, y=0)
        values[~found] = 0
        return values

    def tensors_at(self, columns: Schema, rows: Array, max_bytes: int, found: Array | None = None) -> dict[str, Array]:
        """Return stored columns at some rows, by their tensors' names. They are empty where a row is not `found`."""
        outputs = {}
        for name, column in columns.items():
            if column.is_text:
                values = self._texts_at(name, rows, found)
            else:
                values = self._numbers_at(name, rows, found, max_bytes)
            outputs[tensor_name(name)] = values
            max_bytes -= values.nbytes
        return outputs
