"""Works out how a kernel's threads map to a tensor's elements. It goes by shapes alone, never by the GPU's model.

So the order of a float sum, and with it the result's bits, are the same on every run.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opserve_kernels._cuda.programs import PACK_BYTES
from opserve_kernels._datatypes import Shape
from opserve_kernels._placement import DeviceTensor

BUSY_THREADS = 1 << 19  # This many threads fill the largest GPU about twice.
_FEW_AXES = 4
_MAX_AXES = 32


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def clamp(value: int, low: int, high: int) -> int:
    """Limit a value. Where the limits cross, `low` wins."""
    return max(min(value, high), low)


def power_of_two(most: int) -> int:
    """Return the largest power of two that is not above `most`, or 1."""
    return 1 << (max(most, 1).bit_length() - 1)


def pack_length(tensor: DeviceTensor, width: int) -> int:
    """Return how many elements a thread loads at once from rows of this width: a whole pack of them, or else one."""
    length = PACK_BYTES // tensor.itemsize
    return 1 if width % length else length


def strides_of(shape: Shape, rank: int = 0) -> Shape:
    """Return a contiguous tensor's strides in elements, as it broadcasts to `rank` axes."""
    strides = [0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return (*[0] * (rank - len(shape)), *strides)


def merged_axes(shape: Shape, *strides: Shape) -> list[list[int]]:
    """Return the fewest axes that visit the same elements, from the innermost. Each has its size, then its strides."""
    axes: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if size == 1:
            continue
        if axes and steps == [axes[-1][0] * inner for inner in axes[-1][1:]]:
            axes[-1][0] *= size
        else:
            axes.append([size, *steps])
    if not axes:  # A single element still needs one axis.
        axes.append([1] * (1 + len(strides)))
    return axes


def capacity_for(rank: int) -> int:
    """Return a template's AXES. There are two choices only, so that few kernels are compiled."""
    return _FEW_AXES if rank <= _FEW_AXES else _MAX_AXES


def padded(sizes: Shape) -> Shape:
    """Return sizes as an array of `capacity_for` elements."""
    return (*sizes, *[0] * (capacity_for(len(sizes)) - len(sizes)))


def layout_fields(axes: Sequence[Sequence[int]], capacity: int) -> tuple[Any, ...]:
    """Return the fields of a `Layout`."""
    return len(axes), axes, [0] * (len(axes[0]) * (capacity - len(axes)))


class Indices(NamedTuple):
    """The fields of `Indices`. Without a tensor, each position stands for itself."""

    tensor: DeviceTensor | None = None
    itemsize: int = 0


def as_indices(tensor: DeviceTensor | None) -> Indices:
    return Indices() if tensor is None else Indices(tensor, tensor.itemsize)
