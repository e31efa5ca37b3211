"""The ops that rescale each line of a tensor: the softmaxes and `normalize`.

A line takes three passes: for its peak, for the total of its terms, and for its results.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from opserve_kernels._datatypes import FP64, HALVES, INT64, Array, DType, working_type
from opserve_kernels._layout import as_rows
from opserve_kernels._native.elementary import exponential, logarithm
from opserve_kernels._native.grouping import IN_ORDER, Groups, groups_within, with_groups
from opserve_kernels._native.intrinsics import prefetch_ahead, stack_array, use_widest_vectors
from opserve_kernels._native.jit import INT, Compiled, Loop, inline_jit, reads, specialised, storage, stored, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.values import loader, ranking, storer

_TILE = 1024
_SHORT_LINE = 32  # Shorter lines cannot fill SIMD vectors, so they are turned into columns.
_BLOCK = 4096
_STRIP = 256
_PASSES = 4  # A line takes about as long as this many passes over its bytes.


class _Rescaling(NamedTuple):
    """The steps of one op. They work on numbers of the working type, but a total is FP64."""

    height: Compiled | None  # The line's peak is the largest `height(value)`. Without this, it needs no peak.
    shift: Compiled  # `shift(peak)` is worked out once for the line.
    term: Compiled  # `term(value, shift)` is added to the total.
    scale: Compiled  # `scale(total)` is worked out once for the line.
    result: Compiled  # This is `result(value, term, shift, scale)`.
    keeps_terms: bool = False  # The terms are costly and needed again, so they are kept in the output.


def _rescaling(name: str, dtype: DType) -> _Rescaling:
    working = working_type(dtype)
    real = working.type
    same = inline_jit(lambda value: value)
    exp = exponential(working, never_positive=True)
    log = logarithm(FP64)
    power = inline_jit(lambda value, shift: exp(value - shift))
    if name == "softmax":
        share = inline_jit(lambda value, term, shift, scale: term * real(scale))
        return _Rescaling(same, same, power, inline_jit(lambda total: 1 / total), share, dtype not in HALVES)
    if name == "log_softmax":
        return _Rescaling(
            same,
            inline_jit(lambda peak: peak if peak != -np.inf else real(0)),
            power,
            inline_jit(lambda total: log(total) if total != 0 else 0.0),
            inline_jit(lambda value, term, shift, scale: (value - shift) - real(scale)),
        )
    inverse_norm = inline_jit(lambda total: 1 / np.sqrt(total) if total != 0 else 1.0)
    if dtype != FP64:  # In FP64, the square of a narrower float neither overflows nor vanishes.
        square = inline_jit(lambda value, shift: np.float64(value) * np.float64(value))
        return _Rescaling(None, same, square, inverse_norm, inline_jit(lambda value, term, shift, scale: value * scale))
    return _Rescaling(
        inline_jit(lambda value: abs(value)),
        inline_jit(lambda peak: peak if 0 < peak < np.inf else 1.0),
        inline_jit(lambda value, shift: (value / shift) * (value / shift)),
        inverse_norm,
        inline_jit(lambda value, term, shift, scale: value / shift * scale),
    )


@specialised
def _row_loop(name: str, dtype: DType) -> Loop:
    height, shift_of, term_of, scale_of, result_of, keeps_terms = _rescaling(name, dtype)
    has_peak = height is not None
    if height is None:
        height = shift_of  # This is never called, but the loop needs a step to compile.
    load = loader(dtype)
    store = storer(dtype)
    keys, key, value_of = ranking(working_type(dtype), True)
    lowest = keys.type(np.iinfo(keys).min + 1)
    add = inline_jit(lambda a, b: a + b, reassociate=True)
    # Widening each term would halve the SIMD lanes, so a short strip of them is added up in their own type.
    zero = working_type(dtype).type(0)
    strip = _BLOCK if dtype == FP64 else _STRIP

    def rescale_rows(x: Array, out: Array, start: int, stop: int) -> None:
        use_widest_vectors()
        for row in range(start, stop):
            line = x[row]
            results = out[row]
            top = lowest
            total = 0.0
            if has_peak:
                for i in range(line.size):
                    top = max(top, key(height(load(line[i]))))
            shift = shift_of(value_of(top))
            for first in range(0, line.size, strip):
                run = line[first : first + strip]
                kept = results[first:]
                subtotal = zero
                prefetch_ahead(run, min(line.size, _BLOCK))
                prefetch_ahead(kept[:strip], min(line.size, _BLOCK))
                for i in range(run.size):
                    term = term_of(load(run[i]), shift)
                    subtotal = add(subtotal, term)
                    if keeps_terms:
                        kept[i] = term
                total += subtotal
            scale = scale_of(total)
            for i in range(line.size):
                value = load(line[i])
                line_term = load(results[i]) if keeps_terms else term_of(value, shift)
                results[i] = store(result_of(value, line_term, shift, scale))

    return Loop(rescale_rows, (reads(dtype, 2), writes(dtype, 2)))


def _column_step(name: str, dtype: DType) -> Compiled:
    """Return a step that rescales up to `_TILE` neighbouring lines, which run down the rows of a flat array."""
    height, shift_of, term_of, scale_of, result_of, keeps_terms = _rescaling(name, dtype)
    has_peak = height is not None
    if height is None:
        height = shift_of  # This is never called, but the loop needs a step to compile.
    load = loader(dtype)
    store = storer(dtype)
    new_shifts = stack_array(working_type(dtype), _TILE)
    new_totals = stack_array(FP64, _TILE)

    def rescale_columns(x: Array, out: Array, rows: int, order: Array, pitch: int, count: int) -> None:
        """Rescale `count` columns over the rows that `order` lists, or over the first `rows` if it is empty."""
        shifts = new_shifts()
        totals = new_totals()
        subtotals = new_totals()
        for i in range(count):
            shifts[i] = -np.inf
            totals[i] = 0
            subtotals[i] = 0
        if has_peak:
            for row in range(rows):
                run = x[np.uint64((order[row] if order.size else row) * pitch) :]
                for i in range(count):
                    value = height(load(run[i]))
                    shifts[i] = value if value > shifts[i] else shifts[i]
        for i in range(count):
            shifts[i] = shift_of(shifts[i])
        for row in range(rows):
            at = np.uint64((order[row] if order.size else row) * pitch)
            run = x[at:]
            kept = out[at:]
            for i in range(count):
                term = term_of(load(run[i]), shifts[i])
                subtotals[i] += term
                if keeps_terms:
                    kept[i] = term
            if row % _BLOCK == _BLOCK - 1:
                for i in range(count):
                    totals[i] += subtotals[i]
                    subtotals[i] = 0
        for i in range(count):
            totals[i] = scale_of(totals[i] + subtotals[i])
        for row in range(rows):
            at = np.uint64((order[row] if order.size else row) * pitch)
            run = x[at:]
            results = out[at:]
            for i in range(count):
                value = load(run[i])
                term = load(results[i]) if keeps_terms else term_of(value, shifts[i])
                results[i] = store(result_of(value, term, shifts[i], totals[i]))

    return inline_jit(rescale_columns)


@specialised
def _column_loop(name: str, dtype: DType) -> Loop:
    rescale_columns = _column_step(name, dtype)

    def rescale_tiles(
        x: Array, out: Array, length: int, inner: int, width: int, no_order: Array, start: int, stop: int
    ) -> None:
        use_widest_vectors()
        for tile in range(start, stop):
            outer, left = divmod(tile, -(-inner // width))
            at = outer * length * inner + left * width
            rescale_columns(x[at:], out[at:], length, no_order, inner, min(width, inner - left * width))

    return Loop(rescale_tiles, (reads(dtype), writes(dtype), INT, INT, INT, reads(INT64)))


@specialised
def _short_row_loop(name: str, dtype: DType) -> Loop:
    rescale_columns = _column_step(name, dtype)
    new_block = stack_array(storage(dtype), _BLOCK)
    width = _BLOCK // _SHORT_LINE

    def rescale_short_rows(x: Array, out: Array, no_order: Array, start: int, stop: int) -> None:
        use_widest_vectors()
        columns = new_block()
        results = new_block()
        length = x.shape[1]
        for block in range(start, stop):
            rows = x[block * width : (block + 1) * width]
            targets = out[block * width :]
            for position in range(length):
                for i in range(len(rows)):
                    columns[position * width + i] = rows[i, position]
            rescale_columns(columns, results, length, no_order, width, len(rows))
            for position in range(length):
                for i in range(len(rows)):
                    targets[i, position] = results[position * width + i]

    return Loop(rescale_short_rows, (reads(dtype, 2), writes(dtype, 2), reads(INT64)))


def along_axis(name: str, out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    outer, length, inner = layout
    dtype = x.dtype
    nbytes = _PASSES * x.nbytes
    x = stored(x).reshape(outer, -1)
    out = stored(out).reshape(outer, -1)
    if inner > 1:
        width = _TILE if outer * inner >= 8 * _TILE else _TILE // 8  # Narrow tiles give the threads enough to share.
        arguments = x.ravel(), out.ravel(), length, inner, width, IN_ORDER
        parallel_for(_column_loop(name, dtype), outer * -(-inner // width), nbytes, *arguments)
    elif length < _SHORT_LINE and x.size > _BLOCK:
        parallel_for(_short_row_loop(name, dtype), -(-outer * _SHORT_LINE // _BLOCK), nbytes, x, out, IN_ORDER)
    else:
        parallel_for(_row_loop(name, dtype), outer, nbytes, x, out)


@specialised
def _segment_loop(dtype: DType) -> Loop:
    rescale_columns = _column_step("softmax", dtype)

    def rescale_groups(x: Array, out: Array, width: int, starts: Array, order: Array, start: int, stop: int) -> None:
        use_widest_vectors()
        for group in groups_within(starts, start, stop):
            first = starts[group]
            end = starts[group + 1]
            if end <= first:
                continue
            for left in range(0, width, _TILE):
                at = left if order.size else left + first * width
                rescale_columns(x[at:], out[at:], end - first, order[first:end], width, min(_TILE, width - left))

    return Loop(rescale_groups, (reads(dtype), writes(dtype), INT, reads(INT64), reads(INT64)))


def _rescale_groups(out: Array, data: Array, groups: Groups) -> None:
    arguments = stored(data).ravel(), stored(out).ravel(), data.shape[1], groups.starts, groups.order
    nbytes = _PASSES * data.nbytes + 256 * groups.members
    parallel_for(_segment_loop(data.dtype), groups.members + groups.starts.size - 1, nbytes, *arguments)


def segment_softmax(out: Array, data: Array, segment_ids: Array) -> None:
    with_groups(segment_ids, int(segment_ids.max()) + 1, partial(_rescale_groups, out, as_rows(data, 1)))
