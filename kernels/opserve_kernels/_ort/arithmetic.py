"""Graphs for elementwise arithmetic."""

from collections.abc import Callable
from typing import Any

from opserve_kernels._datatypes import BOOL, FLOATS, FP64, INT64, INTEGERS, UINT64, Array, DType, working_type
from opserve_kernels._ort.folds import as_ordered
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.sessions import run_graph


def _arithmetic_graph(g: Graph, node: str, dtype: DType, x: Value, y: Value) -> Value:
    if dtype == BOOL:
        return g("Or" if node == "Add" else "And", x, y)
    return g(node, g.cast(x, dtype), g.cast(y, dtype))


def arithmetic(node: str, out: Array, x: Array, y: Array) -> None:
    run_graph(out, _arithmetic_graph, node, working_type(out.dtype), x=x, y=y)


def sigmoid_graph(g: Graph, x: Value) -> Value:
    """Build sigmoid from Exp. ONNX Runtime's own Sigmoid and Softmax are approximations that flush tiny results."""
    x = g.cast(x, FP64)
    small = g("Exp", g("Neg", g("Abs", x)))
    return g("Div", g.where(g("GreaterOrEqual", x, 0), 1, small), g("Add", small, 1))


def unary_graph(g: Graph, node: str, x: Value) -> Value:
    """Apply a node. Exp and Log are too rough in FP32, so they get FP64."""
    if x.dtype == BOOL or (node == "Round" and x.dtype in INTEGERS):
        return x
    return g(node, g.cast(x, FP64) if node in ("Exp", "Log") else g.computable(x))


def _extreme(g: Graph, comparison: str, dtype: DType, x: Value, y: Value) -> Value:
    x = g.cast(x, working_type(dtype))
    y = g.cast(y, working_type(dtype))
    wins = g(comparison, as_ordered(g, x), as_ordered(g, y))
    if dtype in FLOATS:
        return g.where(g("Or", wins, g("IsNaN", x)), x, y)
    return g.where(wins, g.cast(x, INT64), g.cast(y, INT64))


def extreme(comparison: str, out: Array, x: Array, y: Array) -> None:
    run_graph(out, _extreme, comparison, out.dtype, x=x, y=y)


def _clip_graph(g: Graph, dtype: DType, x: Value, **limits: Value) -> Value:
    for name, limit in sorted(limits.items(), reverse=True):
        x = _extreme(g, "Greater" if name == "min" else "Less", dtype, x, limit)
    return x


def clip(out: Array, **tensors: Any) -> None:
    run_graph(out, _clip_graph, out.dtype, **tensors)


def power_graph(g: Graph, dtype: DType, x: Value, y: Value) -> Value:
    """Raise to a power. Pow would round integers, so they are squared and multiplied for each bit of y."""
    if dtype in FLOATS:
        return g("Pow", *(g.cast(g.cast(each, dtype), FP64) for each in (x, y)))
    x = g.cast(x, INT64)
    y = g.cast(y, INT64)
    result = g.constant(1)
    for bit in range(8 * dtype.itemsize):
        is_set = g.is_nonzero(g("BitwiseAnd", y, 2**bit if bit < 63 else -(2**63)))
        result = g.where(is_set, g("Mul", result, x), result)
        x = g("Mul", x, x)
    return result


def _has_wrong_sign(g: Graph, remainder: Value, divisor: Value) -> Value:
    """Return whether a truncated division's remainder has the other sign than the divisor, and needs correcting."""
    return g("And", g.is_nonzero(remainder), g("Xor", g("Less", remainder, 0), g("Less", divisor, 0)))


def _float_division(g: Graph, returns_remainder: bool, x: Value, y: Value) -> Value:
    """Divide as NumPy does: the exact remainder comes first, and the quotient is made to agree with it."""
    remainder = g("Mod", x, y, fmod=1)
    needs_fix = _has_wrong_sign(g, remainder, y)
    if returns_remainder:
        return g.where(needs_fix, g("Add", remainder, y), remainder)
    quotient = g("Sub", g("Div", g("Sub", x, remainder), y), g.cast(needs_fix, x.dtype))
    floor = g("Floor", quotient)
    nearest = g("Add", floor, g.cast(g("Greater", g("Sub", quotient, floor), 0.5), x.dtype))
    return g.where(g("Equal", y, 0), g("Div", x, y), nearest)


def division_graph(returns_remainder: bool, g: Graph, dtype: DType, x: Value, y: Value) -> Value:
    operand_type = dtype if dtype in FLOATS or dtype == UINT64 else INT64
    x = g.cast(x, operand_type)
    y = g.cast(y, operand_type)
    if dtype in FLOATS:
        return _float_division(g, returns_remainder, x, y)
    if dtype == UINT64:
        return g("Mod" if returns_remainder else "Div", x, y)
    negates = g("Equal", y, -1)  # Dividing the lowest integer by -1 would stop the process.
    y = g.where(negates, 1, y)
    quotient = g("Div", x, y)
    remainder = g("Sub", x, g("Mul", quotient, y))
    needs_fix = _has_wrong_sign(g, remainder, y)
    if returns_remainder:
        return g.where(needs_fix, g("Add", remainder, y), remainder)
    return g.where(negates, g("Neg", x), g("Sub", quotient, g.cast(needs_fix, INT64)))


def in_working_type(build: Callable[..., Value], out: Array, x: Array, y: Array) -> None:
    run_graph(out, build, working_type(out.dtype), x=x, y=y)
