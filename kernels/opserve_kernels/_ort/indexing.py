"""Graphs for gathers and scatters, which all work on the rows of a matrix. The indices have already been checked."""

from functools import partial, reduce
from typing import Any

import numpy as np

from opserve_kernels._datatypes import FLOATS, FP64, INT64, Array, Shape, component, unsigned_like
from opserve_kernels._layout import as_rows, line_starts, row_pitches
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.sessions import run_graph


def bits(tensor: Array) -> Array:
    """Return a view of the tensor as unsigned integers, so that a graph can move any datatype."""
    return tensor.view(unsigned_like(component(tensor.dtype)))


def _non_negative(g: Graph, indices: Value, sizes: Value) -> Value:
    """Return indices as INT64, with each negative one turned into its position from the start of the axis."""
    indices = g.cast(indices, INT64)
    return g.where(g("Less", indices, 0), g("Add", indices, sizes), indices)


def _linear_rows(g: Graph, depth: int, index: Value, sizes: Value, pitches: Value) -> Value:
    steps = g("Mul", _non_negative(g, index, sizes), pitches)
    return reduce(partial(g, "Add"), (g("Gather", steps, axis, axis=1) for axis in range(max(depth, 1))))


def _coordinates(index: Array, shape: Shape) -> dict[str, Any]:
    """Return the graph inputs that `_linear_rows` needs."""
    coordinates = as_rows(index, index.ndim - 1)
    sizes = shape[: index.shape[-1]]
    if not sizes:  # An index with no coordinates selects the whole tensor, which is a single row.
        coordinates = np.zeros((len(coordinates), 1), INT64)
        sizes = (1,)
    return {"index": coordinates, "sizes": np.array(sizes, INT64), "pitches": np.array(row_pitches(sizes), INT64)}


def scatter_rows(g: Graph, table: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """Scatter rows with ScatterElements. ScatterND is simpler, but on several threads it loses duplicate updates."""
    targets = g("Expand", g("Unsqueeze", rows, g.constant([1])), g("Shape", updates))
    return g("ScatterElements", table, targets, updates, reduction=reduction)


def _gather_graph(g: Graph, x: Value, indices: Value) -> Value:
    return g("Gather", x, indices, axis=1)


def _batched_gather_graph(g: Graph, x: Value, indices: Value, rows: Value, tables: Value) -> Value:
    count = g("Gather", g("Shape", x), 0)
    first_rows = g("Reshape", g("Range", g.constant(0), count, rows), tables)
    return g("Gather", x, g("Add", first_rows, _non_negative(g, indices, rows)))


def gather(out: Array, x: Array, indices: Array, layout: tuple[int, int, int, int]) -> None:
    batches, outer, rows, inner = layout
    if batches == 1:
        table = bits(x.reshape(outer, rows, inner))
        run_graph(bits(out.reshape(outer, -1, inner)), _gather_graph, x=table, indices=indices.reshape(-1))
        return
    run_graph(
        bits(out.reshape(batches, outer, -1, inner)),
        _batched_gather_graph,
        x=bits(x.reshape(-1, inner)),
        indices=indices.reshape(batches, 1, -1),
        rows=np.array(rows, INT64),
        tables=np.array([batches, outer, 1], INT64),
    )


def _take_graph(g: Graph, x: Value, indices: Value, starts: Value, length: Value, pitch: Value) -> Value:
    return g("Gather", x, g("Add", starts, g("Mul", _non_negative(g, indices, length), pitch)))


def take_along_axis(out: Array, x: Array, indices: Array, axis: int) -> None:
    starts, pitch = line_starts(x.shape, axis)
    run_graph(
        bits(out.reshape(*out.shape, 1)),
        _take_graph,
        x=bits(x.reshape(-1, 1)),
        indices=indices,
        starts=starts,
        length=np.array(x.shape[axis]),
        pitch=np.array(pitch),
    )


def _gather_nd_graph(g: Graph, depth: int, x: Value, **coordinates: Value) -> Value:
    return g("Gather", x, _linear_rows(g, depth, **coordinates))


def gather_nd(out: Array, x: Array, index: Array) -> None:
    table = bits(as_rows(x, index.shape[-1]))
    run_graph(
        bits(as_rows(out, index.ndim - 1)), _gather_nd_graph, index.shape[-1], x=table, **_coordinates(index, x.shape)
    )


def _scatter_add_graph(g: Graph, depth: int, x: Value, updates: Value, **coordinates: Value) -> Value:
    rows = _linear_rows(g, depth, **coordinates)
    sums = g.added_onto(
        g.computable(x), g.computable(updates), lambda table, each: scatter_rows(g, table, rows, each, "add")
    )
    if x.dtype not in FLOATS or sums.dtype == x.dtype:
        return sums
    # The other rows come straight from x, since a cast there and back would change their NaNs' bits.
    return scatter_rows(g, x, rows, g.cast(g("Gather", sums, rows), x.dtype), "none")


def scatter_nd_add(out: Array, x: Array, index: Array, updates: Array) -> None:
    depth = index.shape[-1]
    coordinates = _coordinates(index, x.shape)
    updates = as_rows(updates, index.ndim - 1)
    run_graph(as_rows(out, depth), _scatter_add_graph, depth, x=as_rows(x, depth), updates=updates, **coordinates)


def _scatter_nd_graph(g: Graph, depth: int, shape: Value, updates: Value, **coordinates: Value) -> Value:
    updates = g.computable(updates)
    return _scatter_add_graph(g, depth, g("Expand", g.constant(0, updates.dtype), shape), updates, **coordinates)


def scatter_nd(out: Array, index: Array, updates: Array) -> None:
    table = as_rows(out, index.shape[-1])
    updates = as_rows(updates, index.ndim - 1)
    shape = np.array(table.shape, INT64)
    run_graph(table, _scatter_nd_graph, index.shape[-1], shape=shape, updates=updates, **_coordinates(index, out.shape))


def _scatter_update_graph(g: Graph, depth: int, x: Value, updates: Value, **coordinates: Value) -> Value:
    """Replace rows. ONNX does not say which duplicate wins, so every duplicate is given the last one's values."""
    rows = _linear_rows(g, depth, **coordinates)
    positions = g.cast(g("Range", g.constant(0), g("Size", rows), 1), FP64)
    zeros = g("Expand", g.constant(0, FP64), g("Shape", x, end=1))
    last = g.cast(g("ScatterElements", zeros, rows, positions, reduction="max"), INT64)
    return scatter_rows(g, x, rows, g("Gather", updates, g("Gather", last, rows)), "none")


def scatter_nd_update(out: Array, x: Array, index: Array, updates: Array) -> None:
    table = bits(as_rows(x, index.shape[-1]))
    result = bits(as_rows(out, index.shape[-1]))
    updates = bits(as_rows(updates, index.ndim - 1))
    run_graph(result, _scatter_update_graph, index.shape[-1], x=table, updates=updates, **_coordinates(index, x.shape))
