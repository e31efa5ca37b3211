"""Reductions and searches over axes."""

import numpy as np

from opserve_kernels._datatypes import FLOATS, FP32, INT32, INT64, Array, Shape
from opserve_kernels._layout import around, merge_axes
from opserve_kernels._ort.folds import PLAIN_FP64_TERMS, Grouping, any_of, as_ordered, reduce_groups
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.sessions import run_graph


class MiddleAxis(Grouping):
    """A grouping that reduces [outer, count, inner] to [outer, 1, inner]."""

    def __init__(self, g: Graph, x: Value) -> None:
        super().__init__(g)
        self._shape = g("Shape", x)

    def plain_fold(self, how: str, values: Value) -> Value:
        g = self._g
        if how == "mul":  # ReduceProd rounds integers, and regroups floats.
            ones = g("Expand", g.constant(1, values.dtype), g("Min", self._shape, g.constant([2**62, 1, 2**62])))
            return g("ScatterElements", ones, g("Expand", g.constant(0), self._shape), values, axis=1, reduction="mul")
        if how == "add" and values.dtype == INT64:  # ReduceSum rounds integers.
            return g("Gather", g("CumSum", values, g.constant(1)), g.constant([-1]), axis=1)
        return g({"add": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}[how], values, g.constant([1]))

    def spread(self, per_group: Value) -> Value:
        return per_group

    def count(self) -> Value:
        return self._g("Gather", self._shape, 1)


def _reduce_graph(g: Graph, name: str, long: bool, order: Shape, x: Value, layout: Value) -> Value:
    if order:
        x = g("Reshape", g("Transpose", x, perm=order), layout)
    return reduce_groups(g, MiddleAxis(g, x), name, x, long)


def reduce(name: str, out: Array, x: Array, axes: Shape) -> None:
    shape, axes = merge_axes(x.shape, axes)
    order: Shape = ()
    if len(axes) == 1:
        shape = layout = around(shape, axes[0])
    else:
        order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
        layout = (out.size, x.size // out.size, 1)
    outer, count, inner = layout
    options = name, count > PLAIN_FP64_TERMS, order
    run_graph(out.reshape(outer, 1, inner), _reduce_graph, *options, x=x.reshape(shape), layout=np.array(layout, INT64))


def _search_graph(g: Graph, how: str, x: Value) -> Value:
    ordered = as_ordered(g, x)
    axis = MiddleAxis(g, x)
    position = g.first_extreme(how, ordered, axis.plain_fold)
    if x.dtype not in FLOATS:
        return position
    nans = g("IsNaN", ordered)
    return g.where(any_of(g, axis, nans), g.first_extreme("max", g.cast(nans, FP32), axis.plain_fold), position)


def search(how: str, out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    run_graph(out.reshape(layout[0], 1, layout[2]), _search_graph, how, x=x.reshape(layout))


def _top_positions_graph(g: Graph, largest: bool, x: Value, k: Value) -> Value:
    ordered = as_ordered(g, x)
    if x.dtype not in FLOATS:
        return g.top_positions(ordered, k, largest)
    # TopK misplaces NaN but is stable, so sort with NaNs replaced by 0, and then by whether each value was NaN.
    nans = g("IsNaN", ordered)
    by_value = g.top_positions(g.where(nans, 0, ordered), g("Shape", x, start=1, end=2), largest)
    by_nan = g.top_positions(g("GatherElements", g.cast(nans, INT32), by_value, axis=1), k, largest)
    return g("GatherElements", by_value, by_nan, axis=1)


def _picked_graph(g: Graph, x: Value, positions: Value) -> Value:
    return g("GatherElements", x, positions, axis=1)


def top_k(values: Array, indices: Array, x: Array, layout: tuple[int, int, int], largest: bool) -> None:
    x = x.reshape(layout)
    positions = indices.reshape(layout[0], -1, layout[2])
    run_graph(positions, _top_positions_graph, largest, x=x, k=np.array(positions.shape[1:2], INT64))
    run_graph(values.reshape(positions.shape), _picked_graph, x=x, positions=positions)
