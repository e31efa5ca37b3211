"""Writes that change some rows of a tensor or of a table. One commit path takes both kinds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from opserve._runtime.budget import MemoryAccount
from opserve._runtime.context import WorkContext
from opserve._storage.disk.changes import RowsChange, TensorRows
from opserve._storage.resident import Resident
from opserve._storage.tables.table import Table
from opserve._storage.tables.writes import KeyedWrite
from opserve_kernels._api import BOOL, WAITS, Cost, DType, RowWrite, call, preview
from opserve_kernels._api.tables import KeyIndex

Apply: TypeAlias = Callable[[], object]  # This changes the memory once the change is durable, and cannot fail.
_WIDEST_SPECIAL_ROW = 1024  # All rows of at least this many elements take the same loop.


class RowsWrite(Protocol):
    nbytes: int  # It takes about this much memory to prepare the write.
    kind: object  # This is equal for writes which can be logged as one.

    def prepare(self, name: str, writes: Sequence[Any]) -> tuple[RowsChange, Apply]:
        """Return the change that some writes of this one's `kind` make together. Nothing changes yet."""

    def apply_now(self, version: int) -> None:
        """Make the write in a store that has no disk."""

    def cost(self) -> Cost:
        """Estimate `apply_now`."""

    async def load_loops(self, context: WorkContext) -> None:
        """Wait for the compiler now, since a wait within a commit would hold up every other write."""


def _scatter_zeros(op: str, dtype: DType, width: int) -> None:
    """Run a scatter on dummy rows, so that its compiled loops are loaded."""
    for rows in ([[0], [1]], [[1], [0]]):  # Rows that are in order may take another loop.
        x = np.zeros((2, min(width, _WIDEST_SPECIAL_ROW)), dtype)
        call(op, x=x, index=np.array(rows), updates=x)


async def _load_scatter(context: WorkContext, op: str, dtype: DType, width: int) -> None:
    cost = Cost(signature=hash((op, dtype, width)))
    if not context.scheduler.fits_event_loop(cost):
        await context.run(partial(_scatter_zeros, op, dtype, width), cost)


class TensorWrite:
    def __init__(self, resident: Resident, update: RowWrite) -> None:
        self.nbytes = update.nbytes
        self.kind: object = update.table.shape
        self._resident = resident
        self._update = update

    def prepare(self, name: str, writes: Sequence[Self]) -> tuple[RowsChange, Apply]:
        resident = self._resident
        rows = TensorRows(*preview([write._update for write in writes]))
        change = RowsChange(name, resident.version + len(writes), len(writes), rows, resident.array.nbytes)

        def apply() -> None:
            resident.set_rows(*rows)
            resident.version = change.version

        return change, apply

    def apply_now(self, version: int) -> None:
        self._resident.update_rows(self._update)  # With nothing to log, the op can work in place.
        self._resident.version = version

    def cost(self) -> Cost:
        cost = self._update.cost
        if self._resident.readers:  # The write may have to wait for a reader that is copying a piece.
            return cost.plus(WAITS)
        return cost

    async def load_loops(self, context: WorkContext) -> None:
        update = self._update
        await _load_scatter(context, update.op_name, update.table.dtype, update.table.shape[1])


class TableWrite:
    """If a batch of writes makes the table grow, the memory is reserved through the first write's account."""

    def __init__(self, table: Table, write: KeyedWrite, account: MemoryAccount) -> None:
        self.nbytes = write.nbytes
        self.kind = write.kind
        self._table = table
        self._write = write
        self._account = account

    def prepare(self, name: str, writes: Sequence[Self]) -> tuple[RowsChange, Apply]:
        table = self._table
        prepared = table.prepare([write._write for write in writes], self._account)
        change = RowsChange(name, table.version + len(writes), len(writes), prepared.change, prepared.table_bytes)
        return change, partial(table.apply, prepared, change.version)

    def apply_now(self, version: int) -> None:
        prepared = self._table.prepare([self._write], self._account)
        self._table.apply(prepared, version)

    def cost(self) -> Cost:
        return self._table.cost_of(self._write)

    async def load_loops(self, context: WorkContext) -> None:
        await context.run(KeyIndex.load_loops, Cost(signature=hash(KeyIndex)))
        if self._write.adds and self._write.columns:
            for values in self._write.columns.values():
                if values.dtype != BOOL:
                    await _load_scatter(context, "scatter_nd_add", values.dtype, values.shape[1])
