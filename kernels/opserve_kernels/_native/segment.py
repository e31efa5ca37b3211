"""Segment reductions."""

from functools import partial

import numpy as np

from opserve_kernels._datatypes import COMPLEX, FLOATS, FP64, INT64, Array, DType, component
from opserve_kernels._layout import as_rows
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.filling import clear, zeroed
from opserve_kernels._native.folds import FP64_TERMS, fold_for, needs_wide_mean, wide_mean
from opserve_kernels._native.grouping import Groups, with_groups
from opserve_kernels._native.groups import fold_groups
from opserve_kernels._native.jit import Loop, reads, specialised, storage, stored, writes
from opserve_kernels._native.pool import PIECE_BYTES, parallel_for

_NARROW = 16  # Rows below this width cost less to scatter than to sort.
_MAX_TABLES = 8


def _needs_counts(name: str, dtype: DType) -> bool:
    """Return whether the fold needs each segment's row count.

    The other folds write 0, as for an empty segment, exactly when the state is still the identity.
    """
    return name.endswith("mean") or (name in ("min", "max") and dtype not in FLOATS)


@specialised
def _tally_loop(name: str, dtype: DType, id_type: DType) -> Loop:
    state, identity, lift, merge, *_ = fold_for(name, dtype, dtype)
    counted = _needs_counts(name, dtype)

    def tally(data: Array, ids: Array, tables: Array, counts: Array, start: int, stop: int) -> None:
        width = data.shape[1]
        for part in range(start, stop):
            first = ids.size * part // len(tables)
            end = ids.size * (part + 1) // len(tables)
            table = tables[part].flat
            rows = data[first:end].flat
            part_ids = ids[first:end]
            for i in range(tables[part].size):
                table[i] = identity
            if counted:
                for row in range(part_ids.size):
                    counts[part, np.uint64(part_ids[row])] += 1
            if width == 1:
                for row in range(part_ids.size):
                    table[part_ids[row]] = merge(table[part_ids[row]], lift(rows[row]))
                continue
            for row in range(part_ids.size):
                at = part_ids[row] * width
                for i in range(width):
                    table[at + i] = merge(table[at + i], lift(rows[row * width + i]))

    return Loop(tally, (reads(dtype, 2), reads(id_type), writes(state, 3), writes(INT64, 2)))


@specialised
def _total_loop(name: str, dtype: DType) -> Loop:
    state, identity, _, merge, finish, *_ = fold_for(name, dtype, dtype)
    counted = _needs_counts(name, dtype)
    zero = storage(dtype).type(0)  # Numba would unify a plain 0 with UINT64 as FP64.

    def total_tables(tables: Array, counts: Array, out: Array, start: int, stop: int) -> None:
        totals = tables[0, start:stop].flat
        results = out[start:stop].flat
        width = out.shape[1]
        for part in range(1, len(tables)):
            states = tables[part, start:stop].flat
            for i in range((stop - start) * width):
                totals[i] = merge(totals[i], states[i])
        if not counted:
            for i in range((stop - start) * width):
                results[i] = finish(totals[i], 1) if totals[i] != identity else zero
            return
        for target in range(stop - start):
            count = 0
            for part in range(len(tables)):
                count += counts[part, start + target]
            for i in range(target * width, (target + 1) * width):
                results[i] = finish(totals[i], count) if count else zero

    return Loop(total_tables, (writes(state, 3), reads(INT64, 2), writes(dtype, 2)))


def _accurate_fold(name: str, dtype: DType, terms: int) -> str:
    """Return the name of the fold to use. A long FP64 sum needs compensation to stay within its error bound."""
    if dtype == FP64 and name in ("sum", "mean") and terms > FP64_TERMS:
        return f"compensated_{name}"
    return name


def _by_tables(name: str, out: Array, data: Array, ids: Array) -> None:
    """Accumulate each part of the rows into its own table of states. The parts depend on shapes, not on threads."""
    name = _accurate_fold(name, data.dtype, ids.size)
    nbytes = data.nbytes + ids.nbytes
    parts = max(1, min(_MAX_TABLES, nbytes // PIECE_BYTES, ids.size // (8 * len(out))))
    tables = empty((parts, *out.shape), fold_for(name, data.dtype, data.dtype).state)
    counted_segments = len(out) if _needs_counts(name, data.dtype) else 0
    counts = zeroed((parts, counted_segments))
    parallel_for(_tally_loop(name, data.dtype, ids.dtype), parts, nbytes, stored(data), ids, tables, counts)
    parallel_for(_total_loop(name, data.dtype), len(out), tables.nbytes, tables, counts, stored(out))


def reduce_groups(name: str, out: Array, data: Array, groups: Groups, weights: Array | None = None) -> None:
    if groups.targets.size:
        clear(out)
    if data.dtype == FP64 and groups.members > FP64_TERMS:
        charge_memory(groups.starts.nbytes)
        name = _accurate_fold(name, FP64, np.diff(groups.starts).max())
    fold_groups(name, out, data, groups, weights)


def _reduce_rows(name: str, out: Array, data: Array, ids: Array) -> None:
    narrow = data.shape[1] < _NARROW and len(out) <= ids.size and out.dtype == data.dtype
    if_unsorted = partial(_by_tables, name, out, data, ids) if narrow else None
    with_groups(ids, len(out), partial(reduce_groups, name, out, data), if_unsorted)


def real_rows(tensor: Array, leading_axes: int) -> Array:
    """Return the tensor as rows. Complex rows become real rows of twice the width, which add up the same way."""
    rows = as_rows(tensor, leading_axes)
    return rows.view(component(rows.dtype)) if rows.dtype in COMPLEX else rows


def segment(name: str, out: Array, data: Array, segment_ids: Array) -> None:
    out = real_rows(out, 1)
    data = real_rows(data, 1)
    if needs_wide_mean(name, data.dtype):
        charge_memory(2 * out.nbytes + 8 * segment_ids.size)
        counts = np.bincount(segment_ids, minlength=len(out)).repeat(out.shape[1])
        wide_mean(out, lambda fold, target: _reduce_rows(fold, target, data, segment_ids), counts)
    else:
        _reduce_rows(name, out, data, segment_ids)
