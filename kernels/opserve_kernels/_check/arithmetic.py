"""Cases for the arithmetic ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._check.case import (
    Case,
    CaseMaker,
    Rng,
    any_axis,
    pick,
    random_shape,
    random_tensor,
    rounded,
    widened,
)
from opserve_kernels._check.comparisons import broadcasting_shapes
from opserve_kernels._check.segments import random_ids
from opserve_kernels._datatypes import (
    BOOL,
    COMPLEX,
    FLOATS,
    FP32,
    FP64,
    HALVES,
    INT8,
    INT64,
    INTEGERS,
    Array,
    DType,
    component,
)


def mixed_types(rng: Rng, dtype: DType, floats_only: bool = False) -> tuple[DType, DType, DType]:
    """Pick two operand types that can be mixed, and return them with the type of their result."""
    if dtype in COMPLEX or (rng.random() < 0.6 and (dtype in FLOATS or not floats_only)):
        return dtype, dtype, dtype
    other = pick(rng, BOOL, INT8, INT64) if dtype in FLOATS else FP32
    first, second = pick(rng, (dtype, other), (other, dtype))
    return (first, second, dtype if dtype in FLOATS else other)


def _precise(x: Array) -> Array:
    return widened(x).astype(np.longdouble)


def _within_ulps(arguments: dict[str, Any], exact: Any, dtype: DType) -> Case:
    """Allow 4 units in the last place. A 16-bit result is computed in FP32, so it may be off by one at most."""
    expected = np.asarray(exact).astype(FP64).astype(dtype)
    below = np.nextafter(np.abs(expected), dtype.type(0))
    unit = widened(np.where(below > 0, np.abs(expected) - below, np.nextafter(below, dtype.type(1))))
    return Case(arguments, expected, unit * (2 if dtype in HALVES else 4))


def _elementary(ufunc: np.ufunc, rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    if rng.random() < 0.5:  # These reach the ends of the range, and the subnormal numbers.
        exponents = rng.uniform(-1, 1, x.shape) * (750 if dtype == FP64 else 105)
        x = np.asarray(exponents if ufunc is np.exp else np.exp(exponents)).astype(dtype)
    return _within_ulps({"x": x}, ufunc(_precise(x)), dtype)


def _abs(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size), summable=dtype in COMPLEX)
    if dtype in COMPLEX:
        return _within_ulps({"x": x}, np.hypot(_precise(x.real), _precise(x.imag)), component(dtype))
    return Case({"x": x}, np.where(x < 0, -x, x) if dtype != BOOL else x)


def _round(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    if dtype in INTEGERS:
        return Case({"x": x}, x)
    x = np.asarray(x * dtype.type(pick(rng, 1, 0.5)))  # Halving makes ties.
    return Case({"x": x}, np.asarray(np.rint(widened(x))).astype(dtype))


def _clip(rng: Rng, dtype: DType, size: int) -> Case:
    x, low, high = (random_tensor(rng, dtype, shape) for shape in broadcasting_shapes(rng, size, 3))
    limits = pick(rng, {}, {"min": low}, {"max": high}, *[{"min": low, "max": high}] * 3)
    expected = widened(x) if dtype in FLOATS else x
    for name, limit in limits.items():
        combine = np.maximum if name == "min" else np.minimum
        expected = combine(expected, widened(limit) if dtype in FLOATS else limit)
    return Case({"x": x, **limits}, np.asarray(expected).astype(dtype))


def _arithmetic(ufunc: np.ufunc, rng: Rng, dtype: DType, size: int) -> Case:
    x_type, y_type, result = mixed_types(rng, dtype, floats_only=ufunc is np.divide)
    x_shape, y_shape = broadcasting_shapes(rng, size)
    x = random_tensor(rng, x_type, x_shape, summable=dtype in COMPLEX)
    y = random_tensor(rng, y_type, y_shape, summable=dtype in COMPLEX)
    if ufunc in (np.power, np.remainder, np.floor_divide) and result in INTEGERS:
        is_refused = y < 0 if ufunc is np.power else y == 0
        if rng.random() < 0.9:
            y[is_refused] = 3
        elif is_refused.any():
            return Case({"x": x, "y": y}, None)
    if ufunc in (np.subtract, np.power, np.remainder, np.floor_divide) and result == BOOL:
        return Case({"x": x, "y": y}, None)
    working = FP32 if result in HALVES else result
    exact = np.asarray(ufunc(x.astype(working), y.astype(working)))
    if ufunc is np.power and result in FLOATS:
        bases = _precise(x.astype(working))
        powers = _precise(y.astype(working))
        # glibc's long double pow gives inf for -inf ** -2^63, so an even power gets the base's magnitude.
        return _within_ulps({"x": x, "y": y}, np.where(powers % 2 == 0, abs(bases), bases) ** powers, result)
    if result in COMPLEX:
        return Case({"x": x, "y": y}, *rounded(exact, result))
    return Case({"x": x, "y": y}, exact.astype(result))


def _where(rng: Rng, dtype: DType, size: int) -> Case:
    x_type, y_type, result = mixed_types(rng, dtype)
    condition_type = pick(rng, BOOL, BOOL, FP32)
    x_shape, y_shape, condition_shape = broadcasting_shapes(rng, size, 3)
    x = random_tensor(rng, x_type, x_shape)
    y = random_tensor(rng, y_type, y_shape)
    condition = random_tensor(rng, condition_type, condition_shape)
    return Case({"condition": condition, "x": x, "y": y}, np.where(condition, x.astype(result), y.astype(result)))


def _moderate(rng: Rng, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.asarray(rng.standard_normal(shape) if dtype in FLOATS else rng.integers(3, size=shape)).astype(dtype)


def _matmul(rng: Rng, dtype: DType, size: int) -> Case:
    x_type, y_type, result = mixed_types(rng, dtype, floats_only=True)
    rows, depth, columns = (*random_shape(rng, size), 2, 1, 3)[:3]
    x_batch, y_batch = pick(rng, ((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)))
    x = _moderate(rng, x_type, pick(rng, (depth,), *[(*x_batch, rows, depth)] * 3))
    y = _moderate(rng, y_type, pick(rng, (depth,), *[(*y_batch, depth, columns)] * 3))
    transpose_y = rng.random() < 0.5
    arguments = {"x": x, "y": y.swapaxes(-1, -2) if transpose_y and y.ndim > 1 else y, "transpose_y": transpose_y}
    relative_error = depth * 2.0**-52 if result == FP64 else depth**0.5 * 2.0**-21
    error = np.abs(widened(x)) @ np.abs(widened(y)) * relative_error
    return Case(arguments, *rounded(widened(x) @ widened(y), result, error))


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _normalize(x: Array, axis: int) -> Array:
    norm = np.hypot.reduce(x / 2**20, axis, keepdims=True, initial=0) * 2**20
    norm = np.where(np.isnan(x).any(axis, keepdims=True), np.nan, norm)
    return np.where(norm == 0, 0, x / norm)


def _smooth_case(arguments: dict[str, Any], exact: Array, dtype: DType) -> Case:
    relative, absolute = (1e-11, 1e-307) if dtype == FP64 else (1e-5, 3e-45)
    error = np.abs(exact) * relative + absolute
    return Case(arguments, *rounded(exact, dtype, error))


def _smooth(answer: Callable[[Array, int], Array], has_axis: bool, rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size), summable=True)
    axis = any_axis(rng, x.ndim)
    exact = answer(np.atleast_1d(widened(x)).astype(np.longdouble), axis).astype(FP64).reshape(x.shape)
    arguments = {"x": x, "axis": axis} if has_axis else {"x": x}
    return _smooth_case(arguments, exact, dtype)


def _log_softmax(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size), summable=True)
    axis = any_axis(rng, x.ndim)
    lines = np.atleast_1d(_precise(x))
    shifted = lines - lines.max(axis, keepdims=True, initial=-np.inf)
    exact = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    exact = np.where((lines == -np.inf).all(axis, keepdims=True), -np.inf, exact).astype(FP64).reshape(x.shape)
    error = (1 + np.abs(exact)) * (1e-13 if dtype == FP64 else 1e-6)
    return Case({"x": x, "axis": axis}, *rounded(exact, dtype, error))


def _segment_softmax(rng: Rng, dtype: DType, size: int) -> Case:
    data = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1), summable=True)
    ids, given, segments = random_ids(rng, len(data))
    arguments = {"data": data, "segment_ids": ids, "num_segments": given}
    if ids.size and rng.random() < 0.05:
        ids[-1] = -1 if given is None else segments
        return Case(arguments, None)
    shape = (segments, *data.shape[1:])
    peaks = np.full(shape, -np.inf, np.longdouble)
    np.maximum.at(peaks, ids, _precise(data))
    powers = np.exp(_precise(data) - peaks[ids])
    totals = np.zeros(shape, np.longdouble)
    np.add.at(totals, ids, powers)
    return _smooth_case(arguments, (powers / totals[ids]).astype(FP64), dtype)


_UFUNCS = ("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "maximum", "minimum")

CASES: dict[str, CaseMaker] = {
    **{name: partial(_arithmetic, getattr(np, name)) for name in _UFUNCS},
    **{name: partial(_elementary, getattr(np, name)) for name in ("sqrt", "exp", "log")},
    "abs": _abs,
    "round": _round,
    "clip": _clip,
    "where": _where,
    "matmul": _matmul,
    "sigmoid": partial(_smooth, lambda x, axis: 1 / (1 + np.exp(-x)), False),
    "softmax": partial(_smooth, _softmax, True),
    "log_softmax": _log_softmax,
    "segment_softmax": _segment_softmax,
    "normalize": partial(_smooth, _normalize, True),
}
