"""The scatter kernels. Each row gets its updates in index order, on any number of threads."""

from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._datatypes import HALVES, INTEGERS, UINT8, UINT64, Array, DType, component, unsigned_like
from opserve_kernels._layout import as_rows
from opserve_kernels._native.filling import clear, copy
from opserve_kernels._native.gather import FIXED_SIZES, addressed_rows, linear_rows
from opserve_kernels._native.grouping import with_groups
from opserve_kernels._native.groups import fold_groups
from opserve_kernels._native.intrinsics import copy_bytes, stack_array
from opserve_kernels._native.jit import Compiled, Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.values import prefetch_row, prefetch_span, wrapped

_AHEAD = 16
_STRIP = 4096
_CACHED_BYTES = 1 << 22
_SHARED_ROW_BYTES = 64


def _adder(fixed_width: int) -> Compiled:
    def add(target: Array, update: Array) -> None:
        for column in range(fixed_width if fixed_width else target.size):
            target[column] += update[column]

    return inline_jit(add)


@specialised
def _scatter_loop(adds: bool, dtype: DType, index_type: DType, fixed_width: int) -> Loop:
    replace = inline_jit(lambda target, update: copy_bytes(target, update, fixed_width if fixed_width else target.size))
    apply = _adder(fixed_width) if adds else replace
    new_list = stack_array(UINT64, _STRIP)
    ahead = 4 * _AHEAD if fixed_width else _AHEAD
    fixed_bytes = fixed_width * dtype.itemsize

    def scatter_rows(out: Array, rows: Array, updates: Array, low: int, high: int) -> None:
        """Apply the updates to rows in [low, high), which no other thread touches."""
        count = len(out)
        if high - low == count and out.nbytes <= _CACHED_BYTES:
            for i in range(rows.size):
                apply(out[wrapped(rows[i], count)], updates[i])
            return
        targets = new_list()
        sources = new_list()
        for first in range(0, rows.size, _STRIP):
            strip = rows[first : first + _STRIP]
            found = np.uint64(0)
            for i in range(strip.size):  # This loop has no branch, since one would be mispredicted half the time.
                row = wrapped(strip[i], count)
                targets[found] = row
                sources[found] = first + i
                found += np.uint64(row - np.uint64(low) < np.uint64(high - low))
            last: Any = np.int64(found) - 1
            for at in range(last + 1):
                coming = np.uint64(min(at + ahead, last))
                if fixed_width:
                    prefetch_span(out, np.int64(targets[coming]) * fixed_bytes, fixed_bytes)
                else:
                    prefetch_row(out[targets[coming]])
                    prefetch_row(updates[sources[coming]])
                apply(out[targets[at]], updates[sources[at]])

    return Loop(scatter_rows, (writes(dtype, 2), reads(index_type), reads(dtype, 2)))


def _apply(adds: bool, table: Array, rows: Array, updates: Array) -> None:
    width = table.shape[1]
    fixed_widths = (1,) if adds else FIXED_SIZES
    loop = _scatter_loop(adds, table.dtype, rows.dtype, width if width in fixed_widths else 0)
    # Every thread reads all the indices, so threads help only with wide rows or a table too large for the cache.
    shared = width * table.itemsize >= _SHARED_ROW_BYTES or table.nbytes > _CACHED_BYTES
    parallel_for(loop, len(table), 2 * updates.nbytes if shared else 0, table, rows, updates, per_thread=1)


def _add(out: Array, index: Array, updates: Array) -> None:
    if not updates.size:
        return
    table = as_rows(out, index.shape[-1])
    updates = as_rows(updates, index.ndim - 1)
    if out.dtype in HALVES:  # A row's updates must be summed in FP32 before the row is rounded.
        rows = linear_rows(index, out.shape)
        with_groups(rows, len(table), partial(fold_groups, "ordered_fp32_sum", table, updates, onto=True))
        return
    dtype = unsigned_like(out.dtype) if out.dtype in INTEGERS else component(out.dtype)
    _apply(True, table.view(dtype), addressed_rows(index, out.shape), updates.view(dtype))


def scatter_nd_add(out: Array, x: Array, index: Array, updates: Array) -> None:
    if out is not x:
        copy(out, x)
    _add(out, index, updates)


def scatter_nd_update(out: Array, x: Array, index: Array, updates: Array) -> None:
    if out is not x:
        copy(out, x)
    table = as_rows(out, index.shape[-1]).view(UINT8)
    updates = as_rows(updates, index.ndim - 1).view(UINT8)
    _apply(False, table, addressed_rows(index, out.shape), updates)


def scatter_nd(out: Array, index: Array, updates: Array) -> None:
    clear(out)
    _add(out, index, updates)
