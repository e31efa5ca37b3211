"""Cases for the reductions over axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._check.case import (
    Case,
    CaseMaker,
    Rng,
    any_axis,
    divided,
    pick,
    random_shape,
    random_tensor,
    rounded,
    sum_error,
    truncated_quotient,
    widened,
)
from opserve_kernels._datatypes import BOOL, COMPLEX, FLOATS, INEXACT, INT32, INT64, UINT64, UNSIGNED, Array, DType


def _factors(rng: Rng, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Return random values whose product stays finite and nonzero at any length."""
    if dtype not in INEXACT:
        return np.asarray(random_tensor(rng, dtype, shape) | np.array(rng.random() < 0.8, dtype))
    directions = np.exp(2j * np.pi * rng.random(shape)) if dtype in COMPLEX else rng.choice([-1.0, 1.0], shape)
    magnitudes = np.exp(rng.standard_normal(shape) / math.sqrt(math.prod(shape) + 1))
    return np.asarray(directions * magnitudes).astype(dtype)


def _answer(name: str, x: Array, count: int, **where: Any) -> tuple[Any, ...]:
    """Return the expected result, or None if the call must be refused, and then its tolerance if it has one."""
    if name in ("all", "any"):
        return (np.asarray(getattr(np, name)(widened(x) != 0, **where)),)
    if name in ("max", "min"):
        values = widened(x) if x.dtype in FLOATS else x
        return (np.asarray(getattr(np, name)(values, **where)).astype(x.dtype) if count else None,)
    if x.dtype not in INEXACT:
        if name != "mean":
            return (np.asarray(getattr(np, name)(x, dtype=UINT64 if x.dtype in UNSIGNED else INT64, **where)),)
        if x.dtype == BOOL:
            return (np.asarray(np.sum(x, **where) / np.float64(count)),)
        return (truncated_quotient(np.sum(x.astype(object), **where), count, x.dtype) if count else None,)
    if name == "prod":
        product = np.prod(widened(x), **where)
        return rounded(product, x.dtype, np.abs(product) * count * 1e-15)
    total = np.sum(x.astype(np.clongdouble if x.dtype in COMPLEX else np.longdouble), **where).astype(widened(x).dtype)
    error = np.nansum(np.abs(widened(x)), **where) * sum_error(x.dtype)
    if name == "mean":
        total = divided(total, np.float64(count))
        error = error / max(count, 1)
    return rounded(total, x.dtype, error)


def _reduction(name: str, rng: Rng, dtype: DType, size: int) -> Case:
    shape = random_shape(rng, size)
    rank = len(shape)
    summable = name in ("sum", "mean")
    x = _factors(rng, dtype, shape) if name == "prod" else random_tensor(rng, dtype, shape, summable=summable)
    dims = []
    for axis in rng.permutation(rank):
        if rng.random() < 0.5:
            dims.append(int(axis) - pick(rng, 0, rank))  # Some axes are counted from the end.
    keep_dim = rng.random() < 0.3
    reduce_all = rng.random() < 0.1
    axes = tuple(dims if dims and not reduce_all else range(rank))
    arguments = {"x": x, "dims": dims if rank else pick(rng, [], [0], [-1]), "keep_dim": keep_dim}
    count = math.prod(shape[axis] for axis in axes)
    return Case(arguments | {"reduce_all": reduce_all}, *_answer(name, x, count, axis=axes, keepdims=keep_dim))


def _search(name: str, rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    axis = any_axis(rng, x.ndim) if rng.random() < 0.8 else None
    keep_dim = rng.random() < 0.3
    flatten = rng.random() < 0.1
    output = pick(rng, INT32, INT64)
    arguments = {"x": x, "axis": axis, "keep_dim": keep_dim, "flatten": flatten, "output_dtype": output.name}
    if flatten or not x.ndim:
        axis = None
    if not (x.size if axis is None else x.shape[axis]):
        return Case(arguments, None)
    values = widened(x) if dtype in FLOATS else x
    return Case(arguments, np.asarray(getattr(np, name)(values, axis, keepdims=keep_dim), output))


def _top_k(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1))
    axis = any_axis(rng, x.ndim)
    largest = rng.random() < 0.5
    length = x.shape[axis]
    k = pick(rng, min(length, 1), min(length, 7), int(rng.integers(length + 2)))
    arguments = {"x": x, "k": k, "axis": axis, "largest": largest}
    if rng.random() < 0.3:
        arguments["clamp"] = True
        k = min(k, length)
    if k > length:
        return Case(arguments, None)
    ranks = np.unique(widened(x) if dtype in FLOATS else x, return_inverse=True)[1].reshape(x.shape)  # NaN sorts last.
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return Case(arguments, {"values": np.take_along_axis(x, indices, axis), "indices": indices})


def _cumsum(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size), summable=True)
    axis = pick(rng, None, *[any_axis(rng, x.ndim)] * 5)
    if axis is None and x.ndim > 1:
        return Case({"x": x}, None)
    if dtype not in INEXACT:
        return Case({"x": x, "axis": axis}, x.cumsum(axis, UINT64 if dtype in UNSIGNED else INT64))
    exact = widened(x).cumsum(axis, np.clongdouble if dtype in COMPLEX else np.longdouble).astype(widened(x).dtype)
    error = np.nan_to_num(np.abs(widened(x))).cumsum(axis) * sum_error(dtype)
    return Case({"x": x, "axis": axis}, *rounded(exact, dtype, error))


CASES: dict[str, CaseMaker] = {
    "top_k": _top_k,
    "cumsum": _cumsum,
    **{name: partial(_reduction, name) for name in ("max", "min", "sum", "mean", "prod", "all", "any")},
    **{name: partial(_search, name) for name in ("argmax", "argmin")},
}
