"""Graphs for `cast`, and for the ops that convert their operands first: `where`, `matmul` and `nonzero`."""

import numpy as np

from opserve_kernels._datatypes import BOOL, FLOATS, FP16, FP64, INT32, INT64, Array, DType, Shape, working_type
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.sessions import run_graph
from opserve_kernels._placement import empty_beside

_FP16_OVERFLOW = 65520.0  # This is halfway between the largest FP16 and the next step, which overflows.


def _where_graph(g: Graph, dtype: DType, condition: Value, x: Value, y: Value) -> Value:
    return g.where(g.is_nonzero(condition), g.cast(x, dtype), g.cast(y, dtype))


def _in_type_of(out: Array, x: Array) -> Array:
    if x.dtype == out.dtype:
        return x
    converted = empty_beside(out, x.shape)
    cast(converted, x)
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


def _rounded_once_to_fp16(g: Graph, x: Value) -> Value:
    """Round FP64 to FP16 once. Cast goes through FP32, which can turn a near tie into a tie, so x itself decides."""
    outer, inner = (g.cast(g.cast(g("Mul", x, factor), FP16), FP64) for factor in (1 + 2**-20, 1 - 2**-20))
    tie = g("Abs", g("Mul", g("Add", outer, inner), 0.5))
    magnitude = g("Abs", x)
    tie = g.where(g("Greater", tie, _FP16_OVERFLOW), _FP16_OVERFLOW, tie)
    nearest = g.where(g("Greater", magnitude, tie), outer, g.where(g("Less", magnitude, tie), inner, x))
    return g.where(g.is_nonzero(nearest), nearest, g("Mul", x, 0))  # This restores a zero's sign, which Where loses.


def cast_graph(g: Graph, dtype: DType, x: Value) -> Value:
    if x.dtype == dtype:
        return x
    if (x.dtype, dtype) == (FP64, FP16):
        return _rounded_once_to_fp16(g, x)
    return g.is_nonzero(x) if dtype == BOOL else g.computable(x)


def cast(out: Array, x: Array) -> None:
    run_graph(out, cast_graph, out.dtype, x=x)


def nonzero_graph(g: Graph, x: Value) -> Value:
    return g("Transpose", g("NonZero", g.is_nonzero(x)))
