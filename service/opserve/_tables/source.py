"""A table as one request reads it."""

from typing import NamedTuple

from opserve._storage.table import Table
from opserve._tensors.backends import BackendChoice
from opserve_kernels._api import Array


class Source(NamedTuple):
    """A table whose lock the request holds, and the back ends that work on its columns."""

    table: Table
    backends: BackendChoice

    def column(self, name: str) -> Array:
        """Return a column as a resident tensor, so that a back end may use its copy on a device."""
        assert self.backends.transaction is not None
        return self.backends.transaction.read_column(self.table, name)

    def nonempty(self, name: str) -> Array:
        """Return a column with at least one row, so that the index -1 of an absent key is within bounds."""
        return self.column(name) if self.table.row_count else self.table.spare_row(name)
