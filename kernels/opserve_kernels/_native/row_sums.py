"""The fast loop for sums and means of groups of float rows, which covers most embedding bags.

It keeps the sums of up to 512 columns in registers, so that a row is read once, from front to back.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from opserve_kernels._datatypes import FP32, FP64, INT64, Array, DType
from opserve_kernels._native.grouping import groups_within
from opserve_kernels._native.intrinsics import define, emit_prefetch, stack_array, use_widest_vectors, values_of
from opserve_kernels._native.jit import Compiled, Loop, reads, specialised, writes
from opserve_kernels._native.lanes import as_floats, as_stored, broadcast, has_lanes, vector_at
from opserve_kernels._native.values import storer

_TILE_WIDTHS = (15, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)  # There is a loop for rows up to each of these.
_MIN_WIDTH = 8
_FP32_TERMS = 128  # An FP32 sum of this many terms errs by at most 1e-5 of the sum of magnitudes.
_AHEAD_BYTES = 8192  # The prefetch distance is in bytes, since narrow rows finish sooner and need more in flight.
_CACHE_LINE = 64
_CACHED_BYTES = 1 << 21  # A table this small gains nothing from prefetching.
_INT64 = ir.IntType(64)


def _lane_count(most: int) -> int:
    return _MIN_WIDTH if most < 16 else 16


def _smaller(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.icmp_signed("<", one, other), one, other)


def _vector_starts(builder: Any, most: int, size: Any) -> list[Any]:
    """Return the columns at which a tile's vectors start. The last ones overlap the others, to stay within the row."""
    lanes = _lane_count(most)
    fewest = max((each for each in _TILE_WIDTHS if each < most), default=0)
    last = builder.sub(size, _INT64(lanes))
    return [_INT64(at) if at + lanes <= fewest else _smaller(builder, _INT64(at), last) for at in range(0, most, lanes)]


