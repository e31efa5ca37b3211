"""The steps that comparison, logical and bitwise ops plug into the map loops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve_kernels._datatypes import BOOL, COMPLEX, INT64, UINT64, Array, DType, exact_common_type
from opserve_kernels._native.jit import Compiled, inline_jit
from opserve_kernels._native.maps import map_binary
from opserve_kernels._native.values import is_nonzero, loader


def _as_triple(dtype: DType) -> Compiled:
    """Return a step that turns an element into an FP64 sort key: (rounded real part, remainder, imaginary part)."""
    load = loader(dtype)
    cast = dtype.type
    if dtype in COMPLEX:
        return inline_jit(lambda value: (np.float64(value.real), 0.0, np.float64(value.imag)))
    if dtype not in (INT64, UINT64):
        return inline_jit(lambda value: (np.float64(load(value)), 0.0, 0.0))

    def split_integer(value: Any) -> Any:
        high = np.float64(value >> cast(32)) * 2.0**32
        low = np.float64(np.uint32(value))
        nearest = high + low
        return nearest, low - (nearest - high), 0.0

    return inline_jit(split_integer)


def comparison(compare: Callable[[Any, Any], Any], x_type: DType, y_type: DType) -> Compiled:
    common = exact_common_type(x_type, y_type)
    if common is not None:
        load_x = loader(x_type)
        load_y = loader(y_type)
        cast = common.type
        return inline_jit(lambda x, y, _: compare(cast(load_x(x)), cast(load_y(y))))
    triple_x = _as_triple(x_type)
    triple_y = _as_triple(y_type)

    def compare_triples(x: Any, y: Any, _: Any) -> Any:
        a, a_rest, a_imag = triple_x(x)
        b, b_rest, b_imag = triple_y(y)
        # The first part that differs decides, unless an imaginary NaN makes the pair unordered.
        unordered = (a_imag != a_imag) | (b_imag != b_imag)
        if unordered | ((a == b) & (a_rest == b_rest)):
            return compare(a_imag, b_imag)
        return compare(a_rest, b_rest) if a == b else compare(a, b)

    return inline_jit(compare_triples)


def _isclose(x_type: DType, y_type: DType) -> Compiled:
    load_x = loader(x_type)
    load_y = loader(y_type)
    cast = np.complex128 if {x_type, y_type} & COMPLEX else np.float64

    def isclose(x: Any, y: Any, tolerance: Any) -> Any:
        rtol, atol, equal_nan = tolerance
        a = cast(load_x(x))
        b = cast(load_y(y))
        near = np.isfinite(a) & np.isfinite(b) & (abs(a - b) <= atol + rtol * abs(b))
        return near | (a == b) | ((equal_nan != 0) & (a != a) & (b != b))

    return inline_jit(isclose)


def logical(combine: Callable[[Any, Any], Any], x_type: DType, y_type: DType) -> Compiled:
    x_true = is_nonzero(x_type)
    y_true = is_nonzero(y_type)
    return inline_jit(lambda x, y, _: combine(x_true(x), y_true(y)))


def bitwise(combine: Callable[[Any, Any], Any], x_type: DType, y_type: DType) -> Compiled:
    return logical(combine, x_type, y_type) if x_type == BOOL else inline_jit(lambda x, y, _: combine(x, y))


def logical_not(x_type: DType, out_type: DType) -> Compiled:
    is_true = is_nonzero(x_type)
    return inline_jit(lambda x: not is_true(x))


def bitwise_not(x_type: DType, out_type: DType) -> Compiled:
    return logical_not(x_type, out_type) if x_type == BOOL else inline_jit(lambda x: ~x)


def closeness(conjunction: bool, out: Array, x: Array, y: Array, rtol: float, atol: float, equal_nan: bool) -> None:
    map_binary(_isclose, out, x, y, (rtol, atol, float(equal_nan)), conjunction)


def is_empty(out: Array, x: Array) -> None:
    out[...] = x.size == 0
