"""Finds a table's columns by name, and brings keys and values to their datatypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve._formats.table_schema import KEY, Schema
from opserve_kernels._api import (
    BYTES,
    INEXACT,
    INTEGERS,
    NAMES,
    Array,
    DType,
    InvalidArgumentError,
    call,
    charge_memory,
    list_as_tensor,
    may_scan,
    read_number,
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


def _first_unfit(name: str, given: Array, fits: Array, dtype: DType) -> InvalidArgumentError:
    at = np.unravel_index(fits.argmin(), given.shape)
    return InvalidArgumentError(f"{name}{[*map(int, at)]} is {given[at]}, which does not fit {NAMES[dtype]}")


def fitted(name: str, given: Any, dtype: DType) -> Array:
    """Return a tensor, a list or a number as `dtype`. Floats may be rounded to a float type; all else must be exact."""
    if not isinstance(given, np.ndarray):
        try:
            return list_as_tensor(name, read_number(given) if isinstance(given, str) else given, dtype)
        except InvalidArgumentError:
            raise
        except ValueError:
            raise InvalidArgumentError(f'{name} must be a tensor, "@name" or a number, not {show(given)}') from None
    if given.dtype == dtype:
        return given
    if given.dtype == BYTES or (given.dtype.kind == "c" and dtype.kind != "c"):
        raise InvalidArgumentError(f"{name} is {NAMES[given.dtype]}, which does not fit {NAMES[dtype]}")
    if given.dtype in INEXACT and dtype not in INEXACT:  # `cast` would refuse what is out of range, by another name.
        may_scan(16 * given.nbytes)
        charge_memory(given.size * dtype.itemsize)
        with np.errstate(all="ignore"):
            converted: Array = given.astype(dtype)
    else:
        converted = call("cast", x=given, datatype=dtype)
    if given.dtype in INEXACT and dtype in INEXACT:
        may_scan(16 * given.size)
        charge_memory(3 * given.size)
        fits = ~np.isinf(converted)
        fits = fits if fits.all() else fits | np.isinf(given)
    else:
        fits = call("equal", x=converted, y=given)
    if not fits.all():
        raise _first_unfit(name, given, fits, dtype)
    return converted


def as_keys(schema: Schema, given: Any) -> Array:
    if isinstance(given, np.ndarray) and given.dtype not in INTEGERS and given.size:
        raise InvalidArgumentError(f"keys must be integers, not {NAMES[given.dtype]}")
    return fitted("keys", given, schema[KEY].dtype)
