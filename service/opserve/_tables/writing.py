"""Checks the verbs that write."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve._storage.formats.table_schema import KEY, ColumnType, Schema, validity_of
from opserve._storage.tables.writes import KeyedWrite
from opserve._tables.columns import check_column, value_columns
from opserve._tables.filters import Group
from opserve._tables.matching import passing_rows
from opserve._tables.source import Source
from opserve._tables.values import as_keys, as_numbers, check_key_lengths, column_values, empty_value
from opserve._tables.verbs import Verb
from opserve_client._wire.table_values import COLUMN_PREFIX, GIVEN_PREFIX, VALID_PREFIX
from opserve_kernels._api import BOOL, OPS, Array, InvalidArgumentError, Shape, charge_memory, empty


def _as_matrix(argument: str, values: Array, is_bare: bool, keys: Array, row_shape: Shape) -> Array:
    shape = (*keys.shape, *row_shape)
    width = math.prod(row_shape)
    if is_bare and not values.ndim:  # A bare value stands for every element.
        matrix = empty((keys.size, width), values.dtype)
        matrix[...] = values
        return matrix
    if values.shape != shape and (keys.size or values.size):
        raise InvalidArgumentError(
            f"{argument} must have shape {list(shape)}, a {list(row_shape)} for each key, not {list(values.shape)}"
        )
    return values.reshape(keys.size, width)


def _mask(argument: str, given: Any, keys: Array) -> Array:
    return _as_matrix(argument, as_numbers(argument, given, BOOL), not isinstance(given, np.ndarray), keys, ())


def _check_addable(name: str, column: ColumnType) -> None:
    if column.is_timestamp or column.dtype not in OPS["scatter_nd_add"].datatypes:
        raise InvalidArgumentError(f"{name!r} is {column.datatype}, so nothing can be added to it")


def _stored_values(
    verb: Verb, name: str, column: ColumnType, arguments: Mapping[str, Any], keys: Array
) -> dict[str, Array]:
    """Return the matrix of one column, and that of its validity if it is nullable."""
    argument = COLUMN_PREFIX + name
    is_bare = not isinstance(arguments[argument], np.ndarray)
    values, not_null = column_values(argument, arguments[argument], column, keys.ndim)
    values = _as_matrix(argument, values, is_bare, keys, column.shape)
    if not (column.nullable or VALID_PREFIX + name in arguments):
        return {name: values}
    valid = _as_matrix(argument, np.array(True) if not_null is None else not_null, True, keys, ())
    if VALID_PREFIX + name in arguments:
        valid &= _mask(VALID_PREFIX + name, arguments[VALID_PREFIX + name], keys)
    if not valid.all():
        if verb.name == "add":
            raise InvalidArgumentError(f"{argument} has a null, which cannot be added")
        if not column.nullable:
            raise InvalidArgumentError(f"{argument}[{valid.argmin()}] is null, but the column is not nullable")
        charge_memory(values.nbytes)
        values = np.where(valid, values, np.array(empty_value(column), values.dtype))
    return {name: values, validity_of(name): valid} if column.nullable else {name: values}


def checked_write(verb: Verb, schema: Schema, arguments: Mapping[str, Any]) -> KeyedWrite:
    """Check a write of some keys. Its arguments must be settled."""
    parameters = verb.read_parameters(arguments)
    keys = as_keys(schema, arguments["keys"])
    if not verb.takes_columns:
        return KeyedWrite(keys.reshape(-1), None)
    if schema[KEY].is_text:
        check_key_lengths(keys)
    columns: dict[str, Array] = {}
    given: dict[str, Array] = {}
    for argument in arguments:
        _, _, name = argument.partition(".")
        if argument.startswith((VALID_PREFIX, GIVEN_PREFIX)) and COLUMN_PREFIX + name not in arguments:
            raise InvalidArgumentError(f"{argument} needs {COLUMN_PREFIX}{name} beside it")
        if argument.startswith(COLUMN_PREFIX):
            check_column(name, value_columns(schema))
            if verb.name == "add":
                _check_addable(name, schema[name])
            stored = _stored_values(verb, name, schema[name], arguments, keys)
            columns |= stored
            if GIVEN_PREFIX + name in arguments:
                given |= dict.fromkeys(stored, _mask(GIVEN_PREFIX + name, arguments[GIVEN_PREFIX + name], keys)[:, 0])
    return KeyedWrite(keys.reshape(-1), columns, verb.name == "add", parameters["if_absent"] == "skip", given)


def check_narrows(conditions: Group) -> None:
    if not conditions.members:
        raise InvalidArgumentError("the filter is empty, so it would delete every row; drop the table for that")


def filtered_delete(source: Source, conditions: Group) -> KeyedWrite:
    check_narrows(conditions)
    keys = source.table.keys
    return KeyedWrite(keys.values_of(keys.cells[passing_rows(source, conditions)]), None)
