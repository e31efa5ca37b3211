"""Folds groups of rows. Segment ops, embedding bags and FP16 scatters are built on it."""

import numpy as np

from opserve_kernels._datatypes import FP64, INT64, Array, DType
from opserve_kernels._native.folds import fold_for
from opserve_kernels._native.grouping import Groups, groups_within
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import Loop, inline_jit, reads, specialised, storage, stored, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.row_sums import row_sum_loop
from opserve_kernels._native.values import loader, prefetch_row

_AHEAD = 16  # The loop prefetches this many rows ahead.
_TILE = 2048


@specialised
def _group_loop(name: str, dtype: DType, result_type: DType, onto: bool, weighted: bool) -> Loop:
    state, identity, lift, merge, finish, *_ = fold_for(name, dtype, result_type)
    zero = storage(result_type).type(0)
    new_tile = stack_array(state, _TILE)
    load = loader(dtype)
    if not weighted:
        term = inline_jit(lambda element, weights, member: lift(element))
    elif dtype == FP64:
        term = inline_jit(lambda element, weights, member: lift(element * weights[member]))
    else:
        term = inline_jit(lambda element, weights, member: lift(element) * load(weights[member]))

    def fold_groups(
        data: Array, out: Array, starts: Array, targets: Array, order: Array, weights: Array, start: int, stop: int
    ) -> None:
        states = new_tile()
        width = data.shape[1]
        for group in groups_within(starts, start, stop):
            first = starts[group]
            end = starts[group + 1]
            result = out[targets[group] if targets.size else group]
            if first == end:
                if not onto:
                    for i in range(width):
                        result[i] = zero
                continue
            if width == 1 and not (order.size or onto or weighted):
                total = identity
                column = data[first:end].flat
                for member in range(end - first):
                    total = merge(total, lift(column[member]))
                result[0] = finish(total, end - first)
                continue
            for left in range(0, width, _TILE):
                target = result[left : left + _TILE]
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

    return Loop(fold_groups, (reads(dtype, 2), writes(result_type, 2), *[reads(INT64)] * 3, reads(dtype)))


def fold_groups(
    name: str, out: Array, data: Array, groups: Groups, weights: Array | None = None, onto: bool = False
) -> None:
    """Fold each group of rows of `data` into its row of `out`. With `onto`, start from what that row holds.

    `weights` has one weight for each member, in the groups' order.
    """
    weighted = weights is not None
    loop = row_sum_loop(name, data.dtype, data.shape[1], weighted) if out.dtype == data.dtype else None
    if loop is None:
        loop = _group_loop(name, data.dtype, out.dtype, onto, weighted)
    members, starts, targets, order = groups
    nbytes = members * data.shape[1] * data.itemsize
    if not onto:
        nbytes += out.nbytes
    data = stored(data)
    weights = np.empty(0, data.dtype) if weights is None else stored(weights)
    parallel_for(loop, members + starts.size - 1, nbytes, data, stored(out), starts, targets, order, weights)
