"""The two loops of a reduction: along rows, and down columns."""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, Array, DType
from opserve_kernels._native.board import shared_out
from opserve_kernels._native.folds import FP64_TERMS, Fold, fold_for
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import INT, Compiled, Loop, reads, scalar, specialised, writes
from opserve_kernels._native.lanes import has_lanes, lanes
from opserve_kernels._native.values import loader, unchanged

ROW_BLOCK = 1 << 15
_TILE_BYTES = 1 << 14  # The states of a tile of columns stay in the first-level cache while rows stream past.
_DECIDING_STRIP = 4096  # How often `all` and `any` look for an early answer.
_LANES = 32
_LANE_STRIP = 96 * _LANES  # With the sum across lanes, no FP32 sum has over 128 terms.
_SHORT_ROW, _MANY_ROWS = 16, 4096


def tile_width(state: DType) -> int:
    return _TILE_BYTES // state.itemsize


def column_block(inner: int, itemsize: int) -> int:
    """Rows in a block: enough that its states are small beside it, few enough to leave pieces for threads."""
    return min(max((1 << 18) // (inner * itemsize), 64), FP64_TERMS // 2)


def fixed_length(rows: int, length: int) -> int:
    """Many short rows get a loop for their length, which unrolls. Otherwise 0."""
    return length if length <= _SHORT_ROW and rows >= _MANY_ROWS else 0


def _stage(name: str, source: DType, result: DType, first: bool, last: bool) -> tuple[Fold, DType, DType]:
    """The fold for one stage, and the types that it reads and writes. Only the first lifts; only the last finishes."""
    fold = fold_for(name, source, result)
    if not first:
        fold, source = fold._replace(lift=unchanged, partial_sum=None, fold_run=None), fold.state
    if not last:
        fold, result = fold._replace(finish=scalar(lambda state, count: state)), fold.state
    return fold, source, result


def _sum_in_lanes(source: DType) -> Compiled:
    zeros, add, _, total_of = lanes(source, _LANES)
    load = loader(source)

    def sum_run(run: Array) -> Any:
        total, whole = 0.0, run.size - run.size % _LANES
        for first in range(0, whole, _LANE_STRIP):
            sums = zeros()
            for at in range(first, min(first + _LANE_STRIP, whole), _LANES):
                sums = add(sums, run, at, np.float32(1))
            total += total_of(sums)
        rest, tail = np.float32(0), run[whole:]
        for i in range(tail.size):
            rest += load(tail[i])
        return total + rest

    return scalar(sum_run, reassociate=True)


def run_folder(fold: Fold, source: DType) -> Compiled:
    """A step that folds a contiguous run of at most `ROW_BLOCK` elements to one state."""
    identity, lift, merge = fold.identity, fold.lift, fold.merge
    if fold.fold_run is not None:
        return fold.fold_run
    if fold.partial_sum is FP32 and has_lanes(source):
        return _sum_in_lanes(source)

    if fold.partial_sum is not None and source.itemsize == 1:  # 32 bits hold a block's sum.
        identity, lift, merge = np.int32(0), loader(source), scalar(lambda a, b: np.int32(a + b))

    @scalar
    def fold_run(run: Array) -> Any:
        state = identity
        for i in range(run.size):
            state = merge(state, lift(run[i]))
        return state

    def fold_until_decided(run: Array) -> Any:
        for first in range(0, run.size, _DECIDING_STRIP):
            state = fold_run(run[first : first + _DECIDING_STRIP])
            if state != identity:
                return state
        return identity

    widen = fold.state.type
    if fold.partial_sum is not None:
        return scalar(lambda run: widen(fold_run(run)))
    return scalar(fold_until_decided) if fold.short_circuits else fold_run


def _few_terms(fold: Fold, source: DType) -> tuple[Compiled, Compiled, Compiled]:
    """Steps to lift, merge and then widen a handful of elements, in a narrower type than the state if one will do.

    They are never reordered: a loop's vector body and its remainder must round alike, wherever threads cut it.
    """
    if fold.partial_sum is None:
        return fold.lift, scalar(fold.merge.py_func), unchanged  # type: ignore[attr-defined]
    load, narrow, wide = loader(source), fold.partial_sum.type, fold.state.type
    add = scalar(lambda a, b: narrow(a + b))
    return scalar(lambda element: narrow(load(element))), add, scalar(lambda few: wide(few))


@specialised
def row_loop(name: str, source: DType, result: DType, first: bool, last: bool, length: int) -> Loop:
    fold, source, result = _stage(name, source, result, first, last)
    fold_run, finish = run_folder(fold, source), fold.finish
    lift, merge, widen = _few_terms(fold, source)

    def fold_rows(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        blocks = out.shape[1]
        row, part = divmod(start, blocks)
        for _ in range(start, stop):
            out[row, part] = finish(fold_run(x[row, part * block : (part + 1) * block]), count)
            part += 1
            if part == blocks:
                row, part = row + 1, 0

    def fold_short_rows(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        rows, targets = x[start:stop].flat, out[start:stop].flat
        for row in range(stop - start):
            state = lift(rows[row * length])
            for i in range(1, length):
                state = merge(state, lift(rows[row * length + i]))
            targets[row] = finish(widen(state), count)

    return Loop(fold_short_rows if length else fold_rows, (reads(source, 2), writes(result, 2), INT, INT, INT, INT))


@specialised
def column_loop(name: str, source: DType, result: DType, first: bool, last: bool) -> Loop:
    fold, source, result = _stage(name, source, result, first, last)
    identity, lift, merge, finish = fold.identity, fold.lift, fold.merge, fold.finish
    few, join, widen = _few_terms(fold, source)
    width = tile_width(fold.state)
    new_tile = stack_array(fold.state, width)
    regroups = name != "prod"

    def fold_columns(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        states = new_tile()
        tiles = (x.shape[2] + width - 1) // width
        for task in range(start, stop):
            rest, tile = divmod(task, tiles)
            outer, part = divmod(rest, out.shape[1])
            left = tile * width
            target, rows = out[outer, part, left : left + width], x[outer, part * block : (part + 1) * block]
            for i in range(target.size):
                states[i] = identity
            grouped = len(rows) // 8 * 8 if regroups else 0
            for row in range(0, grouped, 8):  # Eight rows at once cut the traffic to the states.
                a, b, c, d = rows[row, left:], rows[row + 1, left:], rows[row + 2, left:], rows[row + 3, left:]
                e, f, g, h = rows[row + 4, left:], rows[row + 5, left:], rows[row + 6, left:], rows[row + 7, left:]
                for i in range(target.size):
                    upper = join(join(few(a[i]), few(b[i])), join(few(c[i]), few(d[i])))
                    lower = join(join(few(e[i]), few(f[i])), join(few(g[i]), few(h[i])))
                    states[i] = merge(states[i], widen(join(upper, lower)))
            for row in range(grouped, len(rows)):
                a = rows[row, left:]
                for i in range(target.size):
                    states[i] = merge(states[i], lift(a[i]))
            for i in range(target.size):
                target[i] = finish(states[i], count)

    return Loop(fold_columns, (reads(source, 3), writes(result, 3), INT, INT, INT, INT))
