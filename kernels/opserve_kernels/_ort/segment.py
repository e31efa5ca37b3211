"""Segment reductions, as scatters."""

import numpy as np

from opserve_kernels._datatypes import FLOATS, FP64, INT64, Array, DType
from opserve_kernels._layout import as_rows
from opserve_kernels._ort.folds import PLAIN_FP64_TERMS, Grouping, reduce_groups
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.indexing import scatter_rows
from opserve_kernels._ort.sessions import run_graph


class Segments(Grouping):
    """A grouping that reduces the rows of [rows, width] into a table of `shape`, by their ids."""

    def __init__(self, g: Graph, ids: Value, shape: Value) -> None:
        super().__init__(g)
        self._ids = ids
        self._shape = shape
        ones = g("Expand", g.constant(1, FP64), g("Shape", g("Unsqueeze", ids, g.constant([1]))))
        zero = g.constant(0, FP64)
        column_shape = g("Concat", g("Gather", shape, g.constant([0])), g.constant([1]), axis=0)
        zeros = g("Expand", zero, column_shape)
        self.sizes = g.cast(scatter_rows(g, zeros, ids, ones, "add"), INT64)

    def plain_fold(self, how: str, values: Value) -> Value:
        dtype = values.dtype
        low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        start = self._g("Expand", self._g.constant({"add": 0, "max": low, "min": high}[how], dtype), self._shape)
        return scatter_rows(self._g, start, self._ids, values, how)

    def spread(self, per_group: Value) -> Value:
        return self._g("Gather", per_group, self._ids)

    def count(self) -> Value:
        return self._g.where(self._g("Equal", self.sizes, 0), 1, self.sizes)


def segment_graph(g: Graph, name: str, long: bool, dtype: DType, data: Value, ids: Value, shape: Value) -> Value:
    if data.dtype not in FLOATS:
        data = g.cast(data, dtype)
    groups = Segments(g, ids, shape)
    reduced = reduce_groups(g, groups, name, data, long)
    return g.where(g("Equal", groups.sizes, 0), 0, reduced) if name in ("max", "min") else reduced


def segment(name: str, out: Array, data: Array, segment_ids: Array) -> None:
    table = as_rows(out, 1)
    long = len(data) > PLAIN_FP64_TERMS
    run_graph(
        table,
        segment_graph,
        name,
        long,
        out.dtype,
        data=as_rows(data, 1),
        ids=segment_ids,
        shape=np.array(table.shape, INT64),
    )
