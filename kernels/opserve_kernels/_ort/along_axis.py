"""Graphs for the ops that work along an axis, or within segments, and keep the shape."""

from collections.abc import Callable

import numpy as np

from opserve_kernels._datatypes import (
    FLOATS,
    FP64,
    INT64,
    Array,
)
from opserve_kernels._layout import as_rows
from opserve_kernels._memory import charge_memory
from opserve_kernels._ort.folds import Grouping, reduce_groups
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.reduce import MiddleAxis
from opserve_kernels._ort.segment import Segments
from opserve_kernels._ort.sessions import run_graph
from opserve_kernels._placement import on_host


def _softmax(g: Graph, groups: Grouping, x: Value) -> Value:
    x = g.cast(x, FP64)
    peaks = groups.spread(reduce_groups(g, groups, "max", x, False))
    powers = g("Exp", g("Sub", x, peaks))
    return g("Div", powers, groups.spread(groups.fold("add", powers)))


def softmax_graph(g: Graph, x: Value) -> Value:
    return _softmax(g, MiddleAxis(g, x), x)


def _segment_softmax_graph(g: Graph, data: Value, ids: Value, shape: Value) -> Value:
    return _softmax(g, Segments(g, ids, shape), data)


def segment_softmax(out: Array, data: Array, segment_ids: Array) -> None:
    charge_memory(48 * segment_ids.size)
    used, ids = np.unique(on_host(segment_ids), return_inverse=True)  # Ids that are far apart must not cost a table.
    data = as_rows(data, 1)
    run_graph(as_rows(out, 1), _segment_softmax_graph, data=data, ids=ids, shape=np.array([used.size, data.shape[1]]))


def log_softmax_graph(g: Graph, x: Value) -> Value:
    wide = g.cast(x, FP64)
    axis = MiddleAxis(g, x)
    peak = reduce_groups(g, axis, "max", wide, False)
    shifted = g("Sub", wide, g.where(g("Equal", peak, -np.inf), 0, peak))
    total = axis.fold("add", g("Exp", shifted))
    return g("Sub", shifted, g("Log", g.where(g("Equal", total, 0), 1, total)))


def cumsum_graph(g: Graph, x: Value) -> Value:
    sums = g.running_sums(g.cast(x, FP64 if x.dtype in FLOATS else INT64))
    if x.dtype != FP64:
        return sums
    # The sums were made in order, so each one's rounding error can be worked out exactly, and added back.
    before = g.running_sums(x, exclusive=1)
    taken = g("Sub", sums, before)
    errors = g.running_sums(g("Add", g("Sub", before, g("Sub", sums, taken)), g("Sub", x, taken)))
    return g.where(g.is_finite(errors), g("Add", sums, errors), sums)


def normalize_graph(g: Graph, x: Value) -> Value:
    wide = g.cast(x, FP64)
    axis = MiddleAxis(g, x)
    largest = reduce_groups(g, axis, "max", g("Abs", wide), False)
    can_scale = g("And", g.is_finite(largest), g("Greater", largest, 0))
    scaled = g("Div", wide, g.where(g("Not", can_scale), 1, largest))
    norm = g("Sqrt", axis.fold("add", g("Mul", scaled, scaled)))
    return g("Div", scaled, g.where(g("Equal", norm, 0), 1, norm))


def along_axis(build: Callable[..., Value], out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    run_graph(out.reshape(layout), build, x=x.reshape(layout))
