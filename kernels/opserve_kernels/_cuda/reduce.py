"""The reductions. One pass reduces the longest run of axes into parts, and a second joins what is left."""

import math
from typing import NamedTuple

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import (
    BUSY_THREADS,
    capacity_for,
    ceil_div,
    clamp,
    layout_fields,
    merged_axes,
    pack_length,
    power_of_two,
    strides_of,
)
from opserve_kernels._cuda.programs import BLOCK, C_TYPES, PACK_BYTES, WARP
from opserve_kernels._datatypes import INT64, UINT8, UINT64, DType, Shape
from opserve_kernels._layout import around, merge_axes
from opserve_kernels._placement import DeviceTensor

TOTAL_BYTES = 16  # No fold's `Total` is larger.
MAX_CHAIN = 2048  # A thread adds at most this many terms in a row, which bounds the rounding error of an FP64 sum.
_BATCH = 4  # A thread loads this many packs at once.
_MIN_ROWS_PER_PART = 64  # With fewer, writing the parts' totals would cost a good share of the pass.


class Fold(NamedTuple):
    name: str
    file: str = "reduce.cu"
    context: DeviceTensor | None = None  # This has an element for each output.


def fold_name(name: str, dtype: DType, result: DType) -> str:
    if name == "Mean" and dtype in (INT64, UINT64):
        name = "WideMean"
    return f"{name}<{C_TYPES[dtype]}, {C_TYPES[result]}>"


def lanes_for_rows(rows: int, row_bytes: int) -> int:
    """Return how many threads share a row. More than a warp need barriers, so only few rows get that many."""
    most = WARP if rows * WARP >= BUSY_THREADS else BLOCK
    return min(power_of_two(row_bytes // (PACK_BYTES * _BATCH)), most)


class _Pass(NamedTuple):
    kernel: str
    parts: int
    threads: int
    sizes: Shape  # These are the kernel's last fields.


def _over_rows(fold: Fold, x: DeviceTensor, rows: int, length: int) -> _Pass:
    lanes = lanes_for_rows(rows, length * x.itemsize)
    batch_length = lanes * _BATCH * PACK_BYTES // x.itemsize
    batches = ceil_div(length, batch_length)
    parts = clamp(BUSY_THREADS // (rows * lanes), ceil_div(batches, MAX_CHAIN), batches // _BATCH)
    part_length = ceil_div(batches, parts) * batch_length
    parts = ceil_div(length, part_length)
    return _Pass(f"ReduceRows<{fold.name}>", parts, rows * parts * lanes, (rows, length, parts, part_length, lanes))


def _over_columns(fold: Fold, x: DeviceTensor, outer: int, length: int, inner: int) -> _Pass:
    pack = pack_length(x, inner)
    columns = outer * inner // pack
    parts = clamp(BUSY_THREADS // 2 // columns, ceil_div(length, _BATCH * MAX_CHAIN), length // _MIN_ROWS_PER_PART)
    return _Pass(f"ReduceColumns<{fold.name}, {pack}>", parts, columns * parts, (outer, length, inner, parts))


def _join_parts(fold: Fold, out: DeviceTensor, totals: DeviceTensor, axes: Shape, count: int) -> None:
    shape = totals.shape[:-1]
    strides = strides_of(shape)
    layouts = []
    for is_reduced in (False, True):
        chosen = [axis for axis in range(len(shape)) if (axis in axes) == is_reduced]
        layouts.append(merged_axes(tuple(shape[axis] for axis in chosen), tuple(strides[axis] for axis in chosen)))
    capacity = capacity_for(max(map(len, layouts)))
    parts = math.prod(shape) // out.size
    lanes = power_of_two(min(parts // _BATCH, max(BUSY_THREADS // out.size, parts // MAX_CHAIN), BLOCK))
    card_of(out).launch(
        fold.file,
        f"JoinParts<{fold.name}, {capacity}>",
        out.size * lanes,
        (out, None, fold.context, count),
        *(totals, out.size, parts, lanes),
        [layout_fields(layout, capacity) for layout in layouts],
    )


def fold_axes(fold: Fold, out: DeviceTensor, x: DeviceTensor, axes: Shape) -> None:
    card = card_of(out)
    shape, axes = merge_axes(x.shape, axes)
    longest = max(axes, key=lambda axis: shape[axis])
    outer, length, inner = around(shape, longest)
    first = _over_rows(fold, x, outer, length) if inner == 1 else _over_columns(fold, x, outer, length, inner)
    count = x.size // out.size
    totals = None
    if first.parts > 1 or len(axes) > 1:
        totals = card.empty(UINT8, (*shape[:longest], first.parts, *shape[longest + 1 :], TOTAL_BYTES))
    card.launch(fold.file, first.kernel, first.threads, (out, totals, fold.context, count), x, first.sizes)
    if totals is not None:
        _join_parts(fold, out, totals, axes, count)


def reduce(name: str, out: DeviceTensor, x: DeviceTensor, axes: Shape) -> None:
    fold_axes(Fold(fold_name(name, x.dtype, out.dtype)), out, x, axes)


def reduced(name: str, dtype: DType, x: DeviceTensor) -> DeviceTensor:
    """Return a reduction of all of x."""
    out = card_of(x).empty(dtype, ())
    reduce(name, out, x.ravel(), (0,))
    return out


def reduce_middle(name: str, out: DeviceTensor, x: DeviceTensor, layout: Shape) -> None:
    """Reduce the middle axis of x, which is seen as [outer, length, inner]."""
    reduce(name, out, x.reshape(layout), (1,))
