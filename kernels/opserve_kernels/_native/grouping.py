"""Sorts rows into groups by id."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import INT64, Array, DType
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.filling import zeroed
from opserve_kernels._native.jit import Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.pool import parallel_for

_STRIP = 1024
_SORT_BYTES = 64  # A sort takes this many bytes of temporaries for each id.
IN_ORDER = np.empty(0, INT64)


class Groups(NamedTuple):
    """Rows in groups. Group `g` has rows `order[starts[g]:starts[g + 1]]`, and its result goes to row `targets[g]`."""

    members: int  # This is the number of rows in all groups together.
    starts: Array
    targets: Array = IN_ORDER  # This is empty when there is a group for each row of the result.
    order: Array = IN_ORDER  # This is empty when the rows are already sorted by group.


@inline_jit
def groups_within(starts: Array, start: int, stop: int) -> Any:
    """Return the groups that begin in a range of work units.

    Each member and each group counts as one unit, so threads get similar work even if group sizes differ widely.
    """
    first = end = 0
    for bound in (start, stop):
        low = 0
        high = starts.size - 1
        while low < high:
            middle = (low + high) // 2
            is_before = starts[middle] + middle < bound
            low = middle + 1 if is_before else low
            high = high if is_before else middle
        first = end
        end = low
    return range(first, end)


@specialised
def _run_loop(dtype: DType) -> Loop:
    def find_starts(ids: Array, starts: Array, unsorted: Array, start: int, stop: int) -> None:
        """Record where each id first seen in rows start + 1 to stop begins, and likewise any ids that were skipped.

        If the ids turn out not to be sorted, set `unsorted[0]` and stop.
        """
        if start == 0:
            for target in range(ids[0] + 1):
                starts[target] = 0
        if stop == ids.size - 1:
            for target in range(ids[-1] + 1, starts.size):
                starts[target] = ids.size
        for first in range(start, stop, _STRIP):
            before = ids[first:]
            after = ids[first + 1 : min(first + _STRIP, stop) + 1]
            steps = 0  # Any decrease sets the sign bit.
            for i in range(after.size):
                steps |= after[i] - before[i]
            if steps < 0 or unsorted[0]:
                unsorted[0] = 1
                return
            at = 0
            for target in range(before[0] + 1, after[-1] + 1):
                while at + 8 < after.size and after[at + 7] < target:
                    at += 8
                ahead = 0
                for i in range(8):  # Counting beats a search, which would mispredict a branch at each run's end.
                    ahead += after[min(at + i, after.size - 1)] < target
                at += ahead
                starts[target] = first + 1 + at

    return Loop(find_starts, (reads(dtype), writes(INT64), writes(INT64)))


@specialised
def _counting_sort_loop(dtype: DType) -> Loop:
    def counting_sort(ids: Array, starts: Array, order: Array, start: int, stop: int) -> None:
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


def _by_sorting(ids: Array) -> Groups:
    charge_memory(ids.size * _SORT_BYTES)
    order = np.argsort(ids, kind="stable")
    used, starts = np.unique(ids[order], return_index=True)
    return Groups(ids.size, np.append(starts, ids.size), used.astype(INT64), order)


def _by_counting(ids: Array, targets: int) -> Groups:
    starts = zeroed((targets + 1,))
    order = empty(ids.shape, INT64)
    parallel_for(_counting_sort_loop(ids.dtype), 1, 0, ids, starts, order)
    return Groups(ids.size, starts, order=order)


def with_groups(
    ids: Array, targets: int, use: Callable[[Groups], None], if_unsorted: Callable[[], None] | None = None
) -> None:
    """Group the rows by their ids in [0, targets), keeping their order within each group, and call `use(groups)`.

    The cost depends on the number of ids, not of targets. If given, `if_unsorted` is called instead of a counting sort.
    """
    if targets > 8 * ids.size + 1024:
        use(_by_sorting(ids))
        return
    starts = empty((targets + 1,), INT64)
    unsorted = zeroed((1,))
    parallel_for(_run_loop(ids.dtype), ids.size - 1, ids.nbytes, ids, starts, unsorted)
    if not unsorted[0]:
        use(Groups(ids.size, starts))
    elif if_unsorted is None:
        use(_by_counting(ids, targets))
    else:
        if_unsorted()
