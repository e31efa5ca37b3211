"""Brings a tensor or a table back from its snapshot and its log."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.disk.catalogue import Entry
from opserve._storage.disk.changes import LogPart, Redefinition, TensorRows, table_change_in
from opserve._storage.disk.folder import DataFolder
from opserve._storage.disk.snapshots import TableLayout, TextTarget
from opserve._storage.formats.texts import read_texts
from opserve._storage.resident import PIECE_BYTES, Resident, allocate
from opserve._storage.tables.columns import Column
from opserve._storage.tables.table import Table
from opserve._storage.tables.writes import KeyedWrite
from opserve_kernels._api import TensorSpec, TooLargeError

_MAX_TEXTS_AT_ONCE = 1 << 14


def restore_tensor(folder: DataFolder, entry: Entry, spec: TensorSpec, budget: Budget) -> Resident:
    lease = Lease(budget)
    lease.resize(spec.nbytes, f"the stored tensor {entry.name!r}")
    array = allocate(spec)
    folder.read_snapshot(entry, [array])
    folder.replay(entry, partial(TensorRows.replay, array), lambda: spec.nbytes)
    return Resident(array, entry.version, lease)


def _fill_texts(column: Column, nbytes: int, account: MemoryAccount, read: Callable[[int], bytes]) -> None:
    count = len(column.cells)
    step = min(max(PIECE_BYTES * count // max(nbytes, 1), 1), _MAX_TEXTS_AT_ONCE)
    for at in range(0, count, step):
        rows = np.arange(at, min(at + step, count))
        texts = read_texts(read, rows.size)
        column.reserve_values(texts, account)
        column.set_rows(rows, texts)


def _read_snapshot(folder: DataFolder, entry: Entry, layout: TableLayout, table: Table, account: MemoryAccount) -> None:
    table.start_restoring(layout.rows, account)
    sizes = layout.text_bytes
    targets = [
        TextTarget(sizes[name], partial(_fill_texts, column, sizes[name], account)) if name in sizes else column.cells
        for name, column in table.columns.items()
    ]
    folder.read_snapshot(entry, targets)
    table.finish_restoring()


def restore_table(folder: DataFolder, entry: Entry, layout: TableLayout, budget: Budget) -> Table:
    def apply(part: LogPart) -> None:
        change = table_change_in(table.schema, part)
        if isinstance(change, Redefinition):
            table.redefine(change.definition, table.prepare_columns(change.definition, account), entry.version)
        else:
            table.apply(table.prepare([KeyedWrite(*change)], account), entry.version)

    account = MemoryAccount(budget)
    try:
        table = Table(layout.definition, entry.version, budget, account)
        _read_snapshot(folder, entry, layout, table, account)
        folder.replay(entry, apply, lambda: table.nbytes)
    except TooLargeError as error:
        raise TooLargeError(
            f"the stored table {entry.name.removeprefix(TABLE_PREFIX)!r} does not fit: {error}"
        ) from None
    return table
