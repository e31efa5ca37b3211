"""Sorts rows into groups by id, and folds each group. Segment ops and FP16 scatters are built on it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import INT64, Array, DType
from opserve_kernels._native.folds import fold_for
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import INT, Loop, reads, specialised, stored, writes
from opserve_kernels._native.pool import split
from opserve_kernels._native.reduce import TILE, run_folder
from opserve_kernels._native.values import prefetch_row

_AHEAD = 16  # How many rows ahead to prefetch.
_STRIP = 1024
_IN_ORDER = np.empty(0, INT64)


class Groups(NamedTuple):
    """Group `g` is rows `order[starts[g]:starts[g + 1]]`, and its result is row `targets[g]`. None is empty."""

    starts: Array
    targets: Array
    order: Array = _IN_ORDER  # empty when the rows already lie group by group


@specialised
def _sorted_loop(dtype: DType) -> Loop:
    def count_runs(ids: Array) -> Any:
        runs = 1
        for first in range(0, ids.size - 1, _STRIP):
            before, after = ids[first:], ids[first + 1 : first + 1 + _STRIP]
            falls = False
            for i in range(after.size):
                falls |= after[i] < before[i]
                runs += after[i] != before[i]
            if falls:
                return 0
        return runs

    return Loop(count_runs, (reads(dtype),))


@specialised
def _run_loop(dtype: DType) -> Loop:
    def find_runs(ids: Array, starts: Array) -> None:
        run, previous = np.uint64(0), ids[0]
        for i in range(ids.size):  # Without a branch: each row overwrites the end of its run.
            run += np.uint64(ids[i] != previous)
            starts[run + np.uint64(1)], previous = i + 1, ids[i]

    return Loop(find_runs, (reads(dtype), writes(INT64)))


@specialised
def _counting_sort_loop(dtype: DType) -> Loop:
    def counting_sort(ids: Array, ends: Array, order: Array) -> None:
        for i in range(ids.size):
            ends[ids[i]] += 1
        total = 0
        for target in range(ends.size):
            ends[target], total = total, total + ends[target]
        for i in range(ids.size):
            order[ends[ids[i]]] = i
            ends[ids[i]] += 1

    return Loop(counting_sort, (reads(dtype), writes(INT64), writes(INT64)))


def sorted_groups(ids: Array) -> Groups | None:
    """The groups of ids that never fall; None if they do."""
    runs = _sorted_loop(ids.dtype)(ids)
    if not runs:
        return None
    starts = np.zeros(runs + 1, INT64)
    _run_loop(ids.dtype)(ids, starts)
    return Groups(starts, ids[starts[:-1]].astype(INT64, copy=False))


def unsorted_groups(ids: Array, targets: int) -> Groups:
    """The groups of ids in [0, targets), each in its rows' order. The cost follows the ids, however many targets."""
    if targets > 8 * ids.size:
        order = np.argsort(ids, kind="stable")
        groups = sorted_groups(ids[order])
        assert groups is not None
        return groups._replace(order=order)
    ends, order = np.zeros(targets + 1, INT64), np.empty(ids.size, INT64)
    _counting_sort_loop(ids.dtype)(ids, ends[1:], order)
    used = np.flatnonzero(ends[1:] != ends[:-1])
    return Groups(np.append(ends[used], ids.size), used, order)


@specialised
def _group_loop(name: str, dtype: DType, onto: bool) -> Loop:
    fold = fold_for(name, dtype, dtype)
    state, identity, lift, merge, finish, _ = fold
    fold_run, new_tile = run_folder(fold), stack_array(state, TILE)

    def fold_groups(
        data: Array, flat: Array, out: Array, starts: Array, targets: Array, order: Array, start: int, stop: int
    ) -> None:
        states = new_tile()
        width = data.shape[1]
        for group in range(start, stop):
            first, end = starts[group], starts[group + 1]
            if width == 1 and not order.size and not onto:
                out[targets[group], 0] = finish(fold_run(flat[first:end]), end - first)
                continue
            for left in range(0, width, TILE):
                target = out[targets[group], left : left + TILE]
                for i in range(target.size):
                    states[i] = lift(target[i]) if onto else identity
                for member in range(first, end):
                    row = member
                    if order.size:
                        row = order[member]
                        prefetch_row(data[order[min(member + _AHEAD, order.size - 1)], left:])
                    run = data[row, left:]
                    for i in range(target.size):
                        states[i] = merge(states[i], lift(run[i]))
                for i in range(target.size):
                    target[i] = finish(states[i], end - first)

    return Loop(fold_groups, (reads(dtype, 2), reads(dtype), writes(dtype, 2), *[reads(INT64)] * 3, INT, INT))


def fold_groups(name: str, out: Array, data: Array, groups: Groups, onto: bool = False) -> None:
    """Fold each group of rows of `data` into its row of `out`, or `onto` what that row holds."""
    work = partial(_group_loop(name, data.dtype, onto), stored(data), stored(data).ravel(), stored(out), *groups)
    members = int(groups.starts[-1])
    # Pieces hold equal numbers of rows, however skewed the groups.
    split(lambda start, stop: work(*groups.starts.searchsorted((start, stop))), members, members * data.strides[0])
