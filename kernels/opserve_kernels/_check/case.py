"""A test case, and the random tensors that cases are made of."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from opserve_kernels._datatypes import (
    BOOL,
    BYTES,
    COMPLEX,
    COMPLEX128,
    FP64,
    INEXACT,
    INT32,
    INT64,
    Array,
    DType,
    component,
)

Rng: TypeAlias = np.random.Generator


class Case(NamedTuple):
    arguments: dict[str, Any]
    expected: Array | dict[str, Array] | None  # None means that the call must be refused.
    tolerance: Array | float = 0.0  # Each element may have this absolute error.
    reordering: Array | float = 0.0  # A back end that adds in no fixed order may have this much more error.


CaseMaker: TypeAlias = Callable[[Rng, DType, int], Case]  # It takes a datatype and a rough number of elements.


def pick(rng: Rng, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def random_shape(rng: Rng, size: int, min_rank: int = 0) -> tuple[int, ...]:
    """Return a shape of about `size` elements, spread unevenly over its axes. A small one may be empty or of rank 0."""
    if size <= 16:
        sizes = rng.choice([0, 1, 2, 3, 4], rng.integers(min_rank, 5), p=[0.1, 0.2, 0.3, 0.2, 0.2])
    else:
        sizes = np.rint(size ** rng.dirichlet(np.full(rng.integers(max(min_rank, 1), 5), 0.7)))
    return tuple(int(length) for length in sizes)


def any_axis(rng: Rng, rank: int) -> int:
    return int(rng.integers(-max(rank, 1), max(rank, 1)))


def _float_limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(component(dtype))  # type: ignore[no-untyped-call]


def _extremes(dtype: DType) -> Array:
    if dtype in INEXACT:
        limits = _float_limits(dtype)
        values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, limits.max, limits.min, limits.smallest_subnormal]
        return np.array([*values, 2.0**53, 2.0**63, -(2.0**63), 2.0**64], FP64).astype(component(dtype))
    low = int(np.iinfo(dtype).min)
    high = int(np.iinfo(dtype).max)
    near = [low, low + 1, high, high - 1, 0, 2**24 + 1, 2**31, 2**32 - 1, 2**53, 2**53 + 1, 2**63 - 1, -(2**31) - 1]
    return np.array([value for value in near if low <= value <= high], dtype)


def random_tensor(rng: Rng, dtype: DType, shape: tuple[int, ...], *, summable: bool = False) -> Array:
    """Return a random tensor. `summable` leaves out the values that would overflow a sum.

    It has either a few distinct values, which gives ties, or many. None, a few or many of its elements are extremes.
    """
    count = math.prod(shape)
    if dtype == BOOL:
        draws = rng.random(count)
        share_true = pick(rng, 0.5, 2 / (count + 2), 1 - 2 / (count + 2))
        return np.asarray(draws < share_true).reshape(shape)
    if dtype == BYTES:
        words = np.array([b"", b"\0", *(rng.bytes(length) for length in range(1, 9))], BYTES)
        return words[rng.integers(words.size, size=count)].reshape(shape)
    if dtype in COMPLEX:
        return random_tensor(rng, component(dtype), (count, 2), summable=summable).view(dtype).reshape(shape)
    if rng.random() < 0.5:
        low, high = pick(rng, (-2, 3), (1, 4), (-3, 0), (0, 1))
        values: Array = rng.integers(low, high, count).astype(dtype)
    elif dtype in INEXACT:
        values = (rng.standard_normal(count) * pick(rng, 1.0, 1e-3, 30.0)).astype(dtype)
    else:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype, endpoint=True)
    extremes = _extremes(dtype)
    if summable and dtype in INEXACT:
        extremes = extremes[:6]  # These are the NaNs, the infinities and the zeros.
    if count:
        places = rng.integers(count, size=pick(rng, 0, 0, 1, 3, count // 2))
        values[places] = rng.choice(extremes, places.size)
    return values.reshape(shape)


def random_indices(rng: Rng, low: Any, high: Any, shape: tuple[int, ...]) -> Array:
    return np.asarray(rng.integers(low, np.maximum(high, 1), shape), pick(rng, INT32, INT64))


def widened(tensor: Array) -> Array:
    return tensor.astype(COMPLEX128 if tensor.dtype in COMPLEX else FP64)


def rounded(exact: Any, dtype: DType, error: Any = 0.0) -> tuple[Array, Array]:
    """Round a high-precision result to `dtype`. Also return its tolerance, which is `error` plus that rounding."""
    limits = _float_limits(dtype)
    tolerance = error + np.abs(exact) * float(limits.eps) + float(limits.smallest_subnormal)
    return np.asarray(exact).astype(dtype), tolerance


def sum_error(dtype: DType) -> float:
    """Return the error allowed in a sum, as a fraction of the sum of magnitudes."""
    return 1e-12 if component(dtype) == FP64 else 1e-5


def divided(total: Array, count: Any) -> Array:
    """Divide a float sum by a count. Complex parts are divided separately, or an infinite one would spoil the other."""
    total = np.asarray(total)
    if total.dtype not in COMPLEX:
        return np.asarray(total / count)
    return np.stack([total.real / count, total.imag / count], axis=-1).view(COMPLEX128)[..., 0]


def truncated_quotient(total: Any, count: Any, dtype: DType) -> Array:
    """Divide Python integers, rounding toward zero."""
    quotient = np.frompyfunc(lambda a, b: abs(a) // int(b) * (-1 if a < 0 else 1), 2, 1)(total, count)
    return np.array(quotient, dtype)
