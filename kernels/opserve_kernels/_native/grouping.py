"""Sorts rows into groups by id."""

from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import INT64, Array, DType
from opserve_kernels._deferral import about_to_touch
from opserve_kernels._memory import empty
from opserve_kernels._native.board import shared_out
from opserve_kernels._native.jit import INT, Loop, reads, scalar, specialised, writes
from opserve_kernels._native.pool import split

_STRIP = 1024
_SORT_COST = 64  # in passes over the ids
IN_ORDER = np.empty(0, INT64)


class Groups(NamedTuple):
    """Group `g` is rows `order[starts[g]:starts[g + 1]]`, and its result is row `targets[g]`."""

    starts: Array
    targets: Array = IN_ORDER  # empty when there is a group for each row of the result
    order: Array = IN_ORDER  # empty when the rows already lie group by group


@scalar
def groups_within(starts: Array, start: int, stop: int) -> Any:
    """The groups that begin in a range of the work, where each member and each group counts 1, however skewed."""
    first = end = 0
    for bound in (start, stop):
        low, high = 0, starts.size - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if starts[middle] + middle < bound else (low, middle)
        first, end = end, low
    return range(first, end)


@specialised
def _run_loop(dtype: DType) -> Loop:
    def find_starts(ids: Array, starts: Array, fell: Array, start: int, stop: int) -> None:
        """For each id that rises at rows start + 1 to stop, note where it and those that it skips begin."""
        if shared_out(start, stop):
            return
        for first in range(start, stop, _STRIP):
            before, after = ids[first:], ids[first + 1 : min(first + _STRIP, stop) + 1]
            steps = 0
            for i in range(after.size):
                steps |= after[i] - before[i]
            if steps < 0 or fell[0]:
                fell[0] = 1
                return
            at = 0
            for target in range(before[0] + 1, after[-1] + 1):
                while at + 8 < after.size and after[at + 7] < target:
                    at += 8
                ahead = 0
                for i in range(8):  # Counted, since a search would mispredict at each run's end.
                    ahead += after[min(at + i, after.size - 1)] < target
                at += ahead
                starts[target] = first + 1 + at

    return Loop(find_starts, (reads(dtype), writes(INT64), writes(INT64), INT, INT))


@specialised
def _counting_sort_loop(dtype: DType) -> Loop:
    def counting_sort(ids: Array, starts: Array, order: Array) -> None:
        ends = starts[1:]
        for i in range(ids.size):
            ends[np.uint64(ids[i])] += 1
        total = 0
        for target in range(ends.size):
            ends[target], total = total, total + ends[target]
        for i in range(ids.size):
            group = np.uint64(ids[i])
            order[np.uint64(ends[group])] = i
            ends[group] += 1

    return Loop(counting_sort, (reads(dtype), writes(INT64), writes(INT64)))


def _is_sparse(ids: Array, targets: int) -> bool:
    return targets > 8 * ids.size + 1024


def sorted_groups(ids: Array, targets: int) -> Groups | None:
    """The groups of ids in [0, targets) that never fall. None if they do, or if most groups would be empty."""
    if _is_sparse(ids, targets):
        return None
    starts, fell = empty((targets + 1,), INT64), np.zeros(1, INT64)
    split(_run_loop(ids.dtype), ids.size - 1, ids.nbytes, ids, starts, fell)
    if fell[0]:
        return None
    starts[: ids.item(0) + 1], starts[ids.item(-1) + 1 :] = 0, ids.size
    return Groups(starts)


def unsorted_groups(ids: Array, targets: int) -> Groups:
    """The groups of ids in [0, targets), each in its rows' order. The cost follows the ids, however many targets."""
    if _is_sparse(ids, targets):
        about_to_touch(ids.nbytes * _SORT_COST)
        order = np.argsort(ids, kind="stable")
        used, starts = np.unique(ids[order], return_index=True)
        return Groups(np.append(starts, ids.size), used.astype(INT64), order)
    starts, order = np.zeros(targets + 1, INT64), empty(ids.shape, INT64)
    _counting_sort_loop(ids.dtype)(ids, starts, order)
    return Groups(starts, order=order)
