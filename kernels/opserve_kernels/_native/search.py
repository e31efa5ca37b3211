"""`argmax` and `argmin`: the first position of the top key."""

import math
from functools import partial

import numpy as np

from opserve_kernels._datatypes import INT32, INT64, Array, DType
from opserve_kernels._native.folds import fold_for
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import INT, Loop, reads, specialised, stored, writes
from opserve_kernels._native.pool import split
from opserve_kernels._native.reduce import ROW_BLOCK, TILE, column_block, run_folder
from opserve_kernels._native.values import ranking

_STRIP_BYTES = 1024


@specialised
def _row_loop(dtype: DType, largest: bool) -> Loop:
    fold = fold_for("max" if largest else "min", dtype, dtype)
    top_of, key, lowest = run_folder(fold), fold.lift, fold.identity
    strip = _STRIP_BYTES // dtype.itemsize

    def search_rows(x: Array, tops: Array, positions: Array, block: int, start: int, stop: int) -> None:
        row, part = divmod(start, tops.shape[1])
        for _ in range(start, stop):
            run = x[row, part * block : (part + 1) * block]
            # Vectors find the winning strip, and only that one is searched for the position.
            top, winner = lowest, 0
            for first in range(0, run.size, strip):
                candidate = top_of(run[first : first + strip])
                if candidate > top:
                    top, winner = candidate, first
            run = run[winner : winner + strip]
            offset = np.int32(strip)
            for i in range(run.size):
                offset = min(offset, np.int32(i) if key(run[i]) == top else np.int32(strip))
            tops[row, part], positions[row, part] = top, part * block + winner + offset
            part += 1
            if part == tops.shape[1]:
                row, part = row + 1, 0

    return Loop(search_rows, (reads(dtype, 2), writes(fold.state, 2), writes(INT64, 2), INT, INT, INT))


@specialised
def _column_loop(dtype: DType, largest: bool) -> Loop:
    keys, key, _ = ranking(dtype, largest)
    lowest = keys.type(np.iinfo(keys).min)
    key_tile, row_tile = stack_array(keys, TILE), stack_array(INT32, TILE)

    def search_columns(x: Array, tops: Array, positions: Array, block: int, start: int, stop: int) -> None:
        best, best_rows = key_tile(), row_tile()
        tiles = (x.shape[2] + TILE - 1) // TILE
        for task in range(start, stop):
            rest, tile = divmod(task, tiles)
            outer, part = divmod(rest, tops.shape[1])
            left, right, first = tile * TILE, (tile + 1) * TILE, part * block
            tile_tops, tile_positions = tops[outer, part, left:right], positions[outer, part, left:right]
            for i in range(tile_tops.size):
                best[i], best_rows[i] = lowest, 0
            for row in range(min(block, x.shape[1] - first)):
                run = x[outer, first + row, left:right]
                for i in range(run.size):
                    candidate, top = key(run[i]), best[i]
                    # Rows only rise, so a maximum can stand in for a masked store, which is slow on many CPUs.
                    best_rows[i] = max(best_rows[i], np.int32(row) if candidate > top else np.int32(0))
                    best[i] = max(top, candidate)
            for i in range(tile_tops.size):
                tile_tops[i], tile_positions[i] = best[i], first + best_rows[i]

    return Loop(search_columns, (reads(dtype, 3), writes(keys, 3), writes(INT64, 3), INT, INT, INT))


def _search(x: Array, largest: bool, out: Array) -> None:
    """Search [outer, length, inner] along its middle axis, into INT64 [outer, 1, inner]."""
    outer, length, inner = x.shape
    block = ROW_BLOCK if inner == 1 else column_block(inner)
    blocks = -(-length // block)
    tops = np.empty((outer, blocks, inner), ranking(x.dtype, largest).dtype)
    positions = out if blocks == 1 else np.empty(tops.shape, INT64)
    if inner == 1:
        work = partial(_row_loop(x.dtype, largest), stored(x)[..., 0], tops[..., 0], positions[..., 0], block)
    else:
        work = partial(_column_loop(x.dtype, largest), stored(x), tops, positions, block)
    split(work, outer * blocks * math.ceil(inner / TILE), x.nbytes)
    if blocks > 1:
        _search(tops, True, out)
        out[...] = np.take_along_axis(positions, out, axis=1)


def search(largest: bool, out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    positions = out if out.dtype == INT64 else np.empty(out.shape, INT64)
    _search(x.reshape(layout), largest, positions.reshape(layout[0], 1, layout[2]))
    if positions is not out:
        out[...] = positions
