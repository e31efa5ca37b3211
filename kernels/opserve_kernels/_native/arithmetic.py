"""Elementwise arithmetic, `cast` and `where`. Ops with exact results use NumPy for small and for complex tensors."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._catalogue.axes import mixed_type
from opserve_kernels._datatypes import BOOL, COMPLEX, FLOATS, Array, DType, unsigned_like, working_type
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.elementary import exponential, logarithm
from opserve_kernels._native.filling import copy
from opserve_kernels._native.jit import Compiled, inline_jit
from opserve_kernels._native.maps import SMALL, map_binary, map_ternary, map_unary
from opserve_kernels._native.values import is_nonzero, loader, reader, storer

_ignore_float_errors = np.errstate(all="ignore")  # NaN and infinity are results here, not faults.


@inline_jit
def _larger(a: Any, b: Any) -> Any:
    return a if (a > b) | (a != a) else b


@inline_jit
def _smaller(a: Any, b: Any) -> Any:
    return a if (a < b) | (a != a) else b


# Ops that map to None always use NumPy, since a compiled loop could only call the C library one element at a time.
BINARY: dict[str, Callable[[Any, Any], Any] | None] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": _larger,
    "minimum": _smaller,
    "pow": None,
    "remainder": None,
    "floor_divide": None,
}


def _is_for_numpy(out: Array, x: Array) -> bool:
    return out.size <= SMALL or out.dtype in COMPLEX or x.dtype in COMPLEX


def _result_of(*dtypes: DType) -> DType:
    """Return the one of `dtypes` that all the others are promoted to."""
    return next(each for each in dtypes if all(mixed_type(each, other) in {each} for other in dtypes))


def _binary_step(name: str, x_type: DType, y_type: DType) -> Compiled:
    dtype = _result_of(x_type, y_type)
    operation = BINARY[name]
    read_x = reader(x_type, dtype)
    read_y = reader(y_type, dtype)
    store = is_nonzero(BOOL) if dtype == BOOL else storer(dtype)
    assert operation is not None
    return inline_jit(lambda x, y, _: store(operation(read_x(x), read_y(y))))


def binary(name: str, out: Array, x: Array, y: Array) -> None:
    if BINARY[name] is not None and not _is_for_numpy(out, x):
        map_binary(_BINARY_STEPS[name], out, x, y)
        return
    with np.errstate(all="ignore"):
        getattr(np, name)(x, y, out=out, dtype=working_type(out.dtype), casting="unsafe")
    if name == "pow" and y.dtype in FLOATS:
        charge_memory(y.size)
        halves = y == 0.5
        if halves.any():  # NumPy may take a square root instead, which is NaN for -inf.
            charge_memory(2 * out.size)
            np.copyto(out, np.inf, "unsafe", where=(x == -np.inf) & halves)


_BINARY_STEPS = {name: partial(_binary_step, name) for name in BINARY}


def _clip_step(x_type: DType, low_type: DType, high_type: DType) -> Compiled:
    dtype = _result_of(x_type, low_type, high_type)
    read_x = reader(x_type, dtype)
    read_low = reader(low_type, dtype)
    read_high = reader(high_type, dtype)
    store = storer(dtype)
    return inline_jit(lambda x, low, high: store(_smaller(_larger(read_x(x), read_low(low)), read_high(high))))


def clip(out: Array, x: Array, **limits: Array) -> None:
    match limits:
        case {"min": low, "max": high}:
            map_ternary(_clip_step, out, x, low, high)
        case {"min": low}:
            binary("maximum", out, x, low)
        case {"max": high}:
            binary("minimum", out, x, high)
        case _:
            copy(out, x)


def _sigmoid(dtype: DType) -> Compiled:
    exp = exponential(dtype, never_positive=True)
    one = dtype.type(1)

    def sigmoid(x: Any) -> Any:
        small = exp(-abs(x))  # This never overflows, so a tiny result keeps its digits.
        return (small if x < 0 else one) / (one + small)

    return inline_jit(sigmoid)


def _unary_step(name: str, dtype: DType, out_type: DType) -> Compiled:
    makers: dict[str, Callable[[DType], Compiled]] = {"exp": exponential, "log": logarithm, "sigmoid": _sigmoid}
    plain: dict[str, Callable[[Any], Any]] = {"abs": abs, "round": np.rint, "sqrt": np.sqrt}
    function = plain[name] if name in plain else makers[name](working_type(dtype))
    load = loader(dtype)
    store = storer(dtype)
    return inline_jit(lambda x: store(function(load(x))))


_UNARY_STEPS = {name: partial(_unary_step, name) for name in ("abs", "round", "sqrt", "exp", "log", "sigmoid")}


def unary(name: str, out: Array, x: Array) -> None:
    if name == "round" and x.dtype not in FLOATS:
        copy(out, x)
    else:
        map_unary(_UNARY_STEPS[name], out, x)


@_ignore_float_errors
def absolute(out: Array, x: Array) -> None:
    if _is_for_numpy(out, x):
        np.abs(x, out=out)
    else:
        unary("abs", out, x)


@_ignore_float_errors
def cast(out: Array, x: Array) -> None:
    if not _is_for_numpy(out, x):
        copy(out, x)
        return
    if out.dtype == BOOL:
        np.not_equal(x, 0, out=out)
    else:
        np.copyto(out, x if out.dtype in COMPLEX else x.real, casting="unsafe")


def in_type(dtype: DType, x: Array) -> Array:
    if x.dtype == dtype:
        return x
    converted = empty(x.shape, dtype)
    cast(converted, x)
    return converted


def _where_step(condition_type: DType, x_type: DType, y_type: DType) -> Compiled:
    holds = is_nonzero(condition_type)
    return inline_jit(lambda condition, x, y: x if holds(condition) else y)


@_ignore_float_errors
def where(out: Array, condition: Array, x: Array, y: Array) -> None:
    if _is_for_numpy(out, condition):
        charge_memory(condition.size)
        np.copyto(out, y, casting="unsafe")
        np.copyto(out, x, casting="unsafe", where=condition != 0)
    else:
        bits = unsigned_like(out.dtype)
        x_bits = in_type(out.dtype, x).view(bits)
        y_bits = in_type(out.dtype, y).view(bits)
        map_ternary(_where_step, out.view(bits), condition, x_bits, y_bits)
