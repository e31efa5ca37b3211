"""The loops of elementwise ops, for one operand or for two or three that broadcast. An op plugs in its step.

A step works on stored elements, and is made for some datatypes by a module-level function, or a `partial` of one.
"""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numba
import numpy as np

from opserve_kernels._catalogue.axes import broadcast
from opserve_kernels._datatypes import INT64, Array, DType, Shape
from opserve_kernels._native.intrinsics import prefetch_ahead, stack_array, use_widest_vectors
from opserve_kernels._native.jit import FLOAT, Compiled, Loop, inline_jit, reads, specialised, storage, stored, writes
from opserve_kernels._native.pool import parallel_for

UnaryStep: TypeAlias = Callable[[DType, DType], Compiled]  # It builds `step(x)` for the types of x and the result.
BinaryStep: TypeAlias = Callable[[DType, DType], Compiled]  # It builds `step(x, y, numbers)` for the types of x and y.
TernaryStep: TypeAlias = Callable[[DType, DType, DType], Compiled]  # It builds `step(x, y, z)` for their types.

SMALL = 4096  # NumPy handles this many elements in less time than a loop takes to start, and needs no compiling.
_EARLY_EXIT_STRIP = 1 << 14  # A conjunction compares this many pairs between checks for an early exit.
_STRIP_BYTES = 512
_SHORT_ROW = 64
_LONG_ROW = 1024


@specialised
def _unary_loop(make_step: UnaryStep, x_type: DType, out_type: DType) -> Loop:
    step = make_step(x_type, out_type)
    strip = _STRIP_BYTES // max(x_type.itemsize, out_type.itemsize)

    def map_elements(x: Array, out: Array, start: int, stop: int) -> None:
        use_widest_vectors()
        for first in range(start, stop, strip):
            last = min(first + strip, stop)
            elements = x[first:last]  # Indexing from 0 avoids Numba's negative-index test.
            results = out[first:last]
            prefetch_ahead(elements, 4 * strip)
            for i in range(elements.size):
                results[i] = step(elements[i])

    return Loop(map_elements, (reads(x_type), writes(out_type)))


def map_unary(make_step: UnaryStep, out: Array, x: Array) -> None:
    """Fill `out` with the step's result for each element of `x`."""
    loop = _unary_loop(make_step, x.dtype, out.dtype)
    parallel_for(loop, out.size, x.nbytes + out.nbytes, stored(x).ravel(), stored(out).ravel())


def _merged_axes(*shapes: Shape) -> list[list[int]]:
    """Return the axes of a broadcast, innermost first. Each is its size, and then the stride of each operand."""
    shape = reduce(broadcast, shapes)
    strides = [1] * len(shapes)
    axes: list[list[int]] = []
    for back in range(1, len(shape) + 1):
        size = shape[-back]
        if size == 1:
            continue
        moves = [back <= len(given) and given[-back] != 1 for given in shapes]
        if axes and [stride != 0 for stride in axes[-1][1:]] == moves:
            axes[-1][0] *= size
        else:
            axis_strides = [stride if is_moving else 0 for stride, is_moving in zip(strides, moves, strict=True)]
            axes.append([size, *axis_strides])
        strides = [stride * size if is_moving else stride for stride, is_moving in zip(strides, moves, strict=True)]
    return axes


