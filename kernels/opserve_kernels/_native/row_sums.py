"""The fast loop for sums and means of groups of float rows, which is what most embedding bags are."""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, FP64, INT64, Array, DType
from opserve_kernels._native.board import shared_out
from opserve_kernels._native.grouping import groups_within
from opserve_kernels._native.intrinsics import prefetch, stack_array
from opserve_kernels._native.jit import INT, Compiled, Loop, reads, scalar, specialised, writes
from opserve_kernels._native.lanes import has_lanes, lanes
from opserve_kernels._native.values import loader, storer

_LANE_COUNTS = (64, 32, 16, 8)  # 64 FP32s fill half of AVX2's registers.
_FP32_TERMS = 128  # An FP32 sum of this many stays within 1e-5 of the sum of magnitudes.
_AHEAD = 16
_CACHE_LINE = 64
_CACHED_BYTES = 1 << 21  # A table this small gains nothing from prefetching.


@specialised
def _sum_loop(dtype: DType, count: int, mean: bool, weighted: bool) -> Loop:
    zeros, add, store, _ = lanes(dtype, count)
    new_block, new_total = stack_array(FP32, count), stack_array(FP64, count)
    itemsize, load, finish = dtype.itemsize, loader(dtype), storer(dtype)

    @scalar
    def sum_block(data: Array, order: Array, weights: Array, first: int, end: int, left: int) -> Any:
        """The sums of a tile of the rows of members `first` to `end`."""
        sums = zeros()
        if not order.size:
            for member in range(np.uint64(first), np.uint64(end)):
                sums = add(sums, data[member], left, load(weights[member]) if weighted else np.float32(1))
            return sums
        last, fetches = np.uint64(order.size - 1), data.nbytes > _CACHED_BYTES
        for member in range(np.uint64(first), np.uint64(end)):
            if fetches:
                coming = data[np.uint64(order[min(member + np.uint64(_AHEAD), last)])]
                for offset in range(0, count * itemsize, _CACHE_LINE):
                    prefetch(coming, left * itemsize + offset)
                prefetch(coming, (left + count) * itemsize - 1)
                if data.shape[1] > left + count:  # This row's next tile.
                    for offset in range(0, count * itemsize, _CACHE_LINE):
                        prefetch(data[np.uint64(order[member])], (left + count) * itemsize + offset + _CACHE_LINE - 1)
            sums = add(sums, data[np.uint64(order[member])], left, load(weights[member]) if weighted else np.float32(1))
        return sums

    def sum_rows(
        data: Array, out: Array, starts: Array, targets: Array, order: Array, weights: Array, start: int, stop: int
    ) -> None:
        if shared_out(start, stop):
            return
        block, total = new_block(), new_total()
        width = data.shape[1]
        for group in groups_within(starts, start, stop):
            first, end = starts[group], starts[group + 1]
            for tile in range(0, width, count):
                left = min(tile, width - count)  # The last tile overlaps the one before, rather than run over.
                target, divisor = out[targets[group] if targets.size else group, left:], max(end - first, 1)
                for at in range(first, max(end, first + 1), _FP32_TERMS):
                    store(block, sum_block(data, order, weights, at, min(at + _FP32_TERMS, end), left))
                    if end - first > _FP32_TERMS:
                        for i in range(count):
                            total[i] = block[i] + (total[i] if at > first else 0.0)
                if end - first > _FP32_TERMS:
                    for i in range(count):
                        target[i] = finish(total[i] / divisor if mean else total[i])
                else:
                    for i in range(count):
                        target[i] = finish(block[i] / np.float32(divisor) if mean else block[i])

    return Loop(sum_rows, (reads(dtype, 2), writes(dtype, 2), *[reads(INT64)] * 3, reads(dtype), INT, INT))


def row_sum_loop(name: str, dtype: DType, width: int, weighted: bool) -> Compiled | None:
    """The loop for this fold, if it is one that vectors of FP32 serve."""
    if not has_lanes(dtype) or name not in ("sum", "mean") or width < _LANE_COUNTS[-1]:
        return None
    return _sum_loop(dtype, next(count for count in _LANE_COUNTS if count <= width), name == "mean", weighted)
