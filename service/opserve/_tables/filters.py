"""A search's filter: a list of [column, operator, value], all of which must hold."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve._storage.formats.table_schema import KEY
from opserve._tables.columns import check_column
from opserve._tables.source import Source
from opserve_kernels._api import (
    BOOL,
    BYTES,
    INEXACT,
    NUMBER,
    Array,
    DType,
    InvalidArgumentError,
    Kind,
    Parameter,
    TooLargeError,
    charge_memory,
    show,
)

MAX_CONDITIONS = 64
_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less_than",
    "<=": "less_equal",
    ">": "greater_than",
    ">=": "greater_equal",
}
_OPERATORS = (*_COMPARISONS, "in", "not in")
_BYTES_PER_CHARACTER = 64  # JSON takes at most about this much memory, once it is parsed.
_VALUE = Parameter("the value", NUMBER, None, "")


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any  # This is a number, a list of them, "$name" or "@name".

    @property
    def reference(self) -> str | None:
        return self.value if isinstance(self.value, str) else None


def _condition(given: Any) -> Condition:
    if not (isinstance(given, list | tuple) and len(given) == 3 and isinstance(given[0], str)):
        raise InvalidArgumentError(f"it must be [column, operator, value], not {show(given)}")
    column, operator, value = given
    if isinstance(operator, str):
        operator = " ".join(operator.lower().split())
    if operator == "=":
        operator = "=="
    if operator not in _OPERATORS:
        raise InvalidArgumentError(f"the operator must be one of {', '.join(_OPERATORS)}, not {show(operator)}")
    if isinstance(value, str) and value.startswith(("$", "@")):
        return Condition(column, operator, value)
    if operator in _COMPARISONS:
        return Condition(column, operator, _VALUE.read(value))
    if not isinstance(value, list | tuple):
        raise InvalidArgumentError(f'{operator!r} needs a list of numbers or "$name", not {show(value)}')
    return Condition(column, operator, [*map(_VALUE.read, value)])


def _read_filter(given: Any) -> list[Condition]:
    if isinstance(given, np.ndarray) and given.dtype == BYTES:  # A saved pipeline may take its filter as an input.
        given = given.item()
    if isinstance(given, str | bytes):
        charge_memory(_BYTES_PER_CHARACTER * len(given))
        try:
            given = json.loads(given) if given.strip() else []
        except RecursionError:
            raise ValueError(given) from None
    if not isinstance(given, list | tuple):
        raise TypeError(given)
    if len(given) > MAX_CONDITIONS:
        raise TooLargeError(f"the filter has {len(given)} conditions; the limit is {MAX_CONDITIONS}")
    conditions = []
    for number, item in enumerate(given):
        try:
            conditions.append(_condition(item))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"filter[{number}]: {error}") from None
    return conditions


_KIND = Kind("filter", "a list of [column, operator, value], or its JSON", "", {"type": "string"}, _read_filter)
FILTER = Parameter("filter", _KIND, (), "A JSON list of [column, operator, value], all of which must hold.")


def references_in(given: Any) -> list[str]:
    """Return the "$name" and "@name" values of a filter."""
    if given is None:
        return []
    return [condition.reference for condition in FILTER.read(given) if condition.reference]


def _members(numbers: Sequence[float], dtype: DType) -> Array:
    """Return the numbers that a value of `dtype` can equal, each rounded as `==` would round it."""
    if dtype in INEXACT:
        exact = np.array([number for number in numbers if isinstance(number, float) or abs(number) < 2**1023], float)
        with np.errstate(over="ignore"):
            rounded = exact.astype(dtype)
        members: Array = rounded[np.isinf(rounded) == np.isinf(exact)]
        return members
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([int(number) for number in numbers if low <= number <= high and number == int(number)], dtype)


def _is_in(source: Source, name: str, members: Array) -> Array:
    column = source.column(name)
    if name != KEY or members.dtype != column.dtype:
        return source.backends.call("isin", x=column, y=members)
    rows = source.table.index.find(members)
    charge_memory(column.size + rows.nbytes)
    mask = np.zeros(column.shape, BOOL)
    mask[rows[rows >= 0]] = True
    return mask


def _holds(source: Source, condition: Condition, tensors: Mapping[str, Any]) -> Array:
    name, operator, value = condition
    check_column(name, list(source.table.schema))
    spec = source.table.schema[name]
    if spec.shape:
        raise InvalidArgumentError(f"a column must have shape [], but {name!r} has {list(spec.shape)}")
    if condition.reference:
        value = tensors.get(condition.reference)
        if not isinstance(value, np.ndarray):
            raise InvalidArgumentError(f"{show(condition.reference)} is no input of the request")
    if operator in _COMPARISONS:
        if condition.reference and value.size != 1:
            raise InvalidArgumentError(f"{operator!r} needs one value, but {condition.value} has {value.size}")
        limit = value.reshape(()) if condition.reference else value
        return source.backends.call(_COMPARISONS[operator], x=source.column(name), y=limit)
    mask = _is_in(source, name, value if condition.reference else _members(value, spec.dtype))
    return mask if operator == "in" else source.backends.call("logical_not", x=mask)


def passing_rows(source: Source, conditions: Sequence[Condition], tensors: Mapping[str, Any]) -> Array | None:
    """Return a mask of the rows that pass, or None if there is no condition. It may lie on a device."""
    mask = None
    for number, condition in enumerate(conditions):
        try:
            holds = _holds(source, condition, tensors)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"filter[{number}]: {error}") from None
        mask = holds if mask is None else source.backends.call("logical_and", x=mask, y=holds)
    return mask