@lru_cache(maxsize=1024)
def _plan_broadcast(x_shape: Shape, y_shape: Shape) -> tuple[Array, int, int, int]:
    """Plan a broadcast. Return the merged axes, the number of pairs, and how many times to repeat x and y first.

    A single short row is repeated to fill SIMD vectors.
    """
    axes = _merged_axes(x_shape, y_shape)
    pairs = math.prod(axis[0] for axis in axes)
    if len(axes) == 2 and axes[0][1:] == [1, 1] and axes[0][0] < _SHORT_ROW and pairs >= 8 * _LONG_ROW:
        repeats = _LONG_ROW // axes[0][0]
        rows, x_stride, y_stride = axes[1]
        axes = [[axes[0][0] * repeats, 1, 1], [-(-rows // repeats), x_stride * repeats, y_stride * repeats]]
        x_repeats = 1 if x_stride else repeats
        y_repeats = 1 if y_stride else repeats
        return np.array(axes, INT64), pairs, x_repeats, y_repeats
    while len(axes) < 2:
        axes.append([1, 1, 1])
    return np.array(axes, INT64), pairs, 1, 1


@specialised
def _binary_loop(make_step: BinaryStep, x_type: DType, y_type: DType, out_type: DType, conjunction: bool) -> Loop:
    """Build the loop over pairs. With `conjunction`, `out` is one BOOL that starts true and any pair may make false."""
    step = make_step(x_type, y_type)

    @inline_jit
    def emit(run: Array, i: int, result: Any, failures: Any) -> Any:
        if conjunction:
            return failures | (not result)
        run[i] = result
        return False

    def map_pairs(x: Array, y: Array, axes: Array, numbers: Any, out: Array, start: int, stop: int) -> None:
        width = axes[0, 0]
        x_step = axes[0, 1]
        y_step = axes[0, 2]
        while start < stop:
            rest, column = divmod(start, width)
            rows_left = axes[1, 0] - rest % axes[1, 0]
            x_row = y_row = 0
            for axis in range(1, len(axes)):
                rest, coordinate = divmod(rest, axes[axis, 0])
                x_row = x_row + coordinate * axes[axis, 1]
                y_row = y_row + coordinate * axes[axis, 2]
            while rows_left and start < stop:
                count = min(width - column, stop - start, _EARLY_EXIT_STRIP if conjunction else width)
                run = out[0 if conjunction else start :]
                failures = False
                xs = x[x_row + column * x_step :]
                ys = y[y_row + column * y_step :]
                if x_step == y_step:
                    for i in range(count):
                        failures = emit(run, i, step(xs[i], ys[i], numbers), failures)
                elif x_step:
                    fixed_y = ys[0]
                    for i in range(count):
                        failures = emit(run, i, step(xs[i], fixed_y, numbers), failures)
                else:
                    fixed_x = xs[0]
                    for i in range(count):
                        failures = emit(run, i, step(fixed_x, ys[i], numbers), failures)
                if conjunction and (failures or not out[0]):
                    out[0] = False
                    return
                start = start + count
                column = column + count
                if column == width:
                    column = 0
                    rows_left = rows_left - 1
                    x_row = x_row + axes[1, 1]
                    y_row = y_row + axes[1, 2]

    return Loop(
        map_pairs, (reads(x_type), reads(y_type), reads(INT64, 2), numba.types.UniTuple(FLOAT, 3), writes(out_type))
    )


def _repeated(operand: Array, times: int) -> Array:
    row = stored(operand).ravel()
    return row if times == 1 else row[None].repeat(times, axis=0).ravel()


def map_binary(
    make_step: BinaryStep,
    out: Array,
    x: Array,
    y: Array,
    numbers: tuple[float, float, float] = (0.0, 0.0, 0.0),
    conjunction: bool = False,
) -> None:
    """Fill `out` with the step's result for each pair of elements. The step also gets `numbers`, its op's parameters.

    With `conjunction`, `out` is one BOOL that says whether the step holds for all pairs.
    """
    axes, pairs, x_repeats, y_repeats = _plan_broadcast(x.shape, y.shape)
    loop = _binary_loop(make_step, x.dtype, y.dtype, out.dtype, conjunction)
    nbytes = pairs * max(x.itemsize, y.itemsize, out.itemsize)
    if conjunction:
        out[...] = True
    x = _repeated(x, x_repeats)
    y = _repeated(y, y_repeats)
    parallel_for(loop, pairs, nbytes, x, y, axes, numbers, stored(out).ravel())


@inline_jit
def _moves(operand: Array, at: int, stride: int, tile: Array) -> bool:
    """Return whether an operand moves along a row. If not, repeat its element in `tile`, so one loop serves all."""
    if operand.size > 1 and not stride:
        for i in range(tile.size):
            tile[i] = operand[at]
    return stride != 0


@specialised
def _ternary_loop(make_step: TernaryStep, x_type: DType, y_type: DType, z_type: DType, out_type: DType) -> Loop:
    step = make_step(x_type, y_type, z_type)
    new_x_tile = stack_array(storage(x_type), _LONG_ROW)
    new_y_tile = stack_array(storage(y_type), _LONG_ROW)
    new_z_tile = stack_array(storage(z_type), _LONG_ROW)

    def map_triples(x: Array, y: Array, z: Array, axes: Array, out: Array, start: int, stop: int) -> None:
        x_tile = new_x_tile()
        y_tile = new_y_tile()
        z_tile = new_z_tile()
        for i in range(min(stop - start, _LONG_ROW)):
            x_tile[i] = x[0]
            y_tile[i] = y[0]
            z_tile[i] = z[0]
        while start < stop:
            rest = start
            x_at = 0
            y_at = 0
            z_at = 0
            for axis in range(len(axes)):
                rest, at = divmod(rest, axes[axis, 0])
                x_at = x_at + at * axes[axis, 1]
                y_at = y_at + at * axes[axis, 2]
                z_at = z_at + at * axes[axis, 3]
            count = min(axes[0, 0] - start % axes[0, 0], stop - start, _LONG_ROW)
            run = out[start:]
            xs = x[x_at:] if _moves(x, x_at, axes[0, 1], x_tile[:count]) else x_tile
            ys = y[y_at:] if _moves(y, y_at, axes[0, 2], y_tile[:count]) else y_tile
            zs = z[z_at:] if _moves(z, z_at, axes[0, 3], z_tile[:count]) else z_tile
            for i in range(count):
                run[i] = step(xs[i], ys[i], zs[i])
            start += count

    return Loop(map_triples, (reads(x_type), reads(y_type), reads(z_type), reads(INT64, 2), writes(out_type)))


def map_ternary(make_step: TernaryStep, out: Array, x: Array, y: Array, z: Array) -> None:
    """Fill `out` with the step's result for each three elements."""
    axes = _merged_axes(x.shape, y.shape, z.shape)
    if not axes:
        axes = [[1, 1, 1, 1]]
    loop = _ternary_loop(make_step, x.dtype, y.dtype, z.dtype, out.dtype)
    operands = [stored(each).ravel() for each in (x, y, z)]
    parallel_for(loop, out.size, 2 * out.nbytes, *operands, np.array(axes, INT64), stored(out).ravel())
