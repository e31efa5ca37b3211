"""Graphs for comparison, logical and bitwise ops."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from opserve_kernels._datatypes import BOOL, FP32, FP64, INT64, UINT8, UINT64, Array, exact_common_type
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.sessions import run_graph


def _nearest_and_rest(g: Graph, value: Value) -> tuple[Value, Value]:
    """Return two FP64 values that add up to `value` exactly."""
    if value.dtype not in (INT64, UINT64):
        return g.cast(value, FP64), g.constant(0, FP64)
    low_bits = g("BitwiseAnd", value, 2**32 - 1)
    high = g.cast(g("Sub", value, low_bits), FP64)
    low = g.cast(low_bits, FP64)
    nearest = g("Add", high, low)
    return nearest, g("Sub", low, g("Sub", nearest, high))


def compare(g: Graph, node: str, x: Value, y: Value) -> Value:
    common = exact_common_type(x.dtype, y.dtype)
    if common is not None:
        return g(node, g.cast(x, common), g.cast(y, common))
    a, a_rest = _nearest_and_rest(g, x)
    b, b_rest = _nearest_and_rest(g, y)
    tie = g("Equal", a, b)
    return g("Or", g("And", tie, g(node, a_rest, b_rest)), g("And", g("Not", tie), g(node, a, b)))


def not_equal(g: Graph, x: Value, y: Value) -> Value:
    return g("Not", compare(g, "Equal", x, y))


def _every(g: Graph, verdicts: Value) -> Value:
    return g("ReduceMin", g("Reshape", g.cast(verdicts, FP32), g.constant([-1])), keepdims=0)


def _pairs(x: Array, y: Array) -> int:
    return math.prod(np.broadcast_shapes(x.shape, y.shape))


def _all_equal(g: Graph, x: Value, y: Value) -> Value:
    return _every(g, compare(g, "Equal", x, y))


def equal_all(out: Array, x: Array, y: Array) -> None:
    run_graph(out, _all_equal, spans=_pairs(x, y), x=x, y=y)


def _closeness(g: Graph, conjunction: bool, equal_nan: bool, x: Value, y: Value, rtol: Value, atol: Value) -> Value:
    x = g.cast(x, FP64)
    y = g.cast(y, FP64)
    within = g("LessOrEqual", g("Abs", g("Sub", x, y)), g("Add", atol, g("Mul", rtol, g("Abs", y))))
    close = g("Or", g("Equal", x, y), g("And", within, g("And", g.is_finite(x), g.is_finite(y))))
    if equal_nan:
        close = g("Or", close, g("And", g("IsNaN", x), g("IsNaN", y)))
    return _every(g, close) if conjunction else close


def closeness(conjunction: bool, out: Array, x: Array, y: Array, rtol: float, atol: float, equal_nan: bool) -> None:
    run_graph(
        out, _closeness, conjunction, equal_nan, spans=_pairs(x, y), x=x, y=y, rtol=np.array(rtol), atol=np.array(atol)
    )


def logical(g: Graph, node: str, **operands: Value) -> Value:
    return g(node, *map(g.is_nonzero, operands.values()))


def bitwise(g: Graph, node: str, **operands: Value) -> Value:
    return g(node if operands["x"].dtype == BOOL else f"Bitwise{node}", *operands.values())


def _is_empty(g: Graph, x: Value) -> Value:
    return g("Equal", g("Size", x), 0)


def is_empty(out: Array, x: Array) -> None:
    run_graph(out, _is_empty, x=x.reshape(-1).view(UINT8))


def plain(build: Callable[..., Value], *options: Hashable) -> Callable[..., None]:
    """Return a kernel that passes an op's tensors to its graph unchanged."""
    return lambda out, **tensors: run_graph(out, build, *options, **dict(sorted(tensors.items())))
