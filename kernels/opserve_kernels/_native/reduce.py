"""Reductions over axes.

An axis is cut into blocks that depend only on the shape, and the blocks' states are then reduced too. That bounds the
rounding error, gives the threads pieces to work on, and makes the result identical for any number of threads.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opserve_kernels._datatypes import COMPLEX128, FP64, INEXACT, INT64, Array, DType, Shape
from opserve_kernels._layout import around, merge_axes
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.folds import FP64_TERMS, fold_for, needs_wide_mean, wide_mean
from opserve_kernels._native.jit import Compiled, storage, stored
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.reduce_loops import (
    column_block,
    column_loop,
    fixed_length,
    row_loop,
    tile_width,
    twin_row_loop,
)
from opserve_kernels._native.runs import DECIDING_STRIP, ROW_BLOCK

_CACHED_BYTES = 1 << 24
_LONG_ROW = 64


class _Stage(NamedTuple):
    loop: Compiled
    source_shape: Shape
    target_shape: Shape
    state: DType | None  # This is the target's type, or None when the target is the final result.
    block: int
    tasks: int


@lru_cache(maxsize=1024)
def _stages(name: str, source: DType, result: DType, shape: Shape, axes: Shape) -> list[_Stage] | None:
    """Plan the stages of a reduction, or return None if the reduced axes must first be merged into one by a copy."""
    shape, axes = merge_axes(shape, axes)
    in_order = name == "prod" and source in INEXACT
    if in_order and len(axes) > 1:
        return None
    stages: list[_Stage] = []
    fold = fold_for(name, source, result)
    while True:
        # The longest axis goes first, which leaves the fewest states.
        axis = max(axes, key=shape.__getitem__)
        outer, length, inner = around(shape, axis)
        itemsize = (fold.state if stages else source).itemsize
        if in_order:
            block = length
        elif inner > 1:
            block = column_block(inner, itemsize)
        else:
            block = FP64_TERMS if source in (FP64, COMPLEX128) else ROW_BLOCK
        blocks = -(-length // block)
        last = blocks == 1 and len(axes) == 1
        first = not stages
        options = name, source, result, first, last
        columns = () if inner == 1 else (inner,)
        tasks = outer * blocks * math.ceil(inner / tile_width(fold.state))
        may_stop_early = fold.short_circuits and length > DECIDING_STRIP
        exceeds_cache = outer * length * itemsize > _CACHED_BYTES
        streams = first and exceeds_cache and not in_order and not may_stop_early
        if inner > 1:
            loop = column_loop(*options)
        elif streams and length >= _LONG_ROW:
            # Two blocks are folded together only up to the shorter one's length, so they are made nearly equal.
            loop = twin_row_loop(name, source, result, last)
            block = -(-length // blocks)
            tasks = -(-tasks // 2)
        else:
            loop = row_loop(*options, fixed_length(outer, length))
        state = None if last else storage(fold.state)
        stages.append(_Stage(loop, (outer, length, *columns), (outer, blocks, *columns), state, block, tasks))
        if last:
            return stages
        shape, axes = merge_axes((*shape[:axis], blocks, *shape[axis + 1 :]), axes)


def _fold_axes(name: str, out: Array, x: Array, axes: Shape) -> None:
    count = x.size // out.size
    stages = _stages(name, x.dtype, out.dtype, x.shape, axes)
    if stages is None:
        charge_memory(x.nbytes)
        reduced_axes_first = np.ascontiguousarray(np.moveaxis(x, axes, range(len(axes))))
        _fold_axes(name, out, reduced_axes_first.reshape(count, -1), (0,))
        return
    x = stored(x)
    for loop, source_shape, target_shape, state, block, tasks in stages:
        target = stored(out).reshape(target_shape) if state is None else empty(target_shape, state)
        parallel_for(loop, tasks, x.nbytes, x.reshape(source_shape), target, block, count)
        x = target


def reduce(name: str, out: Array, x: Array, axes: Shape) -> None:
    if needs_wide_mean(name, x.dtype):
        wide_mean(out, lambda fold, target: _fold_axes(fold, target, x, axes), np.array([x.size // out.size], INT64))
    else:
        _fold_axes(name, out, x, axes)
