"""Simplifies any shape to one of the few layouts that kernels loop over. Both back ends use it."""

import math
from functools import lru_cache
from itertools import groupby

import numpy as np

from opserve_kernels._datatypes import Array, Shape
from opserve_kernels._memory import charge_memory


@lru_cache(maxsize=1024)
def merge_axes(shape: Shape, axes: Shape) -> tuple[Shape, Shape]:
    """Return the shape and axes of an equivalent, simpler reduction, which has at least one reduced axis.

    Axes of size 1 are dropped, and neighbouring axes are merged if both are reduced or both are kept.
    """
    sized = [(axis in axes, size) for axis, size in enumerate(shape) if size != 1]
    runs = [(reduced, math.prod(size for _, size in run)) for reduced, run in groupby(sized, key=lambda item: item[0])]
    if not any(reduced for reduced, _ in runs):
        runs.insert(0, (True, 1))
    return tuple(size for _, size in runs), tuple(axis for axis, (reduced, _) in enumerate(runs) if reduced)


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
