"""Brings a caller's keys and values to the types of their columns."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opserve._storage.formats.table_schema import KEY, MAX_KEY_BYTES, ColumnType, Schema
from opserve._storage.formats.texts import text_lengths
from opserve._tensors.fitting import fitted
from opserve_client._wire.table_values import as_json_list, as_microseconds, as_objects
from opserve_client._wire.tensors import WireError
from opserve_kernels._api import (
    BOOL,
    BYTES,
    INT64,
    INTEGERS,
    NAMES,
    Array,
    DType,
    InvalidArgumentError,
    charge_memory,
    read_number,
    show,
)

_FIRST_MOMENT = as_microseconds("0001-01-01")
_LAST_MOMENT = as_microseconds("9999-12-31T23:59:59.999999")
_BYTES_PER_OBJECT = 64
_PARSED_JSON_BYTES = 32  # A character of JSON takes at most about this much memory, once it is parsed.


def _place(argument: str, position: int, shape: tuple[int, ...]) -> str:
    return f"{argument}{[*map(int, np.unravel_index(position, shape))] if shape else ''}"


def _converted(argument: str, items: Array, convert: Callable[[Any], Any]) -> Array:
    """Convert each element of an array of objects. An error names the element."""
    charge_memory(_BYTES_PER_OBJECT * items.size)
    converted = []
    try:
        for item in items.flat:
            converted.append(convert(item))
    except WireError as error:
        raise InvalidArgumentError(f"{_place(argument, len(converted), items.shape)}: {error}") from None
    return as_objects(converted, items.shape)


def _as_items(argument: str, given: Any, expected: str) -> Array:
    """Return a BYTES tensor, nested lists or one value as an array of objects."""
    if not isinstance(given, np.ndarray):
        return np.array(given, BYTES)
    if given.dtype != BYTES and given.size:
        raise InvalidArgumentError(f"{argument} must be {expected}, not {NAMES[given.dtype]}")
    return given.astype(BYTES, copy=False)


def as_text(item: Any) -> bytes:
    try:
        if isinstance(item, str):
            return item.encode()
        if isinstance(item, bytes):
            if not item.isascii():
                item.decode()
            return item
    except UnicodeError:
        raise WireError(f"{show(item)} is not valid UTF-8") from None
    raise WireError(f"{show(item)} is not text")


def as_texts(argument: str, given: Any) -> Array:
    return _converted(argument, _as_items(argument, given, "text"), as_text)


def _list_in_json(text: bytes) -> bytes:
    try:
        return as_json_list(json.loads(text))
    except (ValueError, RecursionError):
        raise WireError(f"{show(text.decode())} is not a JSON array of texts") from None


def _as_lists(argument: str, given: Any, rank: int) -> Array:
    """Convert lists of texts, or their JSON. Plain lists are nested to the keys' `rank`, and then once more."""
    list_in_json = cache(_list_in_json)  # Many rows have the same tags.

    def convert(item: Any) -> bytes:
        return list_in_json(as_text(item)) if isinstance(item, str | bytes) else as_json_list(item)

    if not isinstance(given, list):
        texts = as_texts(argument, given)
        lengths = text_lengths(texts)
        charge_memory(_PARSED_JSON_BYTES * int(lengths.max(initial=0)) + int(lengths.sum()))
        return _converted(argument, texts, convert)
    items = [given]
    shape = []
    for _ in range(rank):
        if not all(isinstance(item, list) and len(item) == len(items[0]) for item in items):
            raise InvalidArgumentError(f"{argument} must have a list of texts for each key")
        shape.append(len(items[0]) if items else 0)
        items = [inner for item in items for inner in item]
    return _converted(argument, as_objects(items, tuple(shape)), convert)


def _number_in(item: Any) -> Any:
    if not isinstance(item, str | bytes):
        return item
    text = as_text(item).decode()
    try:
        return read_number(text)
    except ValueError:
        raise WireError(f"{show(text)} is not a number") from None


def as_numbers(argument: str, given: Any, dtype: DType) -> Array:
    """Convert as `fitted` does. A number in a list may be a string, as JSON needs for NaN and for long integers."""
    try:
        return fitted(argument, given, dtype)
    except InvalidArgumentError:
        if not isinstance(given, list):
            raise
    items = _converted(argument, _as_items(argument, given, "numbers"), _number_in)
    return fitted(argument, items.tolist(), dtype)


def moment_in(item: Any) -> Any:
    """Return an ISO 8601 text as microseconds, and a number as it is."""
    return item if type(item) in (int, float) else as_microseconds(item)


def as_moments(argument: str, given: Any) -> Array:
    if not isinstance(given, np.ndarray) or given.dtype == BYTES:
        given = _converted(argument, _as_items(argument, given, "dates"), moment_in).tolist()
    moments = fitted(argument, given, INT64)
    is_outside = (moments < _FIRST_MOMENT) | (moments > _LAST_MOMENT)
    if is_outside.any():
        at = int(is_outside.argmax())
        raise InvalidArgumentError(
            f"{_place(argument, at, moments.shape)} is {moments.flat[at]}, which is outside the years 1 to 9999;"
            " a timestamp counts microseconds since 1970"
        )
    return moments


def as_keys(schema: Schema, given: Any, argument: str = "keys") -> Array:
    if schema[KEY].is_text:
        return as_texts(argument, given)
    if isinstance(given, np.ndarray) and given.dtype == BYTES:  # This is how `keys_as_text` gives them.
        given = _converted(argument, given, _number_in).tolist() if given.size else np.empty(given.shape, INT64)
    if isinstance(given, np.ndarray) and given.dtype not in INTEGERS and given.size:
        raise InvalidArgumentError(f"{argument} must be integers, not {NAMES[given.dtype]}")
    return as_numbers(argument, given, schema[KEY].dtype)


def check_key_lengths(keys: Array) -> None:
    lengths = text_lengths(keys)
    if lengths.max(initial=0) > MAX_KEY_BYTES:
        place = _place("keys", int(lengths.argmax()), keys.shape)
        raise InvalidArgumentError(f"{place} has {lengths.max()} bytes; a key may have {MAX_KEY_BYTES}")


def keys_as_text(keys: Array) -> Array:
    return keys if keys.dtype == BYTES else _converted("keys", keys, lambda key: b"%d" % key)


def empty_value(column: ColumnType) -> bytes | int:
    return b"" if column.is_text else 0


def _without_nulls(argument: str, given: Any, column: ColumnType) -> tuple[Any, Array | None]:
    """Return single values with the empty one in place of each None, and a mask of the others if there was any."""
    if isinstance(given, np.ndarray) or column.declared_shape:
        return given, None
    items = np.array(given, BYTES)
    valid = np.array([item is not None for item in items.flat], BOOL).reshape(items.shape)
    if valid.all():
        return given, None
    if not column.nullable:
        place = _place(argument, int(valid.argmin()), valid.shape)
        raise InvalidArgumentError(f"{place} is null, but the column is not nullable")
    items[~valid] = empty_value(column)
    return items.tolist(), valid


def column_values(argument: str, given: Any, column: ColumnType, rank: int) -> tuple[Array, Array | None]:
    """Return values for keys of some `rank`, and which of them are not null, unless all are."""
    given, valid = _without_nulls(argument, given, column)
    if column.is_list:
        return _as_lists(argument, given, rank), valid
    if column.is_text:
        return as_texts(argument, given), valid
    if column.is_timestamp:
        return as_moments(argument, given), valid
    return as_numbers(argument, given, column.dtype), valid
