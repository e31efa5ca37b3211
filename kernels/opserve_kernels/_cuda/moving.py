"""The ops that move elements by their positions alone, or make them from parameters."""

import math
from collections.abc import Sequence

import numpy as np

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import capacity_for, ceil_div, layout_fields, merged_axes, padded, strides_of
from opserve_kernels._cuda.maps import Step, View, bits, converted, map_elements, map_views, whole
from opserve_kernels._cuda.programs import BLOCK, C_TYPES
from opserve_kernels._cuda.scan import running_counts
from opserve_kernels._datatypes import BOOL, FLOATS, INT64, Array, Shape
from opserve_kernels._placement import DeviceTensor

_COPY = Step("Copy")
_TILE_SIDE = 64
_MIN_TILED_SIDE = 16  # With a shorter side, most of a tile's threads would be idle.


def paste(out: DeviceTensor, x: DeviceTensor, corner: Sequence[int]) -> None:
    """Copy x into the part of `out` that starts at these coordinates."""
    strides = strides_of(out.shape)
    offset = sum(start * stride for start, stride in zip(corner, strides, strict=True))
    map_views(_COPY, x.shape, View(bits(out), strides, offset), whole(bits(converted(x, out.dtype)), x.ndim))


def full(out: DeviceTensor, element: Array) -> None:
    map_elements(_COPY, bits(out), bits(card_of(out).operand(element)))


def concat(out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, axis: int) -> None:
    corner = [0] * out.ndim
    paste(out, x, corner)
    corner[axis] = x.shape[axis]
    paste(out, y, corner)


def pad(out: DeviceTensor, x: DeviceTensor, before: Shape, element: Array) -> None:
    full(out, element)
    paste(out, x, before)


def slice_of(out: DeviceTensor, x: DeviceTensor, ranges: Sequence[range]) -> None:
    pairs = list(zip(ranges, strides_of(x.shape), strict=True))
    strides = tuple(taken.step * stride for taken, stride in pairs)
    offset = sum(taken.start * stride for taken, stride in pairs)
    map_views(_COPY, out.shape, whole(bits(out), out.ndim), View(bits(x), strides, offset))


def transpose(out: DeviceTensor, x: DeviceTensor, perm: Shape) -> None:
    x_strides = strides_of(x.shape)
    strides = tuple(x_strides[axis] for axis in perm)
    (rows, _, x_row_stride), *others = merged_axes(out.shape, strides_of(out.shape), strides)
    contiguous = next((axis for axis in others if axis[2] == 1), None)
    if contiguous is None or min(rows, contiguous[0]) < _MIN_TILED_SIDE:
        map_views(_COPY, out.shape, whole(bits(out), out.ndim), View(bits(x), strides))
        return
    columns, out_column_stride, _ = contiguous
    matrices = [axis for axis in others if axis is not contiguous]
    if not matrices:
        matrices = [[1, 0, 0]]
    capacity = capacity_for(len(matrices))
    tiles = math.prod(axis[0] for axis in matrices) * ceil_div(rows, _TILE_SIDE) * ceil_div(columns, _TILE_SIDE)
    card_of(out).launch(
        "move.cu",
        f"Transpose<{x.itemsize}, {capacity}>",
        tiles * BLOCK,
        *(out, x, rows, columns, x_row_stride, out_column_stride, layout_fields(matrices, capacity)),
    )


def shape_of(out: DeviceTensor, x: DeviceTensor) -> None:
    card = card_of(out)
    card.copy(out, card.operand(np.array(x.shape, INT64)))


def arange(out: DeviceTensor, start: float, step: float) -> None:
    kernel = f"Arange<{C_TYPES[out.dtype]}, {'double' if out.dtype in FLOATS else 'u64'}>"
    card_of(out).launch("move.cu", kernel, out.size, out, out.size, start, step)


def nonzero(out: DeviceTensor, x: DeviceTensor) -> None:
    flags = converted(x, BOOL)
    kernel = f"WriteCoordinates<{capacity_for(x.ndim)}>"
    ends = running_counts(flags)
    card_of(out).launch("move.cu", kernel, x.size, out, flags, ends, x.size, len(out), x.ndim, padded(x.shape))
