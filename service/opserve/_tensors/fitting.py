"""Brings a caller's values to the datatype of a column or of a model's input."""

from typing import Any

import numpy as np

from opserve_kernels._api import (
    BYTES,
    INEXACT,
    NAMES,
    Array,
    DType,
    InvalidArgumentError,
    call,
    charge_memory,
    list_as_tensor,
    read_number,
    show,
)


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
    if given.dtype in INEXACT and dtype not in INEXACT:  # `cast` would report a value out of range under its own name.
        charge_memory(given.size * dtype.itemsize)
        with np.errstate(all="ignore"):
            converted: Array = given.astype(dtype)
    else:
        converted = call("cast", x=given, datatype=dtype)
    if given.dtype in INEXACT and dtype in INEXACT:
        charge_memory(3 * given.size)
        fits = ~np.isinf(converted)
        if not fits.all():  # An infinity is an overflow, unless the caller sent it.
            fits = fits | np.isinf(given)
    else:
        fits = call("equal", x=converted, y=given)
    if not fits.all():
        raise _first_unfit(name, given, fits, dtype)
    return converted
