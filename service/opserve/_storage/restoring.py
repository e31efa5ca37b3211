"""Brings a tensor or a table back from its snapshot and its log."""

from collections.abc import Mapping
from functools import partial

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.disk.catalogue import Entry
from opserve._storage.disk.changes import KeyedRows, LogPart, TensorRows
from opserve._storage.disk.folder import DataFolder
from opserve._storage.formats.table_schema import KEY
from opserve._storage.resident import Resident, allocate
from opserve._storage.table import KeyedWrite, Table
from opserve_kernels._api import TensorSpec, TooLargeError


def restore_tensor(folder: DataFolder, entry: Entry, spec: TensorSpec, budget: Budget) -> Resident:
    lease = Lease(budget)
    lease.resize(spec.nbytes, f"the stored tensor {entry.name!r}")
    array = allocate(spec)
    folder.read_snapshot(entry, [array])
    folder.replay(entry, partial(TensorRows.replay, array), lambda: spec.nbytes)
    return Resident(array, entry.version, lease)


def restore_table(folder: DataFolder, entry: Entry, columns: Mapping[str, TensorSpec], budget: Budget) -> Table:
    def apply(part: LogPart) -> None:
        write = KeyedWrite(*KeyedRows.from_part(schema, part))
        table.apply(table.prepare([write], account), entry.version)

    schema = {name: TensorSpec(dtype, shape[1:]) for name, (dtype, shape) in columns.items()}
    account = MemoryAccount(budget)
    try:
        table = Table(schema, entry.version, budget, account)
        folder.read_snapshot(entry, table.arrays_to_restore(columns[KEY].shape[0], account))
        table.finish_restoring()
        folder.replay(entry, apply, lambda: table.nbytes)
    except TooLargeError as error:
        raise TooLargeError(
            f"the stored table {entry.name.removeprefix(TABLE_PREFIX)!r} does not fit: {error}"
        ) from None
    return table
