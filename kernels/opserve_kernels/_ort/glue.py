"""Graphs for the glue ops."""

from collections.abc import Callable

import numpy as np

from opserve_kernels._datatypes import BOOL, FLOATS, FP16, FP64, INT32, INT64, Array, DType, Shape, working_type
from opserve_kernels._ort.folds import reduce_groups
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.indexing import bits
from opserve_kernels._ort.reduce import MiddleAxis
from opserve_kernels._ort.sessions import run_graph
from opserve_kernels._placement import empty_beside

_FP16_OVERFLOW = 65520.0  # This is halfway between the largest FP16 and the next step, which overflows.


def _arithmetic_graph(g: Graph, node: str, dtype: DType, x: Value, y: Value) -> Value:
    if dtype == BOOL:
        return g("Or" if node == "Add" else "And", x, y)
    return g(node, g.cast(x, dtype), g.cast(y, dtype))


def arithmetic(node: str, out: Array, x: Array, y: Array) -> None:
    run_graph(out, _arithmetic_graph, node, working_type(out.dtype), x=x, y=y)


def _where_graph(g: Graph, dtype: DType, condition: Value, x: Value, y: Value) -> Value:
    return g.where(g.is_nonzero(condition), g.cast(x, dtype), g.cast(y, dtype))


def _in_type_of(out: Array, x: Array) -> Array:
    if x.dtype == out.dtype:
        return x
    cast(converted := empty_beside(out, x.shape), x)
    return converted


def where(out: Array, condition: Array, x: Array, y: Array) -> None:
    if out.dtype in FLOATS:  # Floats pass as integers, since Where loses -0.0 and Cast loses a NaN's payload.
        signed = np.dtype(f"i{out.itemsize}")
        out, x, y = (_in_type_of(out, each).view(signed) for each in (out, x, y))
    dtype = INT32 if np.can_cast(out.dtype, INT32) else INT64  # Where lacks most integer types, and BOOL.
    run_graph(out, _where_graph, dtype, condition=condition, x=x, y=y)


def _matmul_graph(g: Graph, dtype: DType, y_order: Shape, x: Value, y: Value) -> Value:
    y = g.cast(y, dtype)
    return g("MatMul", g.cast(x, dtype), g("Transpose", y, perm=y_order) if y_order else y)


def matmul(out: Array, x: Array, y: Array, transpose_y: bool) -> None:
    y_order = (*range(y.ndim - 2), y.ndim - 1, y.ndim - 2) if transpose_y else ()
    run_graph(out, _matmul_graph, working_type(out.dtype), y_order, x=x, y=y)


def sigmoid_graph(g: Graph, x: Value) -> Value:
    """Build sigmoid from Exp. ONNX Runtime's own Sigmoid and Softmax are approximations that flush tiny results."""
    x = g.cast(x, FP64)
    small = g("Exp", g("Neg", g("Abs", x)))
    return g("Div", g.where(g("GreaterOrEqual", x, 0), 1, small), g("Add", small, 1))


def softmax_graph(g: Graph, x: Value) -> Value:
    x, axis = g.cast(x, FP64), MiddleAxis(g, x)
    powers = g("Exp", g("Sub", x, reduce_groups(g, axis, "max", x, False)))
    return g("Div", powers, axis.fold("add", powers))


def normalize_graph(g: Graph, x: Value) -> Value:
    x, axis = g.cast(x, FP64), MiddleAxis(g, x)
    largest = reduce_groups(g, axis, "max", g("Abs", x), False)
    scaled = g("Div", x, g.where(g("Not", g("And", g.is_finite(largest), g("Greater", largest, 0))), 1, largest))
    norm = g("Sqrt", axis.fold("add", g("Mul", scaled, scaled)))
    return g("Div", scaled, g.where(g("Equal", norm, 0), 1, norm))


def along_axis(build: Callable[..., Value], out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    run_graph(out.reshape(layout), build, x=x.reshape(layout))


def _concat_graph(g: Graph, dtype: DType, axis: int, x: Value, y: Value) -> Value:
    return g("Concat", g.cast(x, dtype), g.cast(y, dtype), axis=axis)


def concat(out: Array, x: Array, y: Array, axis: int) -> None:
    run_graph(out, _concat_graph, out.dtype, axis, x=x, y=y)


def _rounded_once_to_fp16(g: Graph, x: Value) -> Value:
    """Round FP64 to FP16 once. Cast goes through FP32, which can turn a near tie into a tie, so x itself decides."""
    outer, inner = (g.cast(g.cast(g("Mul", x, factor), FP16), FP64) for factor in (1 + 2**-20, 1 - 2**-20))
    tie, magnitude = g("Abs", g("Mul", g("Add", outer, inner), 0.5)), g("Abs", x)
    tie = g.where(g("Greater", tie, _FP16_OVERFLOW), _FP16_OVERFLOW, tie)
    nearest = g.where(g("Greater", magnitude, tie), outer, g.where(g("Less", magnitude, tie), inner, x))
    return g.where(g.is_nonzero(nearest), nearest, g("Mul", x, 0))  # This restores a zero's sign, which Where loses.


def _cast_graph(g: Graph, dtype: DType, x: Value) -> Value:
    if x.dtype == dtype:
        return x
    if (x.dtype, dtype) == (FP64, FP16):
        return _rounded_once_to_fp16(g, x)
    return g.is_nonzero(x) if dtype == BOOL else g.computable(x)


def cast(out: Array, x: Array) -> None:
    run_graph(out, _cast_graph, out.dtype, x=x)


def _reshape_graph(g: Graph, x: Value, shape: Value) -> Value:
    return g("Reshape", x, shape)


def reshape(out: Array, x: Array) -> None:
    target = bits(out.reshape(*out.shape, 1))
    run_graph(target, _reshape_graph, x=bits(x.reshape(*x.shape, 1)), shape=np.array(target.shape, INT64))


def _transpose_graph(g: Graph, perm: Shape, x: Value) -> Value:
    return g("Transpose", x, perm=(*perm, len(perm)))


def transpose(out: Array, x: Array, perm: Shape) -> None:
    run_graph(bits(out.reshape(*out.shape, 1)), _transpose_graph, perm, x=bits(x.reshape(*x.shape, 1)))


def nonzero_graph(g: Graph, x: Value) -> Value:
    return g("Transpose", g("NonZero", g.is_nonzero(x)))
