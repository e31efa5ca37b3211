"""The folds that define each reduction. Axis reductions and segment ops run the same folds in different loops."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import (
    BF16,
    BOOL,
    COMPLEX,
    COMPLEX128,
    FLOATS,
    FP16,
    FP32,
    FP64,
    INEXACT,
    INT8,
    INT16,
    INT64,
    INTEGERS,
    UINT8,
    UINT16,
    UINT64,
    UNSIGNED,
    Array,
    DType,
    unsigned_like,
)
from opserve_kernels._memory import charge_memory
from opserve_kernels._native.intrinsics import reinterpret_as
from opserve_kernels._native.jit import Compiled, Loop, inline_jit, reads, specialised, storage, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.values import is_nonzero, loader, ranking, storer

# A plain FP64 sum of this many terms, or of this many such sums, errs by at most 1e-12 of the sum of magnitudes.
FP64_TERMS = 4096
_PARTIAL_SUMS = {FP16: FP32, BF16: FP32, FP32: FP32, BOOL: UINT8, UINT8: UINT16, INT8: INT16}


class Scan(NamedTuple):
    """A way to fold a contiguous run of elements, with an accumulator of its own."""

    start: Any
    step: Compiled  # `step(accumulator, stored_element)` returns the next accumulator.
    end: Compiled  # `end(accumulator)` returns the fold's state.


class Fold(NamedTuple):
    state: DType  # This is the accumulator's type.
    identity: Any
    lift: Compiled  # `lift(stored_element)` returns a state.
    merge: Compiled  # `merge(state, state)` returns their combined state.
    finish: Compiled  # `finish(state, count)` returns the result to store.
    short_circuits: bool = False  # If this is true, any state other than the identity is final.
    partial_sum: DType | None = None  # This narrower type is enough for a sum of a few elements.
    scan: Scan | None = None  # This folds a non-empty run faster than `lift` and `merge` do.


def _wide(dtype: DType) -> DType:
    if dtype in INEXACT:
        return COMPLEX128 if dtype in COMPLEX else FP64
    return UINT64 if dtype in UNSIGNED else INT64


def _arithmetic(state: DType, identity: int, merge: Compiled, source: DType, result: DType) -> Fold:
    load = loader(source)
    store = storer(result)
    cast = state.type
    lift = inline_jit(lambda element: cast(load(element)))
    return Fold(state, cast(identity), lift, merge, inline_jit(lambda total, count: store(total)))


def _sum(source: DType, result: DType) -> Fold:
    fold = _arithmetic(_wide(source), 0, inline_jit(lambda a, b: a + b, reassociate=True), source, result)
    return fold._replace(partial_sum=_PARTIAL_SUMS.get(source))


def _prod(source: DType, result: DType) -> Fold:
    # The factors stay in order, since a regrouped float product can overflow where a plain loop does not.
    return _arithmetic(_wide(source), 1, inline_jit(lambda a, b: a * b), source, result)


def _ordered_fp32_sum(source: DType, result: DType) -> Fold:
    return _arithmetic(FP32, 0, inline_jit(lambda a, b: a + b), source, result)


def _mean(source: DType, result: DType) -> Fold:
    store = storer(result)
    if result in COMPLEX:
        finish = inline_jit(lambda total, count: store(complex(total.real / count, total.imag / count)))
    elif result in FLOATS:
        finish = inline_jit(lambda total, count: store(total / count))
    elif result in UNSIGNED:
        finish = inline_jit(lambda total, count: store(total // np.uint64(count)))
    else:
        # Dividing the magnitude rounds the mean toward zero.
        finish = inline_jit(
            lambda total, count: store(np.sign(total) * np.int64(np.uint64(abs(total)) // np.uint64(count)))
        )
    return _sum(source, result)._replace(finish=finish)


def _high_half_sum(source: DType, result: DType) -> Fold:
    cast = source.type
    return _sum(source, result)._replace(lift=inline_jit(lambda element: cast(element >> cast(32))))


def _compensated(divides: bool, source: DType, result: DType) -> Fold:
    """Return a compensated FP64 sum or mean of any length. The state's imaginary part collects rounding errors."""

    def merge(a: Any, b: Any) -> Any:
        # This is the two-sum algorithm, which gives the exact rounding error of an addition.
        total = a.real + b.real
        taken = total - a.real
        error = (a.real - (total - taken)) + (b.real - taken)
        return complex(total, a.imag + (error + b.imag))

    def finish(state: Any, count: Any) -> Any:
        total = state.real + state.imag if np.isfinite(state.imag) else state.real
        return total / count if divides else total

    lift = inline_jit(lambda element: complex(element, -0.0))
    return Fold(COMPLEX128, 0j, lift, inline_jit(merge), inline_jit(finish))


