"""Reads a filter, and then brings its values to the types of their columns. `matching` applies it to rows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve._storage.formats.table_schema import ColumnType, Schema
from opserve._tables.columns import check_column
from opserve._tables.references import (
    Guesses,
    Reference,
    check_unambiguous,
    reference_in,
    unresolved_error,
    unwrapped,
)
from opserve._tables.values import as_moments, as_texts
from opserve_kernels._api import (
    BOOL,
    BOOLEAN,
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
_MAX_DEPTH = 16
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
MEMBERSHIPS = ("in", "not in")
NULL_TESTS = ("is null", "is not null")
_OPERATORS = (*COMPARISONS, *MEMBERSHIPS, "contains", "starts with", *NULL_TESTS)
_BYTES_PER_CHARACTER = 64  # JSON takes at most about this much memory, once it is parsed.
_VALUE = Parameter("the value", NUMBER, None, "")
_WHETHER = Parameter("the value", BOOLEAN, None, "")


class Condition(NamedTuple):
    place: str  # Errors name the condition by this.
    column: str
    operator: str
    value: Any


class Group(NamedTuple):
    """Holds if `all` of its members do, if `any` does, or if its one member does `not`."""

    kind: str
    members: Sequence["Member"]


Member: TypeAlias = Condition | Group
NO_FILTER = Group("all", ())


def conditions_in(member: Member) -> Iterator[Condition]:
    if isinstance(member, Condition):
        yield member
    else:
        for each in member.members:
            yield from conditions_in(each)


def _condition(given: Any, place: str) -> Condition:
    if not (isinstance(given, list | tuple) and len(given) in (2, 3) and isinstance(given[0], str)):
        raise InvalidArgumentError(
            f"{place}: it must be [column, operator, value], or an object with any, all or not, not {show(given)}"
        )
    column, operator, *rest = given
    if isinstance(operator, str):
        operator = " ".join(operator.lower().split())
    if operator == "=":
        operator = "=="
    if operator not in _OPERATORS:
        raise InvalidArgumentError(
            f"{place}: the operator must be one of {', '.join(_OPERATORS)}, not {show(operator)}"
        )
    value = rest[0] if rest else None
    if value is None and operator not in NULL_TESTS:
        raise InvalidArgumentError(f'{place}: {operator!r} needs a value, not None; "is null" tests for a null')
    return Condition(place, column, operator, value)


class _Reader:
    def __init__(self) -> None:
        self._count = 0

    def members(self, given: Sequence[Any], place: str, depth: int) -> list[Member]:
        return [self.member(each, f"{place}[{number}]", depth) for number, each in enumerate(given)]

    def member(self, given: Any, place: str, depth: int) -> Member:
        if depth > _MAX_DEPTH:
            raise TooLargeError(f"the filter is nested more than {_MAX_DEPTH} deep")
        if isinstance(given, dict) and len(given) == 1 and given.keys() <= {"any", "all", "not"}:
            [(kind, inner)] = given.items()
            return self._group(kind, inner, f"{place}.{kind}", depth + 1)
        self._count += 1
        if self._count > MAX_CONDITIONS:
            raise TooLargeError(f"the filter has more conditions than the limit of {MAX_CONDITIONS}")
        return _condition(given, place)

    def _group(self, kind: str, inner: Any, place: str, depth: int) -> Group:
        is_list = isinstance(inner, list | tuple) and bool(inner) and not isinstance(inner[0], str)
        if kind == "not":  # A list of members there must all hold, as it must in the filter itself.
            negated = Group("all", self.members(inner, place, depth)) if is_list else self.member(inner, place, depth)
            return Group(kind, [negated])
        if not is_list:
            raise InvalidArgumentError(f"{place} must be a list of one or more conditions, not {show(inner)}")
        return Group(kind, self.members(inner, place, depth))


def _read_filter(given: Any) -> Group:
    if isinstance(given, np.ndarray) and given.dtype == BYTES:  # A saved pipeline may take its filter as an input.
        given = given.item()
    if isinstance(given, str | bytes):
        charge_memory(_BYTES_PER_CHARACTER * len(given))
        try:
            given = json.loads(given, object_pairs_hook=_without_repeats) if given.strip() else []
        except RecursionError:
            raise ValueError(given) from None
    if isinstance(given, dict):
        return Group("all", [_Reader().member(given, "filter", 0)])
    if not isinstance(given, list | tuple):
        raise TypeError(given)
    return Group("all", _Reader().members(given, "filter", 0))


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(members)) < len(members):
        raise InvalidArgumentError("an object of the filter has the same member twice")
    return dict(members)


_KIND = Kind("filter", "a list of [column, operator, value], or its JSON", "", {"type": "string"}, _read_filter)
FILTER = Parameter(
    "filter", _KIND, NO_FILTER, "A JSON list of [column, operator, value] and of any, all and not. All must hold."
)


def references_in(given: Any) -> list[Reference]:
    """Return the values of a filter that are references, or could be."""
    if given is None:
        return []
    return list(filter(None, (reference_in(each.value) for each in conditions_in(FILTER.read(given)))))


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


def _check_operator(name: str, column: ColumnType, operator: str) -> None:
    if column.shape:
        raise InvalidArgumentError(f"a column must have shape [], but {name!r} has {list(column.shape)}")
    if operator in NULL_TESTS:
        return
    if column.is_list != (operator == "contains"):
        raise InvalidArgumentError(f"'contains' is the one operator for lists of texts, and {name!r} is {column}")
    if operator == "starts with" and not column.is_text:
        raise InvalidArgumentError(f"'starts with' is for text, and {name!r} is {column}")


def _resolved(value: Any, is_text: bool, tensors: Mapping[str, Any], guesses: Guesses) -> Any:
    reference = reference_in(value)
    if reference is None:
        return unwrapped(value)
    if is_text and not reference.is_explicit:
        check_unambiguous(guesses.get(reference.target))
        return value
    tensor = tensors.get(reference.target)
    if not isinstance(tensor, np.ndarray):
        raise unresolved_error(reference.target)
    return tensor


def _typed_value(value: Any, column: ColumnType, operator: str) -> Any:
    """Return a number, a text or a tensor of one value. For `in`, return a tensor of the members."""
    is_tensor = isinstance(value, np.ndarray)
    takes_list = operator in MEMBERSHIPS
    if takes_list and not (is_tensor or isinstance(value, list | tuple)):
        raise InvalidArgumentError(f'{operator!r} needs a list or {{"ref": "$name"}}, not {show(value)}')
    if column.is_text:
        value = as_texts("the value", value)
    elif column.is_timestamp:
        value = as_moments("the value", value)
    elif not is_tensor:
        return _members([*map(_VALUE.read, value)], column.dtype) if takes_list else _VALUE.read(value)
    if takes_list:
        return value
    if value.size != 1 or (value.ndim and not is_tensor):
        raise InvalidArgumentError(f"{operator!r} needs one value, not a list of {value.size}")
    return value.item() if column.is_text else value.reshape(())


def _typed_condition(condition: Condition, schema: Schema, tensors: Mapping[str, Any], guesses: Guesses) -> Condition:
    _, name, operator, value = condition
    check_column(name, list(schema))
    column = schema[name]
    _check_operator(name, column, operator)
    if operator in NULL_TESTS:
        is_affirmed = value is None or _WHETHER.read(_resolved(value, False, tensors, guesses))
        return condition._replace(operator="is null", value=is_affirmed == (operator == "is null"))
    return condition._replace(value=_typed_value(_resolved(value, column.is_text, tensors, guesses), column, operator))


def typed_filter(group: Group, schema: Schema, tensors: Mapping[str, Any], guesses: Guesses) -> Group:
    """Check a filter against a schema, and put tensors in place of its references."""
    members: list[Member] = []
    for member in group.members:
        if isinstance(member, Group):
            members.append(typed_filter(member, schema, tensors, guesses))
            continue
        try:
            members.append(_typed_condition(member, schema, tensors, guesses))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{member.place}: {error}") from None
    return Group(group.kind, members)
