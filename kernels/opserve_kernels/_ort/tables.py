"""Graphs for the table ops."""

import numpy as np

from opserve_kernels._datatypes import FP64, INT64, Array, DType
from opserve_kernels._layout import Bags, as_rows, ids_from_offsets
from opserve_kernels._ort.folds import PLAIN_FP64_TERMS
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.indexing import bits
from opserve_kernels._ort.segment import segment_graph
from opserve_kernels._ort.sessions import run_graph
from opserve_kernels._placement import on_host


def _bag_graph(
    g: Graph,
    mode: str,
    long: bool,
    dtype: DType,
    x: Value,
    indices: Value,
    ids: Value,
    shape: Value,
    weights: Value | None = None,
) -> Value:
    rows = g("Gather", x, indices)
    if weights is not None:
        rows = g("Mul", g.cast(rows, FP64), g.cast(weights, FP64))
    return segment_graph(g, mode, long, dtype, g("Flatten", rows), ids, shape)


def embedding_bag(out: Array, x: Array, mode: str, padding_idx: int | None = None, **bags: Array) -> None:
    indices, segment_ids, offsets, weights = Bags(**bags).without_padding(padding_idx)
    if not indices.size:
        full(out, np.zeros((), out.dtype))
        return
    if segment_ids is None:  # In a graph this would need CumSum, which takes quadratic time on CUDA.
        segment_ids = ids_from_offsets(on_host(offsets), len(indices))
    table = as_rows(x, 1)
    result = out.reshape(-1, indices.size // len(indices) * table.shape[1])
    inputs = {"x": table, "indices": as_rows(indices, 1), "ids": segment_ids, "shape": np.array(result.shape, INT64)}
    if weights is not None:
        inputs["weights"] = weights.reshape(len(indices), -1, 1)
    options = mode, len(indices) > PLAIN_FP64_TERMS, out.dtype
    run_graph(result, _bag_graph, *options, spans=indices.size * table.shape[1], **inputs)


def _full_graph(g: Graph, element: Value, shape: Value) -> Value:
    return g("Expand", element, shape)


def full(out: Array, element: Array) -> None:
    target = bits(out.reshape(-1, 1))
    run_graph(target, _full_graph, element=bits(element.reshape(1)), shape=np.array(target.shape, INT64))
