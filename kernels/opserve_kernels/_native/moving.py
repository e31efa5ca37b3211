"""The ops that move elements between views with any strides. A loop depends on an element's size, not its type."""

import math

import numpy as np

from opserve_kernels._datatypes import COMPLEX128, INT64, Array, DType, Shape, unsigned_like
from opserve_kernels._native.arithmetic import in_type
from opserve_kernels._native.filling import full
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import INT, Loop, reads, specialised, writes
from opserve_kernels._native.maps import SMALL
from opserve_kernels._native.pool import parallel_for

_TILE_ELEMENTS = 4096
_TILE_SIDE = 32


@specialised
def _tile_loop(dtype: DType) -> Loop:
    size = dtype.itemsize

    def copy_tiles(
        target: Array, source: Array, first: int, axes: Array, height: int, width: int, start: int, stop: int
    ) -> None:
        """Copy tiles of the first two axes. Each axis is its size, the target's stride and the source's stride."""
        across = -(-axes[0, 0] // width)
        down = -(-axes[1, 0] // height)
        to_step = axes[0, 1]
        from_step = axes[0, 2]
        for tile in range(start, stop):
            rest, left = divmod(tile, across)
            rest, top = divmod(rest, down)
            left = left * width
            top = top * height
            to = left * to_step + top * axes[1, 1]
            at = first + left * from_step + top * axes[1, 2]
            for axis in range(2, len(axes)):
                rest, coordinate = divmod(rest, axes[axis, 0])
                to = to + coordinate * axes[axis, 1]
                at = at + coordinate * axes[axis, 2]
            count = min(width, axes[0, 0] - left)
            for _ in range(min(height, axes[1, 0] - top)):
                if to_step == from_step == 1:
                    copy_bytes(target[to:], source[at:], count * size)
                else:
                    for i in range(count):
                        target[np.uint64(to + i * to_step)] = source[np.uint64(at + i * from_step)]
                to = to + axes[1, 1]
                at = at + axes[1, 2]

    return Loop(copy_tiles, (writes(dtype), reads(dtype), INT, reads(INT64, 2), INT, INT))


def _tiling(target: Array, source: Array) -> tuple[list[list[int]], int, int]:
    """Return the merged axes, with a tile's two first, and a tile's height and width."""
    axes: list[list[int]] = []
    for size, *strides in reversed([*zip(target.shape, target.strides, source.strides, strict=True)]):
        to, at = (stride // target.itemsize for stride in strides)
        if axes and [to, at] == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, to, at])
    axes += [[1, 0, 0]] * (2 - len(axes))  # A tile needs two axes.
    nearest = min(axes, key=lambda axis: abs(axis[2]) if axis[2] else math.inf)
    if nearest is not axes[0]:  # A tile must use up the cache lines that it reads, as well as those that it writes.
        axes.remove(nearest)
        axes.insert(1, nearest)
    if axes[0][0] < 8 and axes[1][0] > axes[0][0]:  # Such a short row would cost more to start than to copy.
        axes[:2] = axes[1], axes[0]
        return axes, axes[1][0], _TILE_ELEMENTS // 8
    max_width = _TILE_ELEMENTS if nearest is axes[0] else max(_TILE_SIDE, _TILE_ELEMENTS // axes[1][0] // 4)
    width = min(axes[0][0], max_width)
    return axes, _TILE_ELEMENTS // width, width


def _offset(view: Array, whole: Array) -> int:
    return int(view.ctypes.data - whole.ctypes.data) // whole.itemsize


def _copy_view(out: Array, target: Array, x: Array, source: Array) -> None:
    """Copy `source`, a view of x, to `target`, a view of `out` with the same shape."""
    if target.size <= SMALL:
        target[...] = source
        return
    axes, height, width = _tiling(target, source)
    across = -(-axes[0][0] // width)
    down = -(-axes[1][0] // height)
    tiles = across * down * math.prod(axis[0] for axis in axes[2:])
    unit = COMPLEX128 if out.dtype == COMPLEX128 else unsigned_like(out.dtype)
    flat_target = out.ravel().view(unit)[_offset(target, out) :]
    flat_source = x.ravel().view(unit)
    arguments = flat_target, flat_source, _offset(source, x), np.array(axes, INT64), height, width
    parallel_for(_tile_loop(unit), tiles, target.size * (2 * out.itemsize + 8), *arguments)


def transpose(out: Array, x: Array, perm: Shape) -> None:
    _copy_view(out, out, x, x.transpose(perm))


def slice_of(out: Array, x: Array, ranges: tuple[range, ...]) -> None:
    slices = (slice(each.start, None if each.stop < 0 else each.stop, each.step) for each in ranges)
    _copy_view(out, out, x, x[*slices, ...])


def pad(out: Array, x: Array, before: Shape, element: Array) -> None:
    full(out, element)
    inside = [slice(at, at + size) for at, size in zip(before, x.shape, strict=True)]
    _copy_view(out, out[tuple(inside)] if inside else out, x, x)


def concat(out: Array, x: Array, y: Array, axis: int) -> None:
    for target, given in zip(np.split(out, [x.shape[axis]], axis), (x, y), strict=True):
        part = in_type(out.dtype, given)
        _copy_view(out, target, part, part)
