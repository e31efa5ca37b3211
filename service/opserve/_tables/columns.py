"""Finds a table's columns by name, and brings keys and values to their datatypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve._storage.formats.table_schema import KEY, Schema
from opserve._tensors.fitting import fitted
from opserve_kernels._api import (
    INTEGERS,
    NAMES,
    Array,
    InvalidArgumentError,
    show,
    suggest,
)


def value_columns(schema: Schema) -> list[str]:
    return [name for name in schema if name != KEY]


def check_column(name: str, known: Sequence[str]) -> None:
    if name not in known:
        listed = ", ".join(known) or "none"
        raise InvalidArgumentError(f"the table has no column {show(name)} (it has {listed}){suggest(name, known)}")


def chosen_column(schema: Schema, name: str | None, fitting: Sequence[str], needs: str) -> str:
    """Return the column that is named, or the only one of those that fit. `needs` says what makes one fit."""
    if name is not None:
        check_column(name, value_columns(schema))
        return name
    if not fitting:
        raise InvalidArgumentError(f"the table has no column {needs}")
    if len(fitting) > 1:
        raise InvalidArgumentError(f"the argument 'column' must say which of {', '.join(fitting)} is meant")
    return fitting[0]


def as_keys(schema: Schema, given: Any) -> Array:
    if isinstance(given, np.ndarray) and given.dtype not in INTEGERS and given.size:
        raise InvalidArgumentError(f"keys must be integers, not {NAMES[given.dtype]}")
    return fitted("keys", given, schema[KEY].dtype)
