"""Reductions over axes.

An axis is cut into blocks by shape alone, and the blocks' states are reduced in turn. That bounds the rounding error,
gives threads their pieces, and keeps every bit the same on any number of them.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._datatypes import COMPLEX128, FP64, INEXACT, INT64, Array, DType, Shape
from opserve_kernels._layout import around, merge_axes
from opserve_kernels._native.folds import FP64_TERMS, Fold, fold_for, needs_wide_mean, wide_mean
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import INT, Compiled, Loop, reads, scalar, specialised, stored, writes
from opserve_kernels._native.pool import split
from opserve_kernels._native.values import unchanged

TILE = 2048  # Columns whose states stay in the first-level cache while rows stream past.
ROW_BLOCK = 1 << 16
_STRIP = 1024  # How often `all` and `any` look for an early answer.


def column_block(inner: int) -> int:
    """Rows in a block: enough that its states are small beside it, few enough to leave pieces for threads."""
    return min(max((1 << 18) // min(inner, TILE), 128), FP64_TERMS // 2)


def _stage(name: str, source: DType, result: DType, first: bool, last: bool) -> tuple[Fold, DType, DType]:
    """The fold for one stage, and the types that it reads and writes. Only the first lifts; only the last finishes."""
    fold = fold_for(name, source, result)
    if not first:
        fold, source = fold._replace(lift=unchanged), fold.state
    if not last:
        fold, result = fold._replace(finish=scalar(lambda state, count: state)), fold.state
    return fold, source, result


def run_folder(fold: Fold) -> Compiled:
    """A step that folds a contiguous run of elements to one state."""
    _, identity, lift, merge, _, short_circuits = fold

    @scalar
    def fold_run(run: Array) -> Any:
        state = identity
        for i in range(run.size):
            state = merge(state, lift(run[i]))
        return state

    def fold_until_decided(run: Array) -> Any:
        for first in range(0, run.size, _STRIP):
            state = fold_run(run[first : first + _STRIP])
            if state != identity:
                return state
        return identity

    return scalar(fold_until_decided) if short_circuits else fold_run


@specialised
def _row_loop(*stage: Any) -> Loop:
    fold, source, result = _stage(*stage)
    fold_run, finish = run_folder(fold), fold.finish

    def fold_rows(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        blocks = out.shape[1]
        row, part = divmod(start, blocks)
        for _ in range(start, stop):
            out[row, part] = finish(fold_run(x[row, part * block : (part + 1) * block]), count)
            part += 1
            if part == blocks:
                row, part = row + 1, 0

    return Loop(fold_rows, (reads(source, 2), writes(result, 2), INT, INT, INT, INT))


@specialised
def _column_loop(*stage: Any) -> Loop:
    (state, identity, lift, merge, finish, _), source, result = _stage(*stage)
    new_tile = stack_array(state, TILE)

    def fold_columns(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        states = new_tile()
        tiles = (x.shape[2] + TILE - 1) // TILE
        for task in range(start, stop):
            rest, tile = divmod(task, tiles)
            outer, part = divmod(rest, out.shape[1])
            left, right = tile * TILE, (tile + 1) * TILE
            target = out[outer, part, left:right]
            for i in range(target.size):
                states[i] = identity
            row, end = part * block, min((part + 1) * block, x.shape[1])
            while row + 4 <= end:  # Four rows at once quarter the traffic to the states.
                a, b = x[outer, row, left:right], x[outer, row + 1, left:right]
                c, d = x[outer, row + 2, left:right], x[outer, row + 3, left:right]
                for i in range(target.size):
                    states[i] = merge(merge(merge(merge(states[i], lift(a[i])), lift(b[i])), lift(c[i])), lift(d[i]))
                row += 4
            while row < end:
                a = x[outer, row, left:right]
                for i in range(target.size):
                    states[i] = merge(states[i], lift(a[i]))
                row += 1
            for i in range(target.size):
                target[i] = finish(states[i], count)

    return Loop(fold_columns, (reads(source, 3), writes(result, 3), INT, INT, INT, INT))


def _fold_axes(name: str, out: Array, x: Array, axes: Shape) -> None:
    shape, axes = merge_axes(x.shape, axes)
    source, count, first = x.dtype, x.size // out.size, True
    in_order = name == "prod" and source in INEXACT
    if in_order and len(axes) > 1:
        x = np.ascontiguousarray(np.moveaxis(x.reshape(shape), axes, range(len(axes))))
        shape, axes = (count, out.size), (0,)
    while True:
        # The longest axis goes first, which leaves the fewest states.
        axis = max(axes, key=shape.__getitem__)
        outer, length, inner = around(shape, axis)
        if in_order:
            block = length
        elif inner > 1:
            block = column_block(inner)
        else:
            block = FP64_TERMS if source in (FP64, COMPLEX128) else ROW_BLOCK
        blocks = -(-length // block)
        last = blocks == 1 and len(axes) == 1
        target = out if last else np.empty(outer * blocks * inner, fold_for(name, source, out.dtype).state)
        loop = (_row_loop if inner == 1 else _column_loop)(name, source, out.dtype, first, last)
        columns = () if inner == 1 else (inner,)
        operands = stored(x).reshape(outer, length, *columns), stored(target).reshape(outer, blocks, *columns)
        split(partial(loop, *operands, block, count), outer * blocks * math.ceil(inner / TILE), x.nbytes)
        if last:
            return
        x, first = target, False
        shape, axes = merge_axes((*shape[:axis], blocks, *shape[axis + 1 :]), axes)


def reduce(name: str, out: Array, x: Array, axes: Shape) -> None:
    if needs_wide_mean(name, x.dtype):
        wide_mean(out, lambda fold, target: _fold_axes(fold, target, x, axes), np.array([x.size // out.size], INT64))
    else:
        _fold_axes(name, out, x, axes)
