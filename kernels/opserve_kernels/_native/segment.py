"""Segment reductions."""

from functools import partial

import numpy as np

from opserve_kernels._datatypes import FP64, INT64, Array, DType, component
from opserve_kernels._layout import as_rows
from opserve_kernels._native.folds import FP64_TERMS, fold_for, needs_wide_mean, wide_mean
from opserve_kernels._native.groups import Groups, fold_groups, sorted_groups, unsorted_groups
from opserve_kernels._native.jit import INT, Loop, reads, specialised, storage, stored, writes
from opserve_kernels._native.pool import PIECE_BYTES, split

_NARROW = 16  # Rows below this width cost less to scatter than to sort.
_MAX_TABLES = 8


@specialised
def _tally_loop(name: str, dtype: DType, id_type: DType) -> Loop:
    state, _, lift, merge, _, _ = fold_for(name, dtype, dtype)

    def tally(data: Array, ids: Array, tables: Array, counts: Array, start: int, stop: int) -> None:
        for part in range(start, stop):
            first, end = ids.size * part // len(tables), ids.size * (part + 1) // len(tables)
            table, count, rows, part_ids = tables[part], counts[part], data[first:end], ids[first:end]
            for row in range(part_ids.size):
                target = np.uint64(part_ids[row])
                count[target] += 1
                if data.shape[1] == 1:
                    table[target, 0] = merge(table[target, 0], lift(rows[row, 0]))
                else:
                    for i in range(data.shape[1]):
                        table[target, i] = merge(table[target, i], lift(rows[row, i]))

    return Loop(tally, (reads(dtype, 2), reads(id_type), writes(state, 3), writes(INT64, 2), INT, INT))


@specialised
def _total_loop(name: str, dtype: DType) -> Loop:
    state, identity, _, merge, finish, _ = fold_for(name, dtype, dtype)

    zero = storage(dtype).type(0)  # Numba would unify a plain 0 with UINT64 as FP64.

    def total_tables(tables: Array, counts: Array, out: Array) -> None:
        for target in range(out.shape[0]):
            count = 0
            for part in range(len(tables)):
                count += counts[part, target]
            for i in range(out.shape[1]):
                total = identity
                for part in range(len(tables)):
                    total = merge(total, tables[part, target, i])
                out[target, i] = finish(total, count) if count else zero

    return Loop(total_tables, (reads(state, 3), reads(INT64, 2), writes(dtype, 2)))


def _accurate(name: str, dtype: DType, terms: int) -> str:
    return f"compensated_{name}" if dtype == FP64 and name in ("sum", "mean") and terms > FP64_TERMS else name


def _by_tables(name: str, out: Array, data: Array, ids: Array) -> None:
    """Accumulate parts of the rows into tables of states. The number of parts follows the shapes, not the threads."""
    name = _accurate(name, data.dtype, ids.size)
    fold = fold_for(name, data.dtype, data.dtype)
    nbytes = data.nbytes + ids.nbytes
    parts = max(1, min(_MAX_TABLES, nbytes // PIECE_BYTES, ids.size // (8 * len(out))))
    tables, counts = np.full((parts, *out.shape), fold.identity, fold.state), np.zeros((parts, len(out)), INT64)
    split(partial(_tally_loop(name, data.dtype, ids.dtype), stored(data), ids, tables, counts), parts, nbytes)
    _total_loop(name, data.dtype)(tables, counts, stored(out))


def reduce_groups(name: str, out: Array, data: Array, groups: Groups, weights: Array | None = None) -> None:
    if groups.targets.size < len(out):
        out.fill(0)
    if data.dtype == FP64 and groups.starts[-1] > FP64_TERMS:
        name = _accurate(name, FP64, np.diff(groups.starts).max())
    fold_groups(name, out, data, groups, weights)


def _reduce_rows(name: str, out: Array, data: Array, ids: Array) -> None:
    groups = sorted_groups(ids)
    if groups is None and data.shape[1] < _NARROW and len(out) <= ids.size:
        _by_tables(name, out, data, ids)
    else:
        reduce_groups(name, out, data, groups or unsorted_groups(ids, len(out)))


def segment(name: str, out: Array, data: Array, segment_ids: Array) -> None:
    # Complex rows add up as real rows of twice the width.
    out, data = (as_rows(tensor, 1).view(component(data.dtype)) for tensor in (out, data))
    if needs_wide_mean(name, data.dtype):
        counts = np.bincount(segment_ids, minlength=len(out)).repeat(out.shape[1])
        wide_mean(out, lambda fold, target: _reduce_rows(fold, target, data, segment_ids), counts)
    else:
        _reduce_rows(name, out, data, segment_ids)
