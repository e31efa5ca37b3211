"""Gathers. They move bytes, so a loop depends on the size of a row and not on its datatype."""

from functools import partial

import numpy as np

from opserve_kernels._datatypes import INT64, UINT8, Array, DType, Shape
from opserve_kernels._layout import as_rows
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import INT, Loop, reads, specialised, writes
from opserve_kernels._native.pool import split
from opserve_kernels._native.values import prefetch_row, wrapped

FIXED_SIZES = (1, 2, 4, 8, 16, 32, 64)  # Rows of these sizes are copied without a call.
_AHEAD = 16
_LOOKUP_COST = 16  # What finding a row costs, as the bytes that could stream meanwhile.


@specialised
def _gather_loop(index_type: DType, fixed_size: int) -> Loop:
    def gather_rows(x: Array, indices: Array, out: Array, tables_per_batch: int, start: int, stop: int) -> None:
        """x is [tables, rows, bytes], indices [batches, picks], and out [tables * picks, bytes]."""
        rows, size = x.shape[1], fixed_size or x.shape[2]
        table, pick = divmod(start, indices.shape[1])
        while start < stop:
            source, targets = x[table], out[start:]
            picks = indices[table // tables_per_batch, pick : pick + stop - start]
            for i in range(picks.size):
                if not 0 < fixed_size < 16 and i + _AHEAD < picks.size:
                    prefetch_row(source[wrapped(picks[i + _AHEAD], rows)])
                copy_bytes(targets[i], source[wrapped(picks[i], rows)], size)
            start, table, pick = start + picks.size, table + 1, 0

    return Loop(gather_rows, (reads(UINT8, 3), reads(index_type, 2), writes(UINT8, 2), INT, INT, INT))


@specialised
def _linear_loop(index_type: DType) -> Loop:
    def to_rows(index: Array, sizes: Array, rows: Array, start: int, stop: int) -> None:
        index, rows = index[start:stop], rows[start:stop]
        for i in range(rows.size):
            row = 0
            for axis in range(sizes.size):
                row = row * sizes[axis] + np.int64(wrapped(index[i, axis], sizes[axis]))
            rows[i] = row

    return Loop(to_rows, (reads(index_type, 2), reads(INT64), writes(INT64), INT, INT))


def linear_rows(index: Array, shape: Shape) -> Array:
    """The rows of `as_rows(x, depth)` that the coordinates in `index` address, counted from the front."""
    coordinates = as_rows(index, index.ndim - 1)
    rows = np.empty(len(coordinates), INT64)
    work = partial(_linear_loop(index.dtype), coordinates, np.array(shape[: index.shape[-1]], INT64), rows)
    split(work, rows.size, index.nbytes + rows.nbytes)
    return rows


def addressed_rows(index: Array, shape: Shape) -> Array:
    """Like `linear_rows`, but one coordinate is used as it is, so a row may still be negative."""
    return index.reshape(-1) if index.shape[-1] == 1 else linear_rows(index, shape)


def gather(out: Array, x: Array, indices: Array, layout: tuple[int, int, int, int]) -> None:
    batches, outer, rows, inner = layout
    size = inner * x.itemsize
    tables = x.reshape(batches * outer, rows, inner).view(UINT8)
    targets = out.reshape(-1, inner).view(UINT8)
    loop = _gather_loop(indices.dtype, size if size in FIXED_SIZES else 0)
    work = partial(loop, tables, indices.reshape(batches, -1), targets, outer)
    split(work, len(targets), len(targets) * (2 * size + _LOOKUP_COST))


def gather_nd(out: Array, x: Array, index: Array) -> None:
    table = as_rows(x, index.shape[-1])
    gather(out, table, addressed_rows(index, x.shape), (1, 1, len(table), table.shape[1]))
