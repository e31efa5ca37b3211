"""Reads a whole table as of one version, for a download or a checkpoint, while writes go on."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

from opserve._runtime.budget import Budget
from opserve._storage.resident import SnapshotReader
from opserve._storage.tables.table import Table


class TableReader:
    """It gives the columns one after the other, as `SnapshotReader` gives a tensor. Open it under the table's lock."""

    def __init__(self, table: Table, budget: Budget, open_readers: set[SnapshotReader]) -> None:
        self.version = table.version
        self.spec = table.layout
        self._stack = ExitStack()
        columns = table.columns.values()
        self._readers = [self._stack.enter_context(column.open_reader(budget, open_readers)) for column in columns]

    def pieces(self) -> Iterator[bytes | memoryview]:
        for reader in self._readers:
            with reader:
                yield from filter(len, reader.pieces())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
