"""One broadcasting loop for every op on pairs of elements."""

from functools import lru_cache
from typing import Any

import numba
import numpy as np

from opserve_kernels._catalogue.axes import broadcast
from opserve_kernels._datatypes import BOOL, INT64, UINT8, Array, DType, Shape
from opserve_kernels._native.filling import full
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import FLOAT, INT, Loop, inline_jit, reads, specialised, stored, writes
from opserve_kernels._native.job_state import shared_out
from opserve_kernels._native.pairs import PAIR_STEPS
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.tracing import scratch

_DECIDING_STRIP = 1 << 14  # Pairs judged between looks for a mismatch.
_SHORT_ROW, _LONG_ROW = 64, 1024
_TRUE = np.array(True)


@lru_cache(maxsize=1024)
def _walk(x_shape: Shape, y_shape: Shape) -> tuple[Array, int, int, int]:
    """Rows of (size, x's stride, y's stride) for the merged axes, innermost first, and the number of pairs.

    Then how often to repeat x and y first: one short row, repeated, fills vectors.
    """
    shape = broadcast(x_shape, y_shape)
    axes: list[list[int]] = []
    x_stride = y_stride = pairs = 1
    for back in range(1, len(shape) + 1):
        size = shape[-back]
        if size == 1:
            continue
        x_moves, y_moves = (back <= len(given) and given[-back] != 1 for given in (x_shape, y_shape))
        if axes and (axes[-1][1] != 0, axes[-1][2] != 0) == (x_moves, y_moves):
            axes[-1][0] *= size
        else:
            axes.append([size, x_stride * x_moves, y_stride * y_moves])
        x_stride, y_stride, pairs = x_stride * size**x_moves, y_stride * size**y_moves, pairs * size
    if len(axes) == 2 and axes[0][1:] == [1, 1] and axes[0][0] < _SHORT_ROW and pairs >= 8 * _LONG_ROW:
        repeats, (rows, x_moves_on, y_moves_on) = _LONG_ROW // axes[0][0], axes[1]
        axes = [[axes[0][0] * repeats, 1, 1], [-(-rows // repeats), x_moves_on * repeats, y_moves_on * repeats]]
        return np.array(axes, INT64), pairs, 1 if x_moves_on else repeats, 1 if y_moves_on else repeats
    return np.array(axes + [[1, 1, 1]] * (2 - len(axes)), INT64), pairs, 1, 1


@specialised
def _pair_loop(name: str, x_type: DType, y_type: DType, out_type: DType, conjunction: bool) -> Loop:
    """With `conjunction`, `out` is one BOOL, which starts true, and which any pair may make false."""
    step = PAIR_STEPS[name](x_type, y_type)

    @inline_jit
    def emit(run: Array, i: int, result: Any, failures: Any) -> Any:
        if conjunction:
            return failures | (not result)
        run[i] = result
        return False

    def map_pairs(x: Array, y: Array, axes: Array, tolerance: Any, out: Array, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        width, x_step, y_step = axes[0, 0], axes[0, 1], axes[0, 2]
        while start < stop:
            rest, column = divmod(start, width)
            rows_left = axes[1, 0] - rest % axes[1, 0]
            x_row = y_row = 0
            for axis in range(1, len(axes)):
                rest, coordinate = divmod(rest, axes[axis, 0])
                x_row, y_row = x_row + coordinate * axes[axis, 1], y_row + coordinate * axes[axis, 2]
            while rows_left and start < stop:
                count = min(width - column, stop - start, _DECIDING_STRIP if conjunction else width)
                run, failures = out[0 if conjunction else start :], False
                xs, ys = x[x_row + column * x_step :], y[y_row + column * y_step :]
                if x_step == y_step:
                    for i in range(count):
                        failures = emit(run, i, step(xs[i], ys[i], tolerance), failures)
                elif x_step:
                    fixed_y = ys[0]
                    for i in range(count):
                        failures = emit(run, i, step(xs[i], fixed_y, tolerance), failures)
                else:
                    fixed_x = xs[0]
                    for i in range(count):
                        failures = emit(run, i, step(fixed_x, ys[i], tolerance), failures)
                if conjunction and (failures or not out[0]):
                    out[0] = False
                    return
                start, column = start + count, column + count
                if column == width:
                    column, rows_left, x_row, y_row = 0, rows_left - 1, x_row + axes[1, 1], y_row + axes[1, 2]

    tolerance = numba.types.UniTuple(FLOAT, 3)
    return Loop(map_pairs, (reads(x_type), reads(y_type), reads(INT64, 2), tolerance, writes(out_type), INT, INT))


@specialised
def _repeat_loop() -> Loop:
    def repeat_row(copies: Array, row: Array, start: int, stop: int) -> None:
        if not shared_out(start, stop):
            for at in range(start, stop):
                copy_bytes(copies[at], row, row.size)

    return Loop(repeat_row, (writes(UINT8, 2), reads(UINT8), INT, INT))


def _repeated(row: Array, times: int) -> Array:
    if times == 1:
        return row
    copies = scratch((times, row.size), row.dtype)
    parallel_for(_repeat_loop(), times, 0, copies.view(UINT8), row.view(UINT8))
    return copies.ravel()


def map_pairs(
    name: str,
    out: Array,
    x: Array,
    y: Array,
    rtol: float = 0.0,
    atol: float = 0.0,
    equal_nan: bool = False,
    conjunction: bool = False,
) -> None:
    axes, pairs, x_repeats, y_repeats = _walk(x.shape, y.shape)
    loop, nbytes = _pair_loop(name, x.dtype, y.dtype, out.dtype, conjunction), pairs * max(x.itemsize, y.itemsize)
    x, y = _repeated(stored(x).ravel(), x_repeats), _repeated(stored(y).ravel(), y_repeats)
    parallel_for(loop, pairs, nbytes, x, y, axes, (rtol, atol, float(equal_nan)), stored(out).ravel())


def map_swapped(name: str, out: Array, x: Array, y: Array) -> None:
    map_pairs(name, out, y, x)


def every_pair(name: str, out: Array, x: Array, y: Array, **tolerance: Any) -> None:
    """Whether a predicate holds for all pairs, without a full-size result, stopping soon after a mismatch."""
    full(out, _TRUE)
    map_pairs(name, out, x, y, **tolerance, conjunction=True)


def logical_not(out: Array, x: Array) -> None:
    map_pairs("logical_xor", out, x, _TRUE)


def bitwise(connective: str, out: Array, x: Array, y: Array) -> None:
    map_pairs(("logical_" if x.dtype == BOOL else "bitwise_") + connective, out, x, y)


def bitwise_not(out: Array, x: Array) -> None:
    bitwise("xor", out, x, np.array(-1).astype(x.dtype))


def is_empty(out: Array, x: Array) -> None:
    full(out, np.array(x.size == 0))