def _tile_storer(dtype: DType, most: int, mean: bool) -> Compiled:
    """Return a step that rounds a block of sums, or of their means, into a row from `left` on."""

    def store_tile(typing: Any, row: Any, left: Any, size: Any, block: Any, divisor: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            row, left, size, block, divisor = values_of(context, builder, signature, arguments)
            for column in _vector_starts(builder, most, size):
                sums = builder.load(vector_at(builder, block.data, column, lanes), align=4)
                results = builder.fdiv(sums, broadcast(builder, divisor, lanes)) if mean else sums
                target = vector_at(builder, row.data, builder.add(left, column), lanes)
                builder.store(as_stored(builder, results, dtype), target, align=1)

        return numba.void(row, numba.int64, numba.int64, block, numba.float32), emit

    lanes = _lane_count(most)
    return define(store_tile)


def _tile_summer(dtype: DType, most: int, weighted: bool, prefetches: bool) -> Compiled:
    """Return a step that sums `size` columns, from `left` on, over the rows of some members, into `block`."""
    lanes = _lane_count(most)
    floats = ir.VectorType(ir.FloatType(), lanes)
    tile_bytes = most * dtype.itemsize
    ahead = _AHEAD_BYTES // max(tile_bytes, _CACHE_LINE)

    def sum_tile(
        typing: Any, data: Any, left: Any, size: Any, order: Any, weights: Any, first: Any, end: Any, block: Any
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            data, left, size, order, weights, first, end, block = values_of(context, builder, signature, arguments)

            def row_start(row: Any) -> Any:
                return builder.gep(data.data, [builder.add(builder.mul(row, width), left)])

            def coming_row(member: Any, distance: int) -> Any:
                place = _smaller(builder, builder.add(member, _INT64(distance)), builder.sub(order.nitems, _INT64(1)))
                return row_start(builder.load(builder.gep(order.data, [place])))

            width = builder.extract_value(data.shape, 1)
            columns = _vector_starts(builder, most, size)
            sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in columns]
            row = cgutils.alloca_once(builder, _INT64)
            with cgutils.for_range_slice(builder, first, end, _INT64(1)) as (member, _):
                builder.store(member, row)
                with builder.if_then(builder.icmp_signed("!=", order.nitems, _INT64(0))):
                    builder.store(builder.load(builder.gep(order.data, [member])), row)
                start = row_start(builder.load(row))
                coming = coming_row(member, ahead) if prefetches else None
                if prefetches and tile_bytes > 2 * _CACHE_LINE:  # A row's first line is the slowest, so it goes first.
                    emit_prefetch(builder, coming_row(member, 3 * ahead), _INT64(0))
                if weighted:
                    stored = builder.load(builder.gep(weights.data, [member]))
                    weight = as_floats(builder, broadcast(builder, stored, lanes), dtype)
                for number, (column, total) in enumerate(zip(columns, sums, strict=True)):
                    starts_cache_line = (number * lanes * dtype.itemsize) % _CACHE_LINE == 0
                    if prefetches and starts_cache_line:
                        emit_prefetch(builder, builder.gep(coming, [column]), _INT64(0))
                    terms = as_floats(builder, builder.load(vector_at(builder, start, column, lanes), align=1), dtype)
                    if weighted:
                        terms = builder.fmul(terms, weight)
                    builder.store(builder.fadd(builder.load(total), terms), total)
                if prefetches:
                    emit_prefetch(builder, builder.gep(coming, [size]), _INT64(-1))
            for column, total in zip(columns, sums, strict=True):
                builder.store(builder.load(total), vector_at(builder, block.data, column, lanes), align=4)

        int64 = numba.int64
        return numba.void(data, int64, int64, order, weights, int64, int64, block), emit

    return define(sum_tile)


@specialised
def _sum_loop(dtype: DType, most: int, mean: bool, weighted: bool) -> Loop:
    sum_cached = _tile_summer(dtype, most, weighted, prefetches=False)
    sum_prefetched = _tile_summer(dtype, most, weighted, prefetches=True)
    new_block = stack_array(FP32, most)
    new_total = stack_array(FP64, most)
    finish = storer(dtype)
    store_tile = _tile_storer(dtype, most, mean)

    def sum_rows(
        data: Array, out: Array, starts: Array, targets: Array, order: Array, weights: Array, start: int, stop: int
    ) -> None:
        use_widest_vectors()
        block = new_block()
        total = new_total()
        width = data.shape[1]
        prefetches = order.size > 0 and data.nbytes > _CACHED_BYTES
        tiles = -(-width // most)
        size = -(-width // tiles)
        for group in groups_within(starts, start, stop):
            first = starts[group]
            end = starts[group + 1]
            result = out[targets[group] if targets.size else group]
            divisor = max(end - first, 1)
            done = 0
            while done < width:
                left = min(done, width - size)
                done = done + size
                for at in range(first, max(end, first + 1), _FP32_TERMS):
                    if prefetches:
                        sum_prefetched(data, left, size, order, weights, at, min(at + _FP32_TERMS, end), block)
                    else:
                        sum_cached(data, left, size, order, weights, at, min(at + _FP32_TERMS, end), block)
                    if end - first > _FP32_TERMS:
                        for i in range(size):
                            total[i] = block[i] + (total[i] if at > first else 0.0)
                if end - first > _FP32_TERMS:
                    target = result[left:]
                    for i in range(size):
                        target[i] = finish(total[i] / divisor if mean else total[i])
                else:
                    store_tile(result, left, size, block, np.float32(divisor))

    return Loop(sum_rows, (reads(dtype, 2), writes(dtype, 2), *[reads(INT64)] * 3, reads(dtype)))


def row_sum_loop(name: str, dtype: DType, width: int, weighted: bool) -> Compiled | None:
    """Return the loop for this fold, or None if the fold cannot use FP32 vectors."""
    if not has_lanes(dtype) or name not in ("sum", "mean") or width < _MIN_WIDTH:
        return None
    tiles = -(-width // _TILE_WIDTHS[-1])
    most = next(most for most in _TILE_WIDTHS if most * tiles >= width)
    return _sum_loop(dtype, most, name == "mean", weighted)
