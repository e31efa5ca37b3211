"""Steps that fold contiguous runs of elements."""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import BOOL, FP32, Array, DType
from opserve_kernels._native.folds import Fold, Scan
from opserve_kernels._native.jit import Compiled, inline_jit
from opserve_kernels._native.lanes import has_lanes, lanes
from opserve_kernels._native.values import loader, unchanged

ROW_BLOCK = 1 << 15  # No run is longer than this.
DECIDING_STRIP = 4096  # `all` and `any` check for an early answer after this many elements.
_LANES = 32
_LANE_STRIP = 96 * _LANES  # This keeps each FP32 sum within 128 terms, counting the sum across lanes.


def _sums_in_lanes(source: DType, twice: bool) -> Compiled:
    zeros, add, total_of = lanes(source, _LANES)
    load = loader(source)

    def sum_runs(run: Array, twin: Array) -> Any:
        total = 0.0
        twin_total = 0.0
        whole = run.size - run.size % _LANES
        for first in range(0, whole, _LANE_STRIP):
            sums = twin_sums = zeros()
            for at in range(first, min(first + _LANE_STRIP, whole), _LANES):
                sums = add(sums, run, at, np.float32(1))
                twin_sums = add(twin_sums, twin, at, np.float32(1)) if twice else twin_sums
            total = total + total_of(sums)
            twin_total = twin_total + total_of(twin_sums)
        rest = twin_rest = np.float32(0)
        tail = run[whole:]
        twin_tail = twin[whole:]
        for i in range(tail.size):
            rest += load(tail[i])
            twin_rest += load(twin_tail[i]) if twice else np.float32(0)
        return total + rest, twin_total + twin_rest

    return inline_jit(sum_runs, reassociate=True)


def _scan_of(fold: Fold, source: DType) -> Scan:
    if fold.scan is not None:
        return fold.scan
    lift = fold.lift
    merge = fold.merge
    widen = fold.state.type
    if fold.partial_sum is None or source.itemsize > 1:
        return Scan(fold.identity, inline_jit(lambda state, element: merge(state, lift(element))), unchanged)
    load = loader(source)
    total_type = np.uint16 if source == BOOL else np.int32  # This type holds the sum of a whole run.
    add = inline_jit(lambda total, element: total_type(total + load(element)))
    return Scan(total_type(0), add, inline_jit(lambda total: widen(total)))


def twin_folder(fold: Fold, source: DType) -> Compiled:
    """Return a step that folds two equally long runs to two states. Memory serves two streams faster than one."""
    if fold.partial_sum is FP32 and has_lanes(source):
        return _sums_in_lanes(source, True)
    start, step, end = _scan_of(fold, source)

    def fold_runs(run: Array, twin: Array) -> Any:
        state = twin_state = start
        for i in range(run.size):
            state = step(state, run[i])
            twin_state = step(twin_state, twin[i])
        return end(state), end(twin_state)

    return inline_jit(fold_runs)


def run_folder(fold: Fold, source: DType) -> Compiled:
    """Return a step that folds a non-empty run to one state."""
    if fold.partial_sum is FP32 and has_lanes(source):
        sum_runs = _sums_in_lanes(source, False)
        return inline_jit(lambda run: sum_runs(run, run)[0])
    identity = fold.identity
    start, step, end = _scan_of(fold, source)

    @inline_jit
    def fold_run(run: Array) -> Any:
        state = start
        for i in range(run.size):
            state = step(state, run[i])
        return end(state)

    def fold_until_decided(run: Array) -> Any:
        for first in range(0, run.size, DECIDING_STRIP):
            state = fold_run(run[first : first + DECIDING_STRIP])
            if state != identity:
                return state
        return identity

    return inline_jit(fold_until_decided) if fold.short_circuits else fold_run
