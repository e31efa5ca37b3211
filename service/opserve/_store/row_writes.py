"""Writes that change some rows of a tensor or of a table. One commit path takes both kinds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeAlias

from opserve._disk.changes import RowsChange, TensorRows
from opserve._store.budget import MemoryAccount
from opserve._store.resident import Resident
from opserve._store.table import KeyedWrite, Table
from opserve_kernels._api import RowWrite, preview

Apply: TypeAlias = Callable[[], object]  # This changes the memory once the change is durable, and cannot fail.


class RowsWrite(Protocol):
    nbytes: int  # It takes about this much memory to prepare the write.
    kind: object  # This is equal for writes which can be logged as one.

    def prepare(self, name: str, writes: Sequence[Any]) -> tuple[RowsChange, Apply]:
        """Return the change that some writes of this one's `kind` make together. Nothing changes yet."""

    def apply_now(self, version: int) -> None:
        """Make the write in a store that has no disk."""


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


class TableWrite:
    """If the table must grow, the account of the first write asks for the memory."""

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
        self._table.apply(self._table.prepare([self._write], self._account), version)
