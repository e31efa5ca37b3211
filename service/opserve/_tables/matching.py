"""Applies a typed filter to all the rows of a table, or to some."""

import json
import operator
from collections.abc import Callable

import numpy as np

from opserve._storage.formats.table_schema import KEY, validity_of
from opserve._storage.tables.text_column import TextColumn
from opserve._tables.filters import Condition, Group, Member
from opserve._tables.source import Source
from opserve_client._wire.table_values import as_json_text
from opserve_kernels._api import BOOL, BYTES, Array, InvalidArgumentError, charge_memory, on_host

_OPS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less_than",
    "<=": "less_equal",
    ">": "greater_than",
    ">=": "greater_equal",
    "all": "logical_and",
    "any": "logical_or",
}
_TEXT_TESTS: dict[str, Callable[[bytes, bytes], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "starts with": bytes.startswith,
}


def _containing(tag: bytes) -> Callable[[bytes], bool]:
    """Return a test of a list's JSON. A column holds that in one spelling, so a search of its bytes will do."""
    text = tag.decode()
    if text.startswith((",", "]")):  # The quote that ends another text could be taken for the start of this one.
        return lambda listed: text in json.loads(listed)
    first = b"[" + as_json_text(text)
    later = b"," + as_json_text(text)
    return lambda listed: listed.startswith(first) or later in listed


def _matching_codes(column: TextColumn, condition: Condition, cells: Array) -> Array:
    word = condition.operator
    value = condition.value
    if word == "contains":
        return column.codes_where(_containing(value), cells)
    if word in _TEXT_TESTS:
        test = _TEXT_TESTS[word]
        return column.codes_where(lambda text: test(text, value), cells)
    equal = column.codes_equal_to(np.asarray(value, BYTES))
    return equal if word in ("==", "in") else ~equal


class _Matcher:
    """Its masks may lie on a device."""

    def __init__(self, source: Source, rows: Array | None) -> None:
        self._source = source
        self._table = source.table
        self._call = source.backends.call
        self._rows = rows
        self._count = source.table.row_count if rows is None else rows.size

    def _cells(self, name: str) -> Array:
        if self._rows is None:
            return self._source.column(name)
        charge_memory(self._rows.nbytes)
        return self._table.columns[name].cells.take(self._rows)

    def _filled(self, value: bool) -> Array:
        charge_memory(self._count)
        return np.full(self._count, value, BOOL)

    def _is_in(self, name: str, cells: Array, members: Array) -> Array:
        if name != KEY or members.dtype != cells.dtype or self._rows is not None:
            return self._call("isin", x=cells, y=members)
        rows = self._table.rows_of(members)
        mask = self._filled(False)
        mask[rows[rows >= 0]] = True
        return mask

    def _compared(self, condition: Condition) -> Array:
        _, name, word, value = condition
        column = self._table.columns[name]
        cells = self._cells(name)
        if isinstance(column, TextColumn):
            return self._call("gather", x=_matching_codes(column, condition, cells), indices=cells)
        if word in _OPS:
            return self._call(_OPS[word], x=cells, y=value)
        mask = self._is_in(name, cells, value)
        return mask if word == "in" else self._call("logical_not", x=mask)

    def _holds(self, condition: Condition) -> Array:
        is_null_test = condition.operator == "is null"
        if not self._table.schema[condition.column].nullable:
            return self._filled(not condition.value) if is_null_test else self._compared(condition)
        valid = self._cells(validity_of(condition.column))
        if is_null_test:
            return self._call("not_equal", x=valid, y=condition.value)
        return self._call("logical_and", x=self._compared(condition), y=valid)

    def mask(self, member: Member) -> Array:
        if isinstance(member, Condition):
            try:
                return self._holds(member)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{member.place}: {error}") from None
        first, *others = member.members
        mask = self.mask(first)
        if member.kind == "not":
            return self._call("logical_not", x=mask)
        for other in others:
            mask = self._call(_OPS[member.kind], x=mask, y=self.mask(other))
        return mask


def passing_rows(source: Source, conditions: Group) -> Array | None:
    """Return a mask of the rows that pass, or None if there is no condition. It may lie on a device."""
    return _Matcher(source, None).mask(conditions) if conditions.members else None


def passing_among(source: Source, conditions: Group, rows: Array) -> Array:
    """Return whether each row of a vector passes."""
    if not conditions.members:
        return np.ones(rows.size, BOOL)
    return on_host(_Matcher(source, rows).mask(conditions))
