"""Scatters. Each row takes its updates in index order, on any number of threads."""

from functools import partial

import numpy as np

from opserve_kernels._datatypes import HALVES, INTEGERS, UINT8, Array, DType, component, unsigned_like
from opserve_kernels._layout import as_rows
from opserve_kernels._native.gather import FIXED_SIZES, addressed_rows, linear_rows
from opserve_kernels._native.groups import fold_groups, sorted_groups, unsorted_groups
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import INT, Compiled, Loop, reads, specialised, stored, writes
from opserve_kernels._native.pool import split
from opserve_kernels._native.values import prefetch_row, wrapped

_AHEAD = 16
_SHARED_ROW_BYTES = 64  # Every thread reads all the indices, which only pays for rows this wide.


@specialised
def _add_loop(dtype: DType, index_type: DType) -> Loop:
    def add_rows(out: Array, rows: Array, updates: Array, low: int, high: int) -> None:
        """Apply the updates to rows in [low, high), which no other thread touches."""
        count, width = out.shape
        if width == 1:
            for i in range(rows.size):
                out[wrapped(rows[i], count), 0] += updates[i, 0]
            return
        for i in range(rows.size):
            coming = np.int64(wrapped(rows[min(i + _AHEAD, rows.size - 1)], count))
            if low <= coming < high:
                prefetch_row(out[coming])
            row = np.int64(wrapped(rows[i], count))
            if low <= row < high:
                target, update = out[row], updates[i]
                for column in range(width):
                    target[column] += update[column]

    return Loop(add_rows, (writes(dtype, 2), reads(index_type), reads(dtype, 2), INT, INT))


@specialised
def _replace_loop(index_type: DType, fixed_size: int) -> Loop:
    def replace_rows(out: Array, rows: Array, updates: Array, low: int, high: int) -> None:
        count, size = len(out), fixed_size or out.shape[1]
        for i in range(rows.size):
            coming = np.int64(wrapped(rows[min(i + _AHEAD, rows.size - 1)], count))
            if low <= coming < high:
                prefetch_row(out[coming])
            row = np.int64(wrapped(rows[i], count))
            if low <= row < high:
                copy_bytes(out[row], updates[i], size)

    return Loop(replace_rows, (writes(UINT8, 2), reads(index_type), reads(UINT8, 2), INT, INT))


def _apply(loop: Compiled, table: Array, rows: Array, updates: Array) -> None:
    shared = table[0].nbytes >= _SHARED_ROW_BYTES
    split(partial(loop, table, rows, updates), len(table), 2 * updates.nbytes if shared else 0, per_thread=1)


def _copy(out: Array, x: Array) -> None:
    target, source = out.reshape(-1).view(UINT8), x.reshape(-1).view(UINT8)
    split(lambda start, stop: np.copyto(target[start:stop], source[start:stop]), target.size, 2 * out.nbytes)


def _add(out: Array, index: Array, updates: Array) -> None:
    if not updates.size:
        return
    table, updates = as_rows(out, index.shape[-1]), as_rows(updates, index.ndim - 1)
    if out.dtype in HALVES:  # A row's updates must meet in FP32 before it is rounded.
        rows = linear_rows(index, out.shape)
        groups = sorted_groups(rows) or unsorted_groups(rows, len(table))
        fold_groups("ordered_fp32_sum", table, updates, groups, onto=True)
        return
    rows = addressed_rows(index, out.shape)
    dtype = unsigned_like(out.dtype) if out.dtype in INTEGERS else component(out.dtype)
    _apply(_add_loop(dtype, rows.dtype), table.view(dtype), rows, updates.view(dtype))


def scatter_nd_add(out: Array, x: Array, index: Array, updates: Array) -> None:
    if out is not x:
        _copy(out, x)
    _add(out, index, updates)


def scatter_nd_update(out: Array, x: Array, index: Array, updates: Array) -> None:
    if out is not x:
        _copy(out, x)
    table, rows = as_rows(out, index.shape[-1]).view(UINT8), addressed_rows(index, out.shape)
    loop = _replace_loop(rows.dtype, table.shape[1] if table.shape[1] in FIXED_SIZES else 0)
    _apply(loop, table, rows, as_rows(updates, index.ndim - 1).view(UINT8))


def full(out: Array, element: Array) -> None:
    flat = stored(out).reshape(-1)
    split(lambda start, stop: flat[start:stop].fill(stored(element)), flat.size, flat.nbytes)


def scatter_nd(out: Array, index: Array, updates: Array) -> None:
    full(out, np.zeros((), out.dtype))
    _add(out, index, updates)