def _extreme(largest: bool, source: DType, result: DType) -> Fold:
    keys, key, element = ranking(source, largest)
    lowest = keys.type(np.iinfo(keys).min)
    fold = Fold(keys, lowest, key, inline_jit(lambda a, b: max(a, b)), inline_jit(lambda best, count: element(best)))
    if source not in (FP16, BF16, FP32):
        return fold
    signed = keys.type
    unsigned = unsigned_like(keys).type
    to_bits = reinterpret_as(keys)
    from_bits = reinterpret_as(storage(source))
    all_ones = ~unsigned(0)

    # The result, even a NaN, is a minimum or maximum of the raw bits, which take half the instructions of a key.
    def note_extremes(extremes: Any, value: Any) -> Any:
        bits = to_bits(value)
        return max(extremes[0], bits), min(extremes[1], unsigned(bits)), max(extremes[2], unsigned(bits))

    def top_key(extremes: Any) -> Any:
        others = max(key(from_bits(signed(extremes[1]))), key(from_bits(signed(extremes[2]))))
        return max(key(from_bits(extremes[0])), others)

    return fold._replace(scan=Scan((lowest, all_ones, unsigned(0)), inline_jit(note_extremes), inline_jit(top_key)))


def _truth(every: bool, source: DType, result: DType) -> Fold:
    """Return the fold for `all` or `any`. Its state says whether a zero (`all`) or a nonzero (`any`) has been seen."""
    nonzero = is_nonzero(source)
    flags = np.dtype(f"i{min(source.itemsize, 8)}")  # Flags are as wide as elements, so vectors need no packing.
    cast = flags.type
    return Fold(
        flags,
        cast(0),
        inline_jit(lambda element: cast(-1) if nonzero(element) != every else cast(0)),
        inline_jit(lambda a, b: cast(a | b)),
        inline_jit(lambda decided, count: np.uint8((decided != 0) != every)),
        short_circuits=True,
    )


_FOLDS: dict[str, Callable[[DType, DType], Fold]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "all": partial(_truth, True),
    "any": partial(_truth, False),
    "high_half_sum": _high_half_sum,
    "ordered_fp32_sum": _ordered_fp32_sum,
    "compensated_sum": partial(_compensated, False),
    "compensated_mean": partial(_compensated, True),
}


@cache
def fold_for(name: str, source: DType, result: DType) -> Fold:
    return _FOLDS[name](source, result)


def needs_wide_mean(name: str, dtype: DType) -> bool:
    return name == "mean" and dtype.itemsize == 8 and dtype in INTEGERS


@specialised
def _divide_loop(dtype: DType) -> Loop:
    cast = dtype.type
    half = np.uint64(32)

    def divide_wide(out: Array, high_sums: Array, counts: Array, start: int, stop: int) -> None:
        for i in range(start, stop):
            count = max(counts[i if counts.size > 1 else 0], 1)
            low_sum = np.uint64(out[i]) - (np.uint64(high_sums[i]) << half)
            upper, carried = divmod(high_sums[i] + cast(low_sum >> half), cast(count))
            low_dividend = (np.uint64(carried) << half) | (low_sum & np.uint64(0xFFFFFFFF))
            lower, remainder = divmod(low_dividend, np.uint64(count))
            toward_zero = np.uint64(upper < 0 and remainder != 0)
            out[i] = cast((np.uint64(upper) << half) + lower + toward_zero)

    return Loop(divide_wide, (writes(dtype), reads(dtype), reads(INT64)))


def wide_mean(out: Array, reduce: Callable[[str, Array], None], counts: Array) -> None:
    """Compute the exact mean of 64-bit integers, by long division of the wrapped sum and the sum of the high halves.

    `reduce(fold, target)` runs a fold. `counts` has one item, or one for each element of `out`.
    """
    charge_memory(out.nbytes)
    high_sums = np.empty_like(out)
    reduce("high_half_sum", high_sums)
    reduce("sum", out)
    parallel_for(_divide_loop(out.dtype), out.size, 8 * out.nbytes, out.reshape(-1), high_sums.reshape(-1), counts)
