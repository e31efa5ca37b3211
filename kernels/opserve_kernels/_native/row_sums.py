"""The fast loop for sums and means of groups of float rows, which is what most embedding bags are."""

import numpy as np

from opserve_kernels._datatypes import BF16, FP16, FP32, FP64, INT64, Array, DType
from opserve_kernels._native.intrinsics import has_fp16_conversion, stack_array
from opserve_kernels._native.jit import INT, Compiled, Loop, reads, specialised, writes
from opserve_kernels._native.lanes import lanes
from opserve_kernels._native.values import loader, prefetch_row, storer

_LANE_COUNTS = (64, 32, 16, 8)  # 64 FP32s fill half of AVX2's registers.
_FP32_TERMS = 128  # An FP32 sum of this many stays within 1e-5 of the sum of magnitudes.
_AHEAD = 24


@specialised
def _sum_loop(dtype: DType, count: int, mean: bool, weighted: bool) -> Loop:
    zeros, add, store = lanes(dtype, count)
    new_block, new_total = stack_array(FP32, count), stack_array(FP64, count)
    load, finish = loader(dtype), storer(dtype)

    def sum_rows(
        data: Array, out: Array, starts: Array, targets: Array, order: Array, weights: Array, start: int, stop: int
    ) -> None:
        block, total = new_block(), new_total()
        width = data.shape[1]
        for group in range(start, stop):
            first, end = starts[group], starts[group + 1]
            for tile in range(0, width, count):
                left = min(tile, width - count)  # The last tile overlaps the one before, rather than run over.
                for block_first in range(first, end, _FP32_TERMS):
                    sums = zeros()
                    for member in range(np.uint64(block_first), np.uint64(min(block_first + _FP32_TERMS, end))):
                        row = np.uint64(member)
                        if order.size:
                            row = np.uint64(order[member])
                            coming = order[min(member + np.uint64(_AHEAD), np.uint64(order.size - 1))]
                            prefetch_row(data[np.uint64(coming), left:][:count])
                        sums = add(sums, data[row, left:], load(weights[member]) if weighted else np.float32(1))
                    store(block, sums)
                    if end - first > _FP32_TERMS:
                        for i in range(count):
                            total[i] = block[i] + (total[i] if block_first > first else 0.0)
                target = out[targets[group], left:]
                if end - first > _FP32_TERMS:
                    for i in range(count):
                        target[i] = finish(total[i] / (end - first) if mean else total[i])
                else:
                    for i in range(count):
                        target[i] = finish(block[i] / np.float32(end - first) if mean else block[i])

    return Loop(sum_rows, (reads(dtype, 2), writes(dtype, 2), *[reads(INT64)] * 3, reads(dtype), INT, INT))


def row_sum_loop(name: str, dtype: DType, width: int, weighted: bool) -> Compiled | None:
    """The loop for this fold, if it is one that vectors of FP32 serve."""
    suits = dtype in (FP32, BF16) or (dtype == FP16 and has_fp16_conversion())
    if not suits or name not in ("sum", "mean") or width < _LANE_COUNTS[-1]:
        return None
    return _sum_loop(dtype, next(count for count in _LANE_COUNTS if count <= width), name == "mean", weighted)
