"""The gather kernels. They only move bytes, so a loop depends on the size of a row and not on its datatype."""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import BYTES, INT64, UINT8, Array, DType, Shape
from opserve_kernels._layout import as_rows, line_starts
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import INT, Compiled, Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.maps import map_binary
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.values import prefetch_row, wrapped

FIXED_SIZES = (1, 2, 4, 8, 16, 32, 64)  # Rows of these sizes are copied without a function call.
_AHEAD = 16  # The loop prefetches this many rows ahead, or four times as many if the rows are short.
_CACHE_LINE = 64
_CACHED_BYTES = 1 << 21  # A table this small gains nothing from prefetching.
_LOOKUP_COST = 16  # Finding a row takes about as long as copying this many bytes.


@specialised
def _gather_loop(index_type: DType, fixed_size: int) -> Loop:
    def gather_rows(x: Array, indices: Array, out: Array, tables_per_batch: int, start: int, stop: int) -> None:
        """Copy the picked rows. x is [tables, rows, bytes], indices [batches, picks], out [tables * picks, bytes]."""
        rows = x.shape[1]
        size = fixed_size if fixed_size else x.shape[2]
        table, pick = divmod(start, indices.shape[1])
        while start < stop:
            source = x[table]
            targets = out[start:]
            picks = indices[table // tables_per_batch, pick : pick + stop - start]
            ahead = picks[_AHEAD if size > _CACHE_LINE else 4 * _AHEAD :]
            prefetched = ahead.size if source.size > _CACHED_BYTES else 0
            for i in range(prefetched):
                prefetch_row(source[wrapped(ahead[i], rows)][:size])
                copy_bytes(targets[i], source[wrapped(picks[i], rows)], size)
            picks_left = picks[prefetched:]
            targets = targets[prefetched:]
            for i in range(picks_left.size):
                copy_bytes(targets[i], source[wrapped(picks_left[i], rows)], size)
            start = start + picks.size
            table = table + 1
            pick = 0

    return Loop(gather_rows, (reads(UINT8, 3), reads(index_type, 2), writes(UINT8, 2), INT))


@specialised
def _linear_loop(index_type: DType, depth: int) -> Loop:
    def to_rows(index: Array, sizes: Array, rows: Array, start: int, stop: int) -> None:
        index = index[start:stop]
        rows = rows[start:stop]
        for i in range(rows.size):
            row = 0
            for axis in range(depth):
                row = row * sizes[axis] + np.int64(wrapped(index[i, axis], sizes[axis]))
            rows[i] = row

    return Loop(to_rows, (reads(index_type, 2), reads(INT64), writes(INT64)))


def linear_rows(index: Array, shape: Shape) -> Array:
    """Return the non-negative row numbers in `as_rows(x, depth)` that the coordinates in `index` select."""
    coordinates = as_rows(index, index.ndim - 1)
    rows = empty((len(coordinates),), INT64)
    sizes = np.array(shape[: index.shape[-1]], INT64)
    parallel_for(_linear_loop(index.dtype, sizes.size), rows.size, index.nbytes + rows.nbytes, coordinates, sizes, rows)
    return rows


def addressed_rows(index: Array, shape: Shape) -> Array:
    """Return rows as `linear_rows` does, but use single coordinates unchanged, so a row number may be negative."""
    return index.reshape(-1) if index.shape[-1] == 1 else linear_rows(index, shape)


def _gather_text(out: Array, x: Array, indices: Array, layout: tuple[int, int, int, int]) -> None:
    batches, outer, _, inner = layout
    charge_memory(out.nbytes)
    picks = indices.reshape(batches, 1, -1, 1)
    out.reshape(batches, outer, -1, inner)[...] = np.take_along_axis(x.reshape(layout), picks, axis=2)
    charge_memory(sum(map(len, out.flat)))  # The strings are shared here, but a reply holds a copy of each.


def gather(out: Array, x: Array, indices: Array, layout: tuple[int, int, int, int]) -> None:
    if x.dtype == BYTES:
        _gather_text(out, x, indices, layout)
        return
    batches, outer, rows, inner = layout
    size = inner * x.itemsize
    count = out.size // inner
    tables = x.ravel().view(UINT8).reshape(batches * outer, rows, size)
    targets = out.ravel().view(UINT8).reshape(count, size)
    nbytes = count * (2 * size + _LOOKUP_COST)
    loop = _gather_loop(indices.dtype, size if size in FIXED_SIZES else 0)
    parallel_for(loop, count, nbytes, tables, indices.reshape(batches, -1), targets, outer)


def gather_nd(out: Array, x: Array, index: Array) -> None:
    table = as_rows(x, index.shape[-1])
    gather(out, table, addressed_rows(index, x.shape), (1, 1, len(table), table.shape[1]))


def _position_on_line(start_type: DType, index_type: DType) -> Compiled:
    def position(start: Any, index: Any, line: Any) -> Any:
        length = np.int64(line[0])
        pitch = np.int64(line[1])
        return start + np.int64(wrapped(index, length)) * pitch

    return inline_jit(position)


def take_along_axis(out: Array, x: Array, indices: Array, axis: int) -> None:
    starts, pitch = line_starts(x.shape, axis)
    positions = empty(out.shape, INT64)
    map_binary(_position_on_line, positions, starts, indices, (float(x.shape[axis]), float(pitch), 0.0))
    gather(out, x, positions, (1, 1, x.size, 1))
