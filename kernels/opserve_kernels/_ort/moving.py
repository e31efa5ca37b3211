"""Graphs for the ops that move elements, or make them from parameters."""

import numpy as np

from opserve_kernels._datatypes import COMPLEX, INT64, Array, DType, Shape
from opserve_kernels._ort.casting import cast_graph
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.indexing import bits
from opserve_kernels._ort.sessions import run_graph
from opserve_kernels._ort.tables import full


def _concat_graph(g: Graph, dtype: DType, axis: int, x: Value, y: Value) -> Value:
    return g("Concat", g.cast(x, dtype), g.cast(y, dtype), axis=axis)


def concat(out: Array, x: Array, y: Array, axis: int) -> None:
    run_graph(out, _concat_graph, out.dtype, axis, x=x, y=y)


def _reshape_graph(g: Graph, x: Value, shape: Value) -> Value:
    return g("Reshape", x, shape)


def reshape(out: Array, x: Array) -> None:
    target = bits(out.reshape(*out.shape, 1))
    run_graph(target, _reshape_graph, x=bits(x.reshape(*x.shape, 1)), shape=np.array(target.shape, INT64))


def _transpose_graph(g: Graph, perm: Shape, x: Value) -> Value:
    return g("Transpose", x, perm=(*perm, len(perm)))


def transpose(out: Array, x: Array, perm: Shape) -> None:
    run_graph(bits(out.reshape(*out.shape, 1)), _transpose_graph, perm, x=bits(x.reshape(*x.shape, 1)))


def _slice_graph(g: Graph, x: Value, starts: Value, ends: Value, axes: Value, steps: Value) -> Value:
    return g("Slice", x, starts, ends, axes, steps)


def slice_of(out: Array, x: Array, ranges: tuple[range, ...]) -> None:
    target = bits(out.reshape(*out.shape, 1))
    cuts = []
    for axis, taken in enumerate(ranges):
        end = taken.stop if taken.stop >= 0 else -(2**62)  # Slice would count an end of -1 from the back.
        cuts.append((taken.start, end, axis, taken.step))
    cuts.append((0, 2, len(ranges), 1))  # The added last axis holds an element's parts, of which there are at most 2.
    starts, ends, axes, steps = np.array(cuts, INT64).T.copy()
    run_graph(target, _slice_graph, x=bits(x.reshape(*x.shape, 1)), starts=starts, ends=ends, axes=axes, steps=steps)


def _pad_graph(g: Graph, x: Value, counts: Value, element: Value) -> Value:
    return g.padded(x, counts, element)


def pad(out: Array, x: Array, before: Shape, element: Array) -> None:
    if not x.size:
        full(out, element)
        return
    after = [total - size - ahead for total, size, ahead in zip(out.shape, x.shape, before, strict=True)]
    if out.dtype not in COMPLEX:
        out = bits(out)
        x = bits(x)
        element = bits(element)
    counts = np.array([*before, 0, *after, 0], INT64)
    run_graph(out.reshape(*out.shape, 1), _pad_graph, x=x.reshape(*x.shape, 1), counts=counts, element=element)


def _shape_graph(g: Graph, x: Value) -> Value:
    return g("Shape", x, end=-1)


def shape_of(out: Array, x: Array) -> None:
    run_graph(out, _shape_graph, x=bits(x.reshape(*x.shape, 1)))


def _range_graph(g: Graph, dtype: DType, count: Value, start: Value, step: Value) -> Value:
    positions = g.cast(g("Range", g.constant(0), count, 1), start.dtype)
    return cast_graph(g, dtype, g("Add", g("Mul", positions, step), start))


def arange(out: Array, start: float, step: float) -> None:
    run_graph(out, _range_graph, out.dtype, count=np.array(out.size), start=np.array(start), step=np.array(step))
