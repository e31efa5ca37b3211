"""Graphs for the table ops."""

import numpy as np

from opserve_kernels._datatypes import FP64, INT64, Array
from opserve_kernels._layout import as_rows
from opserve_kernels._ort.folds import PLAIN_FP64_TERMS
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.indexing import bits
from opserve_kernels._ort.segment import segment_graph
from opserve_kernels._ort.sessions import run_graph


def _ids_from_offsets(g: Graph, offsets: Value, count: Value) -> Value:
    """Mark where each bag starts, and count the marks so far."""
    ones = g("Expand", g.constant(1), g("Shape", offsets))
    marks = g("ScatterElements", g("Expand", g.constant(0), g("Add", count, 1)), offsets, ones, reduction="add")
    return g("Slice", g("Sub", g("CumSum", marks, 0), 1), g.constant([0]), count)


def _bag_graph(g: Graph, mode: str, long: bool, x: Value, indices: Value, shape: Value, **given: Value) -> Value:
    rows = g("Gather", x, indices)
    if "weights" in given:
        rows = g("Mul", g.cast(rows, FP64), g.cast(given["weights"], FP64))
    ids = given.get("segment_ids") or _ids_from_offsets(g, given["offsets"], g("Shape", indices, end=1))
    return segment_graph(g, mode, long, g("Flatten", rows), ids, shape)


def embedding_bag(out: Array, x: Array, indices: Array, mode: str, **given: Array) -> None:
    if "weights" in given:
        given["weights"] = given["weights"].reshape(len(indices), -1, 1)
    result = as_rows(out, 1)
    inputs = {"x": as_rows(x, 1), "indices": as_rows(indices, 1), "shape": np.array(result.shape, INT64)}
    run_graph(result, _bag_graph, mode, len(indices) > PLAIN_FP64_TERMS, **inputs, **given)


def _full_graph(g: Graph, element: Value, shape: Value) -> Value:
    return g("Expand", element, shape)


def full(out: Array, element: Array) -> None:
    target = bits(out.reshape(-1, 1))
    run_graph(target, _full_graph, element=bits(element.reshape(1)), shape=np.array(target.shape, INT64))
