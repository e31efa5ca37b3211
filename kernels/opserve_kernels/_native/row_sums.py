"""The fast loop for sums and means of groups of float rows, which covers most embedding bags."""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, FP64, INT64, Array, DType
from opserve_kernels._native.grouping import groups_within
from opserve_kernels._native.intrinsics import flattened, stack_array
from opserve_kernels._native.jit import Compiled, Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.lanes import has_lanes, lanes
from opserve_kernels._native.values import loader, prefetch_span, storer

_LANE_COUNTS = (64, 32, 16, 8)  # 64 FP32s fill half of AVX2's registers.
_FP32_TERMS = 128  # An FP32 sum of this many terms errs by at most 1e-5 of the sum of magnitudes.
_AHEAD_BYTES = 8192  # The prefetch distance is in bytes, since narrow rows finish sooner and need more in flight.
_CACHE_LINE = 64
_CACHED_BYTES = 1 << 21  # A table this small gains nothing from prefetching.


@specialised
def _sum_loop(dtype: DType, count: int, mean: bool, weighted: bool) -> Loop:
    zeros, add, store, _ = lanes(dtype, count)
    new_block, new_total = stack_array(FP32, count), stack_array(FP64, count)
    itemsize, load, finish = dtype.itemsize, loader(dtype), storer(dtype)
    weight = inline_jit(lambda weights, member: load(weights[member]) if weighted else np.float32(1))
    ahead = np.uint64(_AHEAD_BYTES // max(count * itemsize, _CACHE_LINE))

    @inline_jit
    def sum_block(tile: Array, width: int, order: Array, weights: Array, members: Any, fetches: bool) -> Any:
        """Sum a tile of columns over the members' rows. `tile` is the flattened table from the tile's start on."""
        sums = zeros()
        if not order.size:
            for member in members:
                sums = add(sums, tile, np.int64(member) * width, weight(weights, member))
        elif not fetches:
            for member in members:
                sums = add(sums, tile, order[member] * width, weight(weights, member))
        else:
            last = np.uint64(order.size - 1)
            for member in members:
                prefetch_span(tile, order[min(member + ahead, last)] * (width * itemsize), count * itemsize)
                sums = add(sums, tile, order[member] * width, weight(weights, member))
        return sums

    def sum_rows(
        data: Array, out: Array, starts: Array, targets: Array, order: Array, weights: Array, start: int, stop: int
    ) -> None:
        block, total = new_block(), new_total()
        table, width, fetches = flattened(data), data.shape[1], data.nbytes > _CACHED_BYTES
        for group in groups_within(starts, start, stop):
            first, end = starts[group], starts[group + 1]
            result, divisor = out[targets[group] if targets.size else group], max(end - first, 1)
            for tile in range(0, width, count):
                left = min(tile, width - count)  # The last tile overlaps the previous one, to stay in the row.
                target = result[left:]
                for at in range(first, max(end, first + 1), _FP32_TERMS):
                    members = range(np.uint64(at), np.uint64(min(at + _FP32_TERMS, end)))
                    store(block, sum_block(table[left:], width, order, weights, members, fetches))
                    if end - first > _FP32_TERMS:
                        for i in range(count):
                            total[i] = block[i] + (total[i] if at > first else 0.0)
                if end - first > _FP32_TERMS:
                    for i in range(count):
                        target[i] = finish(total[i] / divisor if mean else total[i])
                else:
                    for i in range(count):
                        target[i] = finish(block[i] / np.float32(divisor) if mean else block[i])

    return Loop(sum_rows, (reads(dtype, 2), writes(dtype, 2), *[reads(INT64)] * 3, reads(dtype)))


def row_sum_loop(name: str, dtype: DType, width: int, weighted: bool) -> Compiled | None:
    """Return the loop for this fold, or None if the fold cannot use FP32 vectors."""
    if not has_lanes(dtype) or name not in ("sum", "mean") or width < _LANE_COUNTS[-1]:
        return None
    return _sum_loop(dtype, next(count for count in _LANE_COUNTS if count <= width), name == "mean", weighted)
