"""Converts a bare number, or a list of numbers, to a tensor."""

import math
from typing import TypeAlias

import numpy as np

from opserve_kernels._catalogue.declaration import ScalarRule
from opserve_kernels._datatypes import BOOL, FP64, INEXACT, INT64, NAMES, UINT64, Array, DType
from opserve_kernels._errors import InvalidArgumentError, show

Number: TypeAlias = bool | int | float


def _fit(number: Number, dtype: DType) -> Array | None:
    """Convert `number` to `dtype`, or return None if it does not fit. Only float types may round it."""
    if dtype in INEXACT:
        with np.errstate(over="ignore"):
            rounded = np.array(float(number)).astype(dtype)
        return rounded if math.isinf(number) or not np.isinf(rounded) else None
    if isinstance(number, float) and not number.is_integer():
        return None
    low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(int(number), dtype) if low <= number <= high else None


def _keep_value(number: Number) -> Array:
    """Convert `number` to a type in which it compares as the original number would."""
    if not isinstance(number, float):
        for dtype in (INT64, UINT64):
            exact = _fit(number, dtype)
            if exact is not None:
                return exact
        if number < 0:  # Just below INT64's range, the nearest float would wrongly equal INT64's minimum.
            below_int64 = math.nextafter(-(2.0**63), -math.inf)
            return np.array(min(float(number), below_int64))
        return np.array(float(number))
    return np.array(number)


def number_as_tensor(name: str, number: Number, scalar_rule: ScalarRule, partner: DType | None) -> Array:
    if partner is None:
        scalar_rule = ScalarRule.ALONE
        if isinstance(number, bool):
            partner = BOOL
        elif isinstance(number, int):
            partner = INT64
        else:
            partner = FP64
    try:
        tensor = _fit(number, partner)
        if tensor is None and scalar_rule is ScalarRule.COMPARED:
            return _keep_value(number)
    except OverflowError:
        tensor = None
        partner = FP64
    if tensor is None:
        raise InvalidArgumentError(f"{name} is {show(number)}, which does not fit {NAMES[partner]}")
    return tensor


def list_as_tensor(name: str, values: object, dtype: DType) -> Array:
    """Convert a list to `dtype`, the other operand's type. Floats are rounded, and other types must be exact."""
    given = np.asarray(values, dtype=None if dtype in INEXACT else object)
    try:
        with np.errstate(all="ignore"):
            if given.dtype.kind in "biufO" or given.dtype.kind == dtype.kind == "c":
                tensor = given.astype(dtype)
                # A float may be rounded, but it must not overflow to infinity.
                fits = np.isinf(tensor) == np.isinf(given) if dtype in INEXACT else tensor == given
                if fits.all():
                    return tensor
    except (OverflowError, TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"{name} holds values that do not fit {NAMES[dtype]}: {show(values)}")


def with_exact_integers(name: str, values: object, array: Array) -> Array:
    """Return `array`, which NumPy made from `values`, or an exact UINT64 one if it has integers too large for INT64."""
    if array.dtype != object and not (array.dtype == FP64 and array.max(initial=0) >= 2**63):
        return array
    items = np.asarray(values, object)
    if not all(isinstance(item, int | np.integer) for item in items.flat):
        return array
    if not all(0 <= item < 2**64 for item in items.flat):
        raise InvalidArgumentError(f"{name} holds integers that neither INT64 nor UINT64 can hold: {show(values)}")
    return items.astype(UINT64)
