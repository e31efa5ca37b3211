"""Checks the verbs that write."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve._storage.formats.table_schema import Schema
from opserve._storage.table import KeyedWrite
from opserve._tables.columns import as_keys, check_column, value_columns
from opserve._tables.verbs import COLUMN_PREFIX, Verb
from opserve._tensors.fitting import fitted
from opserve_kernels._api import NAMES, OPS, Array, InvalidArgumentError, empty


def _values(verb: Verb, schema: Schema, name: str, given: Any, keys: Array) -> Array:
    check_column(name, value_columns(schema))
    dtype, row_shape = schema[name]
    argument = COLUMN_PREFIX + name
    if verb.name == "add" and dtype not in OPS["scatter_nd_add"].datatypes:
        raise InvalidArgumentError(f"{name!r} is {NAMES[dtype]}, so nothing can be added to it")
    values = fitted(argument, given, dtype)
    shape = (*keys.shape, *row_shape)
    if not values.ndim and not isinstance(given, np.ndarray):  # A bare number stands for every element.
        number = values
        values = empty((keys.size, *row_shape), dtype)
        values[...] = number
    elif values.shape != shape and (keys.size or values.size):
        raise InvalidArgumentError(
            f"{argument} must have shape {list(shape)}, a {list(row_shape)} for each key, not {list(values.shape)}"
        )
    return values.reshape(keys.size, math.prod(row_shape))


def checked_write(verb: Verb, schema: Schema, arguments: Mapping[str, Any]) -> KeyedWrite:
    verb.read_parameters(arguments)
    keys = as_keys(schema, arguments["keys"])
    columns = {}
    for argument, given in arguments.items():
        if argument.startswith(COLUMN_PREFIX):
            name = argument.removeprefix(COLUMN_PREFIX)
            columns[name] = _values(verb, schema, name, given, keys)
    return KeyedWrite(keys.reshape(-1), columns if verb.takes_columns else None, verb.name == "add")
