"""Simplifies any shape to one of the few layouts that kernels loop over. Both back ends use it."""

import math
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from opserve_kernels._datatypes import Array, Shape
from opserve_kernels._memory import charge_memory
from opserve_kernels._placement import on_host


@lru_cache(maxsize=1024)
def merge_axes(shape: Shape, axes: Shape) -> tuple[Shape, Shape]:
    """Return the shape and axes of an equivalent, simpler reduction, which has at least one reduced axis.

    Axes of size 1 are dropped, and neighbouring axes are merged if both are reduced or both are kept.
    """
    sized = [(axis in axes, size) for axis, size in enumerate(shape) if size != 1]
    runs = [(reduced, math.prod(size for _, size in run)) for reduced, run in groupby(sized, key=lambda item: item[0])]
    if not any(reduced for reduced, _ in runs):
        runs.insert(0, (True, 1))
    merged_shape = tuple(size for _, size in runs)
    merged_axes = tuple(axis for axis, (reduced, _) in enumerate(runs) if reduced)
    return merged_shape, merged_axes


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """Collapse `shape` to three sizes: the axes before `axis`, `axis` itself, and the axes after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def as_rows(tensor: Array, leading_axes: int) -> Array:
    """Return a 2-D view with the leading axes merged into rows, and the others into columns."""
    shape = tensor.shape
    if leading_axes == 1 and len(shape) == 2:
        return tensor
    return tensor.reshape(math.prod(shape[:leading_axes]), math.prod(shape[leading_axes:]))


def row_pitches(sizes: Shape) -> Shape:
    """Return the stride, in rows, of each indexed axis."""
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def ids_from_offsets(offsets: Array, count: int) -> Array:
    """Return the id of the part that each of `count` items is in, given the offsets where the parts begin."""
    charge_memory(8 * count + 24 * offsets.size)
    return np.arange(offsets.size).repeat(np.diff(offsets, append=count))


def line_starts(shape: Shape, axis: int) -> tuple[Array, int]:
    """Return the flat position at which each line along `axis` starts, and the distance between its elements."""
    outer, length, inner = around(shape, axis)
    charge_memory(16 * outer * inner)
    starts = np.arange(outer)[:, None] * (length * inner) + np.arange(inner)
    return starts.reshape(*shape[:axis], 1, *shape[axis + 1 :]), inner


class Bags(NamedTuple):
    """The arguments of `embedding_bag` that say which rows go where."""

    indices: Array
    segment_ids: Array | None = None
    offsets: Array | None = None
    weights: Array | None = None

    def without_padding(self, padding: int | None) -> "Bags":
        """Return the same bags with ids or offsets. If there is an index to leave out, `indices` gets rank 1."""
        indices, ids, offsets, weights = self
        if ids is None and offsets is None:  # Each row of the indices is a bag.
            charge_memory(8 * len(indices))
            offsets = np.arange(0, indices.size, indices.shape[1])
            indices = indices.ravel()
            if weights is not None:
                weights = weights.ravel()
        if padding is None:
            return Bags(indices, ids, offsets, weights)
        charge_memory(25 * indices.size)
        indices = on_host(indices)
        ids = ids_from_offsets(on_host(offsets), len(indices)) if ids is None else on_host(ids)
        ids = flat_ids(ids, indices)
        kept = indices.ravel() != padding
        if weights is not None:
            weights = on_host(weights).ravel()[kept]
        return Bags(indices.ravel()[kept], ids[kept], None, weights)


def flat_ids(segment_ids: Array, indices: Array) -> Array:
    """Return an id for every index. Each position along the trailing axes of `indices` gets its own bags."""
    if indices.ndim == 1:
        return segment_ids
    charge_memory(16 * indices.size)
    positions = indices.size // len(indices)
    return (np.multiply(segment_ids, positions, dtype=np.int64)[:, None] + np.arange(positions)).ravel()
