"""Running sums."""

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import BUSY_THREADS, ceil_div, clamp
from opserve_kernels._cuda.programs import C_TYPES, WARP
from opserve_kernels._cuda.reduce import MAX_CHAIN
from opserve_kernels._datatypes import FLOATS, FP64, INT64, UINT64, Shape
from opserve_kernels._placement import DeviceTensor

_RUN = 4  # A lane takes this many elements in each step.
_MIN_STEPS_PER_PART = 8


def cumsum(out: DeviceTensor, x: DeviceTensor, layout: Shape) -> None:
    card = card_of(out)
    outer, length, inner = layout
    lanes = WARP if inner == 1 and length >= 2 * WARP else 1
    steps = ceil_div(length, lanes * _RUN)
    parts = clamp(BUSY_THREADS // (outer * inner * lanes), ceil_div(steps, MAX_CHAIN), steps // _MIN_STEPS_PER_PART)
    part_length = ceil_div(steps, parts) * lanes * _RUN
    parts = ceil_div(length, part_length)

    def launch(target: DeviceTensor | None, totals: DeviceTensor | None) -> None:
        kernel = f"Scan<{C_TYPES[x.dtype]}, {C_TYPES[out.dtype]}>"
        threads = outer * parts * inner * lanes
        card.launch("scan.cu", kernel, threads, target, x, totals, layout, parts, part_length, lanes)

    if parts == 1:
        launch(out, None)
        return
    totals = card.empty(FP64 if x.dtype in FLOATS else UINT64, (outer, parts, inner))
    launch(None, totals)
    sums = card.empty(totals.dtype, totals.shape)
    cumsum(sums, totals, totals.shape)
    launch(out, sums)


def running_counts(counts: DeviceTensor) -> DeviceTensor:
    """Return the running sums of a tensor's flattened integers or flags, as INT64."""
    sums = card_of(counts).empty(INT64, (counts.size,))
    cumsum(sums, counts, (1, counts.size, 1))
    return sums
