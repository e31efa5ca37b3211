"""The `argmax` and `argmin` kernels, which find the first position of the highest key."""

import math
from functools import lru_cache

import numpy as np

from opserve_kernels._datatypes import INT32, INT64, Array, DType, Shape
from opserve_kernels._memory import empty
from opserve_kernels._native.filling import copy
from opserve_kernels._native.folds import fold_for
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import INT, Compiled, Loop, reads, specialised, stored, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.reduce_loops import column_block, fixed_length
from opserve_kernels._native.runs import ROW_BLOCK, run_folder
from opserve_kernels._native.values import ranking

_STRIP_BYTES = 2048
_TILE = 2048


@specialised
def _row_loop(dtype: DType, largest: bool, length: int) -> Loop:
    fold = fold_for("max" if largest else "min", dtype, dtype)
    top_of = run_folder(fold, dtype)
    key = fold.lift
    lowest = fold.identity
    strip = _STRIP_BYTES // dtype.itemsize
    place = np.int16 if dtype.itemsize < 4 else np.int32

    def search_rows(x: Array, tops: Array, positions: Array, block: int, start: int, stop: int) -> None:
        row, part = divmod(start, tops.shape[1])
        for _ in range(start, stop):
            run = x[row, part * block : (part + 1) * block]
            # A vectorised pass finds the strip with the best key, and only that strip is searched for the position.
            top = lowest
            winner = 0
            for first in range(0, run.size, strip):
                candidate = top_of(run[first : first + strip])
                if candidate > top:
                    top = candidate
                    winner = first
            run = run[winner : winner + strip]
            offset = place(strip)
            for i in range(run.size):  # A vectorised scan of the whole strip is faster than a mispredicted exit.
                offset = min(offset, place(i) if key(run[i]) == top else place(strip))
            tops[row, part] = top
            positions[row, part] = part * block + winner + offset
            part += 1
            if part == tops.shape[1]:
                row = row + 1
                part = 0

    def search_short_rows(x: Array, tops: Array, positions: Array, block: int, start: int, stop: int) -> None:
        rows = x[start:stop].flat
        targets = positions[start:stop].flat
        for row in range(stop - start):
            top = key(rows[row * length])
            winner = np.int32(0)
            for i in range(1, length):
                candidate = key(rows[row * length + i])
                winner = np.int32(i) if candidate > top else winner
                top = max(top, candidate)
            targets[row] = winner

    return Loop(
        search_short_rows if length else search_rows,
        (reads(dtype, 2), writes(fold.state, 2), writes(INT64, 2), INT),
    )


@specialised
def _column_loop(dtype: DType, largest: bool) -> Loop:
    keys, key, _ = ranking(dtype, largest)
    lowest = keys.type(np.iinfo(keys).min)
    key_tile = stack_array(keys, _TILE)
    row_tile = stack_array(INT32, _TILE)

    def search_columns(x: Array, tops: Array, positions: Array, block: int, start: int, stop: int) -> None:
        best = key_tile()
        best_rows = row_tile()
        tiles = (x.shape[2] + _TILE - 1) // _TILE
        for task in range(start, stop):
            rest, tile = divmod(task, tiles)
            outer, part = divmod(rest, tops.shape[1])
            left = tile * _TILE
            right = (tile + 1) * _TILE
            first = part * block
            tile_tops = tops[outer, part, left:right]
            tile_positions = positions[outer, part, left:right]
            for i in range(tile_tops.size):
                best[i] = lowest
                best_rows[i] = 0
            for row in range(min(block, x.shape[1] - first)):
                run = x[outer, first + row, left:right]
                for i in range(run.size):
                    candidate = key(run[i])
                    top = best[i]
                    # Row numbers only increase, so a maximum can replace a masked store, which is slow on many CPUs.
                    best_rows[i] = max(best_rows[i], np.int32(row) if candidate > top else np.int32(0))
                    best[i] = max(top, candidate)
            for i in range(tile_tops.size):
                tile_tops[i] = best[i]
                tile_positions[i] = first + best_rows[i]

    return Loop(search_columns, (reads(dtype, 3), writes(keys, 3), writes(INT64, 3), INT))


@lru_cache(maxsize=1024)
def _plan(
    dtype: DType, largest: bool, outer: int, length: int, inner: int
) -> tuple[Compiled, Shape, Shape, DType, int, int]:
    """Return the loop, its source and target shapes, the key type, the block length and the number of tasks."""
    block = ROW_BLOCK if inner == 1 else 2 * column_block(inner, dtype.itemsize)
    blocks = -(-length // block)
    columns = () if inner == 1 else (inner,)
    loop = _row_loop(dtype, largest, fixed_length(outer, length)) if inner == 1 else _column_loop(dtype, largest)
    tasks = outer * blocks * math.ceil(inner / _TILE)
    return loop, (outer, length, *columns), (outer, blocks, *columns), ranking(dtype, largest).dtype, block, tasks


@specialised
def _pick_loop() -> Loop:
    def pick(positions: Array, winners: Array, start: int, stop: int) -> None:
        for outer in range(start, stop):
            for i in range(winners.shape[1]):
                winners[outer, i] = positions[outer, winners[outer, i], i]

    return Loop(pick, (reads(INT64, 3), writes(INT64, 2)))


def search(largest: bool, out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    if out.dtype != INT64:
        positions = empty(out.shape, INT64)
        search(largest, positions, x, layout)
        copy(out, positions)
        return
    loop, source_shape, shape, keys, block, tasks = _plan(x.dtype, largest, *layout)
    tops = empty(shape, keys)
    positions = out.reshape(shape) if shape[1] == 1 else empty(shape, INT64)
    parallel_for(loop, tasks, x.nbytes, stored(x).reshape(source_shape), tops, positions, block)
    if shape[1] > 1:  # The first block with the top key holds the answer.
        outer, _, inner = layout
        search(True, out, tops, (outer, shape[1], inner))
        parallel_for(_pick_loop(), outer, out.nbytes, positions.reshape(outer, -1, inner), out.reshape(outer, inner))
