"""Cases for `top_k` and the glue ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._check.case import Case, CaseMaker, Rng, pick, random_shape, random_tensor, rounded, widened
from opserve_kernels._check.comparisons import broadcasting_shapes
from opserve_kernels._datatypes import (
    BOOL,
    COMPLEX,
    DATATYPES,
    FLOATS,
    FP32,
    FP64,
    HALVES,
    INEXACT,
    INT8,
    INT64,
    INTEGERS,
    NAMES,
    Array,
    DType,
)


def _any_axis(rng: Rng, rank: int) -> int:
    return int(rng.integers(-max(rank, 1), max(rank, 1)))


def _top_k(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1))
    axis, largest = _any_axis(rng, x.ndim), rng.random() < 0.5
    length = x.shape[axis]
    k = pick(rng, min(length, 1), min(length, 7), int(rng.integers(length + 2)))
    arguments = {"x": x, "k": k, "axis": axis, "largest": largest}
    if k > length:
        return Case(arguments, None)
    ranks = np.unique(widened(x) if dtype in FLOATS else x, return_inverse=True)[1].reshape(x.shape)  # NaN sorts last.
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return Case(arguments, {"values": np.take_along_axis(x, indices, axis), "indices": indices})


def _mixed(rng: Rng, dtype: DType, floats_only: bool = False) -> tuple[DType, DType, DType]:
    """Pick two operand types that can be mixed, and return them with the type of their result."""
    if dtype in COMPLEX or (rng.random() < 0.6 and (dtype in FLOATS or not floats_only)):
        return dtype, dtype, dtype
    other = pick(rng, BOOL, INT8, INT64) if dtype in FLOATS else FP32
    first, second = pick(rng, (dtype, other), (other, dtype))
    return (first, second, dtype if dtype in FLOATS else other)


def _arithmetic(ufunc: np.ufunc, rng: Rng, dtype: DType, size: int) -> Case:
    *types, result = _mixed(rng, dtype, floats_only=ufunc is np.divide)
    shapes = broadcasting_shapes(rng, size)
    x, y = (random_tensor(rng, *each, summable=dtype in COMPLEX) for each in zip(types, shapes, strict=True))
    if ufunc is np.subtract and result == BOOL:
        return Case({"x": x, "y": y}, None)
    working = FP32 if result in HALVES else result
    exact = np.asarray(ufunc(x.astype(working), y.astype(working)))
    if result in COMPLEX:
        return Case({"x": x, "y": y}, *rounded(exact, result))
    return Case({"x": x, "y": y}, exact.astype(result))


def _where(rng: Rng, dtype: DType, size: int) -> Case:
    *types, result = _mixed(rng, dtype)
    types.append(pick(rng, BOOL, BOOL, FP32))
    x, y, condition = (random_tensor(rng, *each) for each in zip(types, broadcasting_shapes(rng, size, 3), strict=True))
    return Case({"condition": condition, "x": x, "y": y}, np.where(condition, x.astype(result), y.astype(result)))


def _moderate(rng: Rng, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.asarray(rng.standard_normal(shape) if dtype in FLOATS else rng.integers(3, size=shape)).astype(dtype)


def _matmul(rng: Rng, dtype: DType, size: int) -> Case:
    x_type, y_type, result = _mixed(rng, dtype, floats_only=True)
    rows, depth, columns = (*random_shape(rng, size), 2, 1, 3)[:3]
    x_batch, y_batch = pick(rng, ((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)))
    x = _moderate(rng, x_type, pick(rng, (depth,), *[(*x_batch, rows, depth)] * 3))
    y = _moderate(rng, y_type, pick(rng, (depth,), *[(*y_batch, depth, columns)] * 3))
    transpose_y = rng.random() < 0.5
    arguments = {"x": x, "y": y.swapaxes(-1, -2) if transpose_y and y.ndim > 1 else y, "transpose_y": transpose_y}
    error = np.abs(widened(x)) @ np.abs(widened(y)) * (depth * 2.0**-52 if result == FP64 else depth**0.5 * 2.0**-21)
    return Case(arguments, *rounded(widened(x) @ widened(y), result, error))


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _normalize(x: Array, axis: int) -> Array:
    norm = np.hypot.reduce(x / 2**20, axis, keepdims=True, initial=0) * 2**20
    norm = np.where(np.isnan(x).any(axis, keepdims=True), np.nan, norm)
    return np.where(norm == 0, 0, x / norm)


def _smooth(answer: Callable[[Array, int], Array], has_axis: bool, rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size), summable=True)
    axis = _any_axis(rng, x.ndim)
    exact = answer(np.atleast_1d(widened(x)).astype(np.longdouble), axis).astype(FP64).reshape(x.shape)
    error = np.abs(exact) * (1e-11 if dtype == FP64 else 1e-5) + (1e-307 if dtype == FP64 else 3e-45)
    return Case({"x": x} | ({"axis": axis} if has_axis else {}), *rounded(exact, dtype, error))


def _concat(rng: Rng, dtype: DType, size: int) -> Case:
    x_type, y_type, result = _mixed(rng, dtype)
    shape = list(random_shape(rng, size, min_rank=1))
    x, axis = random_tensor(rng, x_type, tuple(shape)), _any_axis(rng, len(shape))
    shape[axis] = int(rng.integers(3))
    y = random_tensor(rng, y_type, tuple(shape))
    return Case({"x": x, "y": y, "axis": axis}, np.concatenate([x.astype(result), y.astype(result)], axis))


def _cast(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    target = pick(rng, *(each for each in DATATYPES.values() if each not in COMPLEX or dtype in COMPLEX))
    arguments = {"x": x, "datatype": NAMES[target]}
    if target == BOOL:
        return Case(arguments, np.asarray(widened(x) != 0))
    values: Any = x if target in COMPLEX else x.real
    if dtype in INEXACT and target in INTEGERS:
        values = widened(values)
        low, high = np.iinfo(target).min, np.iinfo(target).max
        ends = [float(end) for end in (values.min(initial=0), values.max(initial=0))]
        if not all(math.isfinite(end) and low <= int(end) <= high for end in ends):
            return Case(arguments, None)
    return Case(arguments, np.asarray(values).astype(target))


def _rearranged(name: str, rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    order = [int(axis) for axis in rng.permutation(x.ndim)]
    if name == "transpose":
        perm = pick(rng, None, order, [axis - x.ndim for axis in order])
        return Case({"x": x, "perm": perm}, x.transpose(perm))
    if name == "unsqueeze":
        axis = _any_axis(rng, x.ndim + 1)
        return Case({"x": x, "axis": axis}, np.expand_dims(x, axis))
    if name == "nonzero":
        return Case({"x": x}, np.argwhere(widened(x) != 0))
    shape = [x.shape[axis] for axis in order]
    if x.size:
        shape[: pick(rng, 0, 1, 2)] = [-1]
    return Case({"x": x, "shape": shape}, x.reshape(shape))


CASES: dict[str, CaseMaker] = {
    "top_k": _top_k,
    **{name: partial(_arithmetic, getattr(np, name)) for name in ("add", "subtract", "multiply", "divide")},
    "where": _where,
    "matmul": _matmul,
    "sigmoid": partial(_smooth, lambda x, axis: 1 / (1 + np.exp(-x)), False),
    "softmax": partial(_smooth, _softmax, True),
    "normalize": partial(_smooth, _normalize, True),
    "concat": _concat,
    "cast": _cast,
    **{name: partial(_rearranged, name) for name in ("reshape", "transpose", "unsqueeze", "nonzero")},
}
