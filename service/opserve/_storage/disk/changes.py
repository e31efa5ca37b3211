"""The changes that a commit makes, and the form in which the log stores changes to rows.

The log has the rows' new values rather than the op, so that any release replays the same bits.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve._storage.disk.snapshots import Snapshot
from opserve._storage.formats.table_schema import KEY, Schema
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._api import INT64, Array


class Replacement(NamedTuple):
    name: str
    version: int
    snapshot: Snapshot


class Deletion(NamedTuple):
    name: str
    version: int


class LogPart(NamedTuple):
    width: int
    rows: Buffer
    contents: Buffer


class TensorRows(NamedTuple):
    """New values for distinct rows of a tensor, which is seen as a matrix as wide as they are."""

    rows: Array
    values: Array

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.values.nbytes

    def part(self, some: slice) -> LogPart:
        return LogPart(self.values.shape[1], to_bytes(self.rows[some]), to_bytes(self.values[some]))

    @staticmethod
    def replay(onto: Array, part: LogPart) -> None:
        values = np.frombuffer(part.contents, onto.dtype).reshape(-1, part.width)
        onto.reshape(-1, part.width)[np.frombuffer(part.rows, INT64)] = values


class KeyedRows(NamedTuple):
    """New values, as matrices, for some columns of distinct keys. With None for `columns`, the keys are deleted."""

    keys: Array
    columns: Mapping[str, Array] | None

    @property
    def size(self) -> int:
        return self.keys.size

    @property
    def nbytes(self) -> int:
        columns = self.columns or {}
        return self.keys.nbytes + sum(values.nbytes for values in columns.values())

    def part(self, some: slice) -> LogPart:
        names = json.dumps(None if self.columns is None else list(self.columns)).encode()
        values = (to_bytes(each[some]) for each in (self.columns or {}).values())
        return LogPart(len(names), to_bytes(self.keys[some]), b"".join([names, *values]))

    @staticmethod
    def from_part(schema: Schema, part: LogPart) -> "KeyedRows":
        keys = np.frombuffer(part.rows, schema[KEY].dtype)
        at = part.width  # The contents start with this many bytes of JSON, which lists the columns.
        names = json.loads(bytes(part.contents[:at]))
        if names is None:
            return KeyedRows(keys, None)
        columns = {}
        for name in names:
            width = schema[name].nbytes // schema[name].dtype.itemsize
            columns[name] = np.frombuffer(part.contents, schema[name].dtype, keys.size * width, at).reshape(-1, width)
            at += columns[name].nbytes
        return KeyedRows(keys, columns)


class RowsChange(NamedTuple):
    """The rows of a tensor or a table after some writes. `version` is that of the last write."""

    name: str
    version: int
    writes: int
    rows: TensorRows | KeyedRows
    whole_bytes: int  # A snapshot would take this much.


Change: TypeAlias = Replacement | Deletion | RowsChange
