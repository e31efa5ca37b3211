"""Cases for the comparison, logical and bitwise ops."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._check.case import Case, CaseMaker, Rng, pick, random_shape, random_tensor, widened
from opserve_kernels._datatypes import COMPLEX, DATATYPES, FP64, INEXACT, INT64, UINT64, Array, DType

# Each type is paired only with itself and one other type, so that there are fewer loops to compile.
_PAIRS = (
    "BOOL:FP32 UINT8:INT8 UINT16:FP16 UINT32:INT32 UINT64:INT64 INT8:BOOL INT16:BF16 INT32:FP32 INT64:FP64"
    " FP16:BF16 BF16:UINT8 FP32:INT64 FP64:UINT64 COMPLEX64:INT64 COMPLEX128:COMPLEX64"
)
_PARTNERS = {DATATYPES[one]: DATATYPES[other] for one, other in (pair.split(":") for pair in _PAIRS.split())}


def broadcasting_shapes(rng: Rng, size: int, count: int = 2) -> list[tuple[int, ...]]:
    shape = random_shape(rng, size)
    shapes = [shape] * count
    for which in range(count):
        if rng.random() < 0.4:
            some_ones = tuple(pick(rng, length, 1) for length in shape)
            dropped_axes = rng.integers(len(shape) + 1)
            shapes[which] = some_ones[dropped_axes:]
    return shapes


def _operands(rng: Rng, dtype: DType, size: int, mixed: bool = True) -> tuple[Array, Array]:
    x_shape, y_shape = broadcasting_shapes(rng, size)
    other = pick(rng, dtype, _PARTNERS[dtype]) if mixed else dtype
    x = random_tensor(rng, dtype, x_shape)
    y = random_tensor(rng, other, y_shape)
    if x_shape == y_shape and rng.random() < 0.5:  # Here y gets the values of x, as far as its type can hold them.
        y = (x.real if other not in COMPLEX and dtype in COMPLEX else x).astype(other)
        if y.size and rng.random() < 0.5:
            y.flat[rng.integers(y.size)] = 1
    return x, y


def _exact_parts(tensor: Array) -> tuple[Array, Array]:
    """Return the real and imaginary parts. 64-bit integers become Python integers, since FP64 would round them."""
    real = tensor.astype(object) if tensor.dtype in (INT64, UINT64) else widened(tensor).real
    return real, widened(tensor).imag


def _compared(compare: Callable[[Any, Any], Any], x: Array, y: Array) -> Array:
    a, a_imag = _exact_parts(x)
    b, b_imag = _exact_parts(y)
    verdict = np.where(a == b, compare(a_imag, b_imag), compare(a, b))
    return np.where(np.isnan(widened(x)) | np.isnan(widened(y)), compare is operator.ne, verdict)


def _comparison(compare: Callable[[Any, Any], Any], rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _operands(rng, dtype, size)
    return Case({"x": x, "y": y}, _compared(compare, x, y))


def _equal_all(rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _operands(rng, dtype, size)
    return Case({"x": x, "y": y}, np.array(x.shape == y.shape and _compared(operator.eq, x, y).all()))


def _closeness(conjunction: bool, rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _operands(rng, dtype, size)
    if y.dtype in INEXACT and rng.random() < 0.5:
        y = np.asarray(widened(y) * (1 + 1e-5 * rng.standard_normal(y.shape))).astype(y.dtype)
    rtol = pick(rng, 1e-5, 0.0, 0.5)
    atol = pick(rng, 1e-8, 0.0, 1.0)
    equal_nan = rng.random() < 0.5
    a = widened(x)
    b = widened(y)

    def magnitude(value: Array) -> Array:
        return np.asarray(np.hypot(value.real, value.imag), FP64)

    close = (a == b) | (np.isfinite(a) & np.isfinite(b) & (magnitude(a - b) <= atol + rtol * magnitude(b)))
    close = close | (np.isnan(a) & np.isnan(b) & equal_nan)
    arguments = {"x": x, "y": y, "rtol": rtol, "atol": atol, "equal_nan": equal_nan}
    return Case(arguments, np.asarray(np.all(close) if conjunction else close))


def _logical(combine: np.ufunc, rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _operands(rng, dtype, size)
    return Case({"x": x, "y": y}, np.asarray(combine(widened(x) != 0, widened(y) != 0)))


def _bitwise(combine: np.ufunc, rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _operands(rng, dtype, size, mixed=False)
    return Case({"x": x, "y": y}, np.asarray(combine(x, y)))


def _unary(answer: Callable[[Array], Any], rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    return Case({"x": x}, np.asarray(answer(x)))


CASES: dict[str, CaseMaker] = {
    "equal": partial(_comparison, operator.eq),
    "not_equal": partial(_comparison, operator.ne),
    "less_than": partial(_comparison, operator.lt),
    "less_equal": partial(_comparison, operator.le),
    "greater_than": partial(_comparison, operator.gt),
    "greater_equal": partial(_comparison, operator.ge),
    "equal_all": _equal_all,
    "isclose": partial(_closeness, False),
    "allclose": partial(_closeness, True),
    **{name: partial(_logical, getattr(np, name)) for name in ("logical_and", "logical_or", "logical_xor")},
    **{name: partial(_bitwise, getattr(np, name)) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "logical_not": partial(_unary, lambda x: widened(x) == 0),
    "bitwise_not": partial(_unary, np.invert),
    "is_empty": partial(_unary, lambda x: x.size == 0),
}
