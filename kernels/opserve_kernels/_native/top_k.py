"""The `top_k` kernel. It keeps a heap of the best values, and a vectorised test skips strips with nothing better."""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import INT64, Array, DType
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.gather import gather
from opserve_kernels._native.jit import Loop, inline_jit, reads, specialised, stored, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.values import ranking

_STRIP = 64
_MAX_PARTS = 8
_MIN_PART = 1 << 16


@inline_jit
def sift_down(keys: Array, positions: Array, size: int, at: int, key: Any, position: int) -> None:
    """Put an entry at or below `at`, in a heap whose root is the worst: the lowest key, then the highest position."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        other = min(child + 1, size - 1)
        # Pick the worse child without a branch, which would be mispredicted half the time.
        child += (keys[other] < keys[child]) | ((keys[other] == keys[child]) & (positions[other] > positions[child]))
        if key < keys[child] or (key == keys[child] and position > positions[child]):
            break
        keys[at] = keys[child]
        positions[at] = positions[child]
        at = child
    keys[at] = key
    positions[at] = position


@specialised
def _select_loop(dtype: DType, largest: bool) -> Loop:
    key_type, rank, _ = ranking(dtype, True)  # NaN is the largest value, whichever end is wanted.
    integer = key_type.type
    flip = integer(0) if largest else ~integer(0)
    key = inline_jit(lambda value: integer(rank(value) ^ flip))

    def select(x: Array, all_keys: Array, all_positions: Array, values: Array, start: int, stop: int) -> None:
        """Select the best k of each part of a row. x is [rows, length], and the other arrays are [rows, parts, k]."""
        _, parts, k = values.shape
        for task in range(start, stop):
            row, part = divmod(task, parts)
            first = x.shape[1] * part // parts
            end = x.shape[1] * (part + 1) // parts
            keys = all_keys[row, part]
            positions = all_positions[row, part]
            for i in range(k - 1, -1, -1):
                sift_down(keys, positions, k, i, key(x[row, first + i]), first + i)
            for at in range(first + k, end, _STRIP):
                strip = x[row, at : min(at + _STRIP, end)]
                top = keys[0]
                for i in range(strip.size):
                    top = max(top, key(strip[i]))
                if top > keys[0]:
                    for i in range(strip.size):
                        if key(strip[i]) > keys[0]:
                            sift_down(keys, positions, k, 0, key(strip[i]), at + i)
            for size in range(k - 1, -1, -1):  # The heap gives up its worst entry first, so fill from the back.
                worst = positions[0]
                sift_down(keys, positions, size, 0, keys[size], positions[size])
                positions[size] = worst
                values[row, part, size] = x[row, worst]

    return Loop(select, (reads(dtype, 2), writes(key_type, 3), writes(INT64, 3), writes(dtype, 3)))


def _select(values: Array, positions: Array, x: Array, largest: bool) -> None:
    """Write the best k of each part of each row of x into `values` and `positions`, which are [rows, parts, k]."""
    keys = empty(values.shape, ranking(x.dtype, True).dtype)
    tasks = len(x) * values.shape[1]
    nbytes = x.nbytes + 64 * values.size
    parallel_for(_select_loop(x.dtype, largest), tasks, nbytes, stored(x), keys, positions, stored(values))


def _top_of_rows(values: Array, indices: Array, x: Array, largest: bool) -> None:
    rows, k = values.shape
    parts = min(_MAX_PARTS // rows, x.shape[1] // max(_MIN_PART, 1024 * k))
    if parts < 2:
        _select(values.reshape(rows, 1, k), indices.reshape(rows, 1, k), x, largest)
        return
    # There are too few rows to occupy the threads, so take the best of each part of a row, then the best of those.
    finalists = empty((rows, parts, k), x.dtype)
    positions = empty((rows, parts, k), INT64)
    places = empty((rows, 1, k), INT64)
    _select(finalists, positions, x, largest)
    _select(values.reshape(rows, 1, k), places, finalists.reshape(rows, -1), largest)
    gather(indices, positions, places, (rows, 1, parts * k, 1))


def top_k(values: Array, indices: Array, x: Array, layout: tuple[int, int, int], largest: bool) -> None:
    outer, length, inner = layout
    if inner == 1:
        _top_of_rows(values.reshape(outer, -1), indices.reshape(outer, -1), x.reshape(outer, length), largest)
        return
    charge_memory(x.nbytes + values.nbytes + indices.nbytes)
    rows = np.ascontiguousarray(x.reshape(layout).swapaxes(1, 2)).reshape(-1, length)
    results = [np.empty((len(rows), out.size // len(rows)), out.dtype) for out in (values, indices)]
    _top_of_rows(results[0], results[1], rows, largest)
    for out, result in zip((values, indices), results, strict=True):
        out.reshape(outer, -1, inner)[...] = result.reshape(outer, inner, -1).swapaxes(1, 2)
