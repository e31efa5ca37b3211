"""One broadcasting loop for every op on pairs of elements."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numba
import numpy as np

from opserve_kernels._catalogue.axes import broadcast
from opserve_kernels._datatypes import BOOL, INT64, Array, DType, Shape, unsigned_like
from opserve_kernels._native.jit import FLOAT, INT, Loop, reads, specialised, stored, writes
from opserve_kernels._native.pairs import PAIR_STEPS
from opserve_kernels._native.pool import split

_VERDICT_CHUNK = 1 << 18  # Pairs judged between looks for a mismatch; their verdicts stay in cache.


@lru_cache(maxsize=1024)
def _walk(x_shape: Shape, y_shape: Shape) -> tuple[Array, int]:
    """Rows of (size, x's stride, y's stride) for the merged axes, innermost first; and the number of pairs."""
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
    return np.array(axes + [[1, 1, 1]] * (2 - len(axes)), INT64), pairs


@specialised
def _pair_loop(name: str, x_type: DType, y_type: DType, out_type: DType) -> Loop:
    step = PAIR_STEPS[name](x_type, y_type)

    def map_pairs(x: Array, y: Array, axes: Array, tolerance: Any, out: Array, start: int) -> None:
        """Fill `out` with the results from position `start` on."""
        width, x_step, y_step = axes[0, 0], axes[0, 1], axes[0, 2]
        done = 0
        while done < out.size:
            rest, column = divmod(start + done, width)
            rows_left = axes[1, 0] - rest % axes[1, 0]
            x_row = y_row = 0
            for axis in range(1, len(axes)):
                rest, coordinate = divmod(rest, axes[axis, 0])
                x_row, y_row = x_row + coordinate * axes[axis, 1], y_row + coordinate * axes[axis, 2]
            while rows_left and done < out.size:
                run = out[done : done + width - column]
                xs, ys = x[x_row + column * x_step :], y[y_row + column * y_step :]
                if x_step == y_step:
                    for i in range(run.size):
                        run[i] = step(xs[i], ys[i], tolerance)
                elif x_step:
                    fixed_y = ys[0]
                    for i in range(run.size):
                        run[i] = step(xs[i], fixed_y, tolerance)
                else:
                    fixed_x = xs[0]
                    for i in range(run.size):
                        run[i] = step(fixed_x, ys[i], tolerance)
                done, column, rows_left = done + run.size, 0, rows_left - 1
                x_row, y_row = x_row + axes[1, 1], y_row + axes[1, 2]

    tolerance = numba.types.UniTuple(FLOAT, 3)
    return Loop(map_pairs, (reads(x_type), reads(y_type), reads(INT64, 2), tolerance, writes(out_type), INT))


def _bind(
    name: str, x: Array, y: Array, out_type: DType, rtol: float = 0.0, atol: float = 0.0, equal_nan: bool = False
) -> tuple[Callable[[Array, int], None], int]:
    axes, pairs = _walk(x.shape, y.shape)
    loop = _pair_loop(name, x.dtype, y.dtype, out_type)
    return partial(loop, stored(x).ravel(), stored(y).ravel(), axes, (rtol, atol, float(equal_nan))), pairs


def map_pairs(name: str, out: Array, x: Array, y: Array, **tolerance: Any) -> None:
    fill, pairs = _bind(name, x, y, out.dtype, **tolerance)
    flat = stored(out).ravel()
    split(lambda start, stop: fill(flat[start:stop], start), pairs, x.nbytes + y.nbytes + out.nbytes)


def map_swapped(name: str, out: Array, x: Array, y: Array) -> None:
    map_pairs(name, out, y, x)


def every_pair(name: str, out: Array, x: Array, y: Array, **tolerance: Any) -> None:
    """Whether a predicate holds for all pairs, without a full-size result, stopping soon after a mismatch."""
    fill, pairs = _bind(name, x, y, BOOL, **tolerance)
    out.fill(True)

    def judge(start: int, stop: int) -> None:
        scratch = np.empty(min(stop - start, _VERDICT_CHUNK), BOOL)
        while start < stop and out:
            verdicts = scratch[: stop - start]
            fill(stored(verdicts), start)
            if not verdicts.all():
                out.fill(False)
            start += verdicts.size

    split(judge, pairs, pairs * (x.itemsize + y.itemsize))


def logical_not(out: Array, x: Array) -> None:
    map_pairs("logical_xor", out, x, np.array(True))


def bitwise(connective: str, out: Array, x: Array, y: Array) -> None:
    if x.dtype == BOOL:
        map_pairs(f"logical_{connective}", out, x, y)
    else:
        bits = unsigned_like(x.dtype)
        map_pairs(f"bitwise_{connective}", out.view(bits), x.view(bits), y.view(bits))


def bitwise_not(out: Array, x: Array) -> None:
    bitwise("xor", out, x, np.array(-1).astype(x.dtype))


def is_empty(out: Array, x: Array) -> None:
    out.fill(x.size == 0)
