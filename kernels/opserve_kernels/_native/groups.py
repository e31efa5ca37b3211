"""Sorts rows into groups by id, and folds each group. Segment ops and FP16 scatters are built on it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import FP64, INT64, Array, DType
from opserve_kernels._native.folds import fold_for
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import INT, Loop, reads, scalar, specialised, stored, writes
from opserve_kernels._native.pool import split
from opserve_kernels._native.reduce import TILE
from opserve_kernels._native.row_sums import row_sum_loop
from opserve_kernels._native.values import loader, prefetch_row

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
def _group_loop(name: str, dtype: DType, onto: bool, weighted: bool) -> Loop:
    state, identity, lift, merge, finish, _ = fold_for(name, dtype, dtype)
    new_tile, load = stack_array(state, TILE), loader(dtype)
    if not weighted:
        term = scalar(lambda element, weights, member: lift(element))
    elif dtype == FP64:
        term = scalar(lambda element, weights, member: lift(element * weights[member]))
    else:
        term = scalar(lambda element, weights, member: lift(element) * load(weights[member]))

    def fold_groups(
        data: Array, out: Array, starts: Array, targets: Array, order: Array, weights: Array, start: int, stop: int
    ) -> None:
        states = new_tile()
        width = data.shape[1]
        for group in range(start, stop):
            first, end = starts[group], starts[group + 1]
            if width == 1 and not (order.size or onto or weighted):
                total, column = identity, data[first:end]
                for member in range(end - first):
                    total = merge(total, lift(column[member, 0]))
                out[targets[group], 0] = finish(total, end - first)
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
                        states[i] = merge(states[i], term(run[i], weights, member))
                for i in range(target.size):
                    target[i] = finish(states[i], end - first)

    return Loop(fold_groups, (reads(dtype, 2), writes(dtype, 2), *[reads(INT64)] * 3, reads(dtype), INT, INT))


def fold_groups(
    name: str, out: Array, data: Array, groups: Groups, weights: Array | None = None, onto: bool = False
) -> None:
    """Fold each group of rows of `data` into its row of `out`, or `onto` what that row holds.

    `weights` has one for each member, in the groups' order.
    """
    weighted = weights is not None
    loop = row_sum_loop(name, data.dtype, data.shape[1], weighted) or _group_loop(name, data.dtype, onto, weighted)
    work = partial(loop, stored(data), stored(out), *groups, stored(data[0] if weights is None else weights))
    members = int(groups.starts[-1])
    # Pieces hold equal numbers of rows, however skewed the groups.
    split(lambda start, stop: work(*groups.starts.searchsorted((start, stop))), members, members * data[0].nbytes)
