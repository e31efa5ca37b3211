"""The changes that a commit makes, and the form in which the log stores changes to rows.

The log has the rows' new values rather than the op, so that any release replays the same bits.
"""

import json
import struct
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve._storage.disk.snapshots import Snapshot
from opserve._storage.formats.table_schema import (
    KEY,
    ColumnType,
    Definition,
    Schema,
    definition_document,
    definition_in,
    stored_columns,
)
from opserve._storage.formats.texts import LENGTH_BYTES, packed_bytes, pieces_within, text_lengths
from opserve_client._wire.tensors import Buffer, from_bytes, to_bytes
from opserve_kernels._api import BYTES, INT64, Array

_PART_BYTES = 1 << 22
_TEXTS_HEAD = struct.Struct("<2q")  # Texts come after their number and their size.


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


def _even_slices(count: int, nbytes: int) -> list[slice]:
    """Cut rows of one size into the parts that the log stores. Even no rows make one part."""
    step = max(_PART_BYTES * count // max(nbytes, 1), 1)
    return [slice(at, at + step) for at in range(0, max(count, 1), step)]


class TensorRows(NamedTuple):
    """New values for distinct rows of a tensor, which is seen as a matrix as wide as they are."""

    rows: Array
    values: Array

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.values.nbytes

    def slices(self) -> list[slice]:
        return _even_slices(self.rows.size, self.nbytes)

    def part(self, some: slice) -> LogPart:
        return LogPart(self.values.shape[1], to_bytes(self.rows[some]), to_bytes(self.values[some]))

    @staticmethod
    def replay(onto: Array, part: LogPart) -> None:
        values = np.frombuffer(part.contents, onto.dtype).reshape(-1, part.width)
        onto.reshape(-1, part.width)[np.frombuffer(part.rows, INT64)] = values


def _packed(values: Array) -> Buffer:
    packed = to_bytes(values)
    return _TEXTS_HEAD.pack(values.size, len(packed)) + packed if values.dtype == BYTES else packed


def _unpacked(data: memoryview, column: ColumnType, rows: int | None) -> tuple[Array, memoryview]:
    """Return the matrix at the start of `data`, and the rest. With None for `rows`, it takes all of `data`."""
    if column.is_text:
        count, nbytes = _TEXTS_HEAD.unpack_from(data)
        end = _TEXTS_HEAD.size + nbytes
        return from_bytes(data[_TEXTS_HEAD.size : end], BYTES, (count, 1)), data[end:]
    end = len(data) if rows is None else rows * column.nbytes
    return np.frombuffer(data[:end], column.dtype).reshape(-1, column.width), data[end:]


class KeyedRows(NamedTuple):
    """New values, as matrices, for some columns of distinct keys. With None for `columns`, the keys are deleted."""

    keys: Array
    columns: Mapping[str, Array] | None

    @property
    def _tensors(self) -> list[Array]:
        return [self.keys[:, None], *(self.columns or {}).values()]

    @property
    def nbytes(self) -> int:
        return sum(map(packed_bytes, self._tensors))

    def row_sizes(self) -> Array:
        sizes = np.zeros(self.keys.size, INT64)
        for each in self._tensors:
            sizes += text_lengths(each) + LENGTH_BYTES if each.dtype == BYTES else each.shape[1] * each.itemsize
        return sizes

    def only(self, some: Array | slice) -> "KeyedRows":
        if self.columns is None:
            return KeyedRows(self.keys[some], None)
        return KeyedRows(self.keys[some], {name: values[some] for name, values in self.columns.items()})

    def slices(self) -> list[slice]:
        if any(each.dtype == BYTES for each in self._tensors):
            return pieces_within(self.row_sizes(), _PART_BYTES)
        return _even_slices(self.keys.size, self.nbytes)

    def part(self, some: slice) -> LogPart:
        keys, columns = self.only(some)
        names = json.dumps(None if columns is None else list(columns)).encode()
        return LogPart(len(names), _packed(keys), b"".join([names, *map(_packed, (columns or {}).values())]))


class Redefinition(NamedTuple):
    """A table's new definition, which has more columns or other indexes."""

    definition: Definition

    @property
    def nbytes(self) -> int:
        return self.part(slice(None)).width

    def slices(self) -> list[slice]:
        return [slice(None)]

    def part(self, some: slice) -> LogPart:
        text = json.dumps(definition_document(self.definition)).encode()
        return LogPart(len(text), b"", text)


def table_change_in(schema: Schema, part: LogPart) -> KeyedRows | Redefinition:
    """Read a part of a table's log. It starts with JSON: a list of columns, null for a delete, or a definition."""
    rest = memoryview(part.contents)[part.width :]
    head = json.loads(bytes(part.contents[: part.width]))
    if isinstance(head, dict):
        return Redefinition(definition_in(head))
    keys, _ = _unpacked(memoryview(part.rows), schema[KEY], None)
    if head is None:
        return KeyedRows(keys.reshape(-1), None)
    types = stored_columns(schema)
    columns = {}
    for name in head:
        columns[name], rest = _unpacked(rest, types[name], len(keys))
    return KeyedRows(keys.reshape(-1), columns)


class RowsChange(NamedTuple):
    """The rows of a tensor or a table after some writes. `version` is that of the last write."""

    name: str
    version: int
    writes: int
    rows: TensorRows | KeyedRows | Redefinition
    whole_bytes: int  # A snapshot would take this much.


Change: TypeAlias = Replacement | Deletion | RowsChange
