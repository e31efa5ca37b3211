"""Turns a caller's texts, lists, dates and missing values into the tensors of a table's columns."""

import math
from collections.abc import Callable, Mapping, Set
from datetime import date
from typing import Any, TypeAlias

import numpy as np

from opserve_client._errors import InvalidArgumentError
from opserve_client._reference import is_tensor
from opserve_client._torch import is_torch
from opserve_client._values import as_parameter, as_tensor, is_bare_number
from opserve_client._wire.table_values import (
    COLUMN_PREFIX,
    MICROSECONDS,
    TIMESTAMP,
    VALID_PREFIX,
    as_json_list,
    as_microseconds,
    as_objects,
)
from opserve_client._wire.tensors import BYTES, Array, WireError, canonical, show

ColumnType: TypeAlias = Mapping[str, Any]  # As in a table's metadata, it has "datatype", "shape" and maybe "nullable".
_MISSING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")  # The last three are pandas' and NumPy's.
_INEXACT = ("FP16", "BF16", "FP32", "FP64", "COMPLEX64", "COMPLEX128")


def is_text(column: ColumnType) -> bool:
    return bool(column["datatype"] == "BYTES")


def _microseconds(moments: Array) -> Array:
    return moments.astype(MICROSECONDS).view(np.int64)


def as_literal(name: str, value: Any) -> Any:
    """Convert a value or a list of them to what JSON can hold. A date becomes its ISO 8601 text."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, list | tuple):
        return [as_literal(name, item) for item in value]
    if isinstance(value, np.datetime64):
        return str(value.astype(MICROSECONDS))
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InvalidArgumentError(f"{name} is {show(value)}, which is not valid UTF-8") from None
    return as_parameter(name, value)


def literal_tensor(name: str, values: Any) -> Array:
    """Convert an array or a data frame's column, which may hold dates."""
    array = values if is_torch(values) else np.asarray(values)
    if isinstance(array, np.ndarray) and array.size and isinstance(array.flat[0], date | np.datetime64):
        moments, valid = _single_values(name, values, {"datatype": TIMESTAMP})
        if not valid.all():
            raise InvalidArgumentError(f"{name} has a missing date")
        return moments
    return as_tensor(name, values)


def _as_python(values: Any) -> Any:
    """Return the values of an array or of a data frame's column as a list, in which a missing one shows."""
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(values, method):
            return getattr(values, method)()
    return values


def _is_missing(item: Any, nan_is_missing: bool) -> bool:
    if isinstance(item, float | np.floating):
        return nan_is_missing and math.isnan(item)
    if isinstance(item, np.datetime64):
        return bool(np.isnat(item))
    return type(item).__name__ in _MISSING_TYPES


def _converted(name: str, items: Array, convert: Callable[[Any], Any]) -> Array:
    converted = []
    try:
        for item in items.flat:
            converted.append(convert(item))
    except WireError as error:
        raise InvalidArgumentError(f"{name}[{len(converted)}]: {error}") from None
    return as_objects(converted, items.shape)


def _moment(item: Any) -> Any:
    return item if isinstance(item, int | np.integer) and not isinstance(item, bool) else as_microseconds(item)


def _text(item: Any) -> Any:
    if not isinstance(item, str | bytes):
        raise WireError(f"{show(item)} is not text")
    return item


def _single_values(name: str, values: Any, column: ColumnType) -> tuple[Array, Array]:
    """Convert the values of a column of shape []. Return them with a mask of those that are not missing."""
    datatype = column["datatype"]
    is_pandas = type(values).__module__.startswith("pandas")
    nan_is_missing = datatype not in _INEXACT or (is_pandas and column.get("nullable", False))
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":  # Their `tolist` may give plain integers.
        if datatype != TIMESTAMP or dtype.kind == "m":
            raise InvalidArgumentError(f"{name} holds {dtype}, but the column is {datatype}")
        moments = np.asarray(values)
        valid = np.asarray(~np.isnat(moments) & ~np.ma.getmask(values))
        return np.where(valid, _microseconds(moments), 0), valid
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in ("biu" if nan_is_missing else "biufcV")
    if is_torch(values) or (is_numeric and not isinstance(values, np.ma.MaskedArray)):
        return as_tensor(name, values), np.array(True)
    items = np.array(_as_python(values), BYTES)
    valid = np.array([not _is_missing(item, nan_is_missing) for item in items.flat], bool).reshape(items.shape)
    items[~valid] = "" if is_text(column) else False if datatype == "BOOL" else 0
    if is_text(column):
        return as_tensor(name, _converted(name, items, _text)), valid
    if datatype == TIMESTAMP:
        items = _converted(name, items, _moment)
    return as_tensor(name, items.tolist()), valid


def _json_list(item: Any) -> Any:
    if isinstance(item, str | bytes):  # This is the list's JSON already, which the server checks.
        return item
    if isinstance(item, Set):
        item = sorted(item, key=str)
    return as_json_list(list(item) if isinstance(item, tuple) else _as_python(item))


def _lists(name: str, values: Any, key_shape: tuple[int, ...] | None) -> Array:
    """Convert a list of texts for each key. Keys that only the server will know are taken to be a vector."""
    items = [values]
    shape = []
    for _ in range(1 if key_shape is None else len(key_shape)):
        items = [_as_python(item) for item in items]
        if not all(isinstance(item, list | tuple) and len(item) == len(items[0]) for item in items):
            raise InvalidArgumentError(f"{name} must have a list of texts for each key")
        shape.append(len(items[0]) if items else 0)
        items = [inner for item in items for inner in item]
    return canonical(_converted(name, as_objects(items, tuple(shape)), _json_list))


def column_arguments(
    name: str, values: Any, column: ColumnType | None, key_shape: tuple[int, ...] | None
) -> dict[str, Any]:
    """Return the arguments of a write that give one column's values. `column` is None if its type is not known."""
    argument = COLUMN_PREFIX + name
    if is_tensor(values):
        return {argument: values}
    if isinstance(values, str):
        return {argument: {"text": values} if column is None or is_text(column) else values}
    if is_bare_number(values):
        return {argument: as_parameter(argument, values)}
    if column is not None and column["shape"] == [-1]:
        return {argument: _lists(argument, values, key_shape)}
    if column is None or column["shape"]:
        return {argument: as_tensor(argument, values)}
    if values is None:
        return {argument: {"text": ""} if is_text(column) else 0, VALID_PREFIX + name: False}
    if column["datatype"] == TIMESTAMP and isinstance(values, date | np.datetime64):
        return {argument: as_literal(argument, values)}
    tensor, valid = _single_values(argument, values, column)
    return {argument: tensor} if valid.all() else {argument: tensor, VALID_PREFIX + name: valid}
