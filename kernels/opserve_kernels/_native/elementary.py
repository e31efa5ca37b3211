"""Steps for exp and log in FP32 and FP64. They have no branches or calls, so loops around them use SIMD."""

import math
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, DType
from opserve_kernels._native.intrinsics import multiply_add, polynomial, reinterpret_as
from opserve_kernels._native.jit import Compiled, inline_jit

_LN2 = sum(Fraction(2, (2 * k + 1) * 3 ** (2 * k + 1)) for k in range(40))  # This is the series of 2 * atanh(1/3).


def _split_ln2(dtype: DType) -> tuple[Any, Any]:
    """Return two numbers that add up to ln 2. The first has so few digits that an exponent times it is exact."""
    grid = 2 ** (np.finfo(dtype).nmant - np.finfo(dtype).nexp - 1)
    high = Fraction(round(_LN2 * grid), grid)
    return dtype.type(float(high)), dtype.type(float(_LN2 - high))


@cache
def exponential(dtype: DType, never_positive: bool = False) -> Compiled:
    """Return exp as 2^n * exp(r), where r is at most half of ln 2, so that a short Taylor series is enough.

    2^n itself could overflow or vanish where the result does not, so it is applied as two factors. If x is
    `never_positive`, one of them can be a constant within the series.
    """
    real = dtype.type
    integer = np.dtype(f"i{dtype.itemsize}").type
    limits = np.finfo(dtype)
    to_bits = reinterpret_as(np.dtype(integer))
    from_bits = reinterpret_as(dtype)
    boost = 64 if never_positive else 0
    degree = 7 if dtype == FP32 else 13
    series = polynomial(dtype, *(2.0**-boost / math.factorial(power) for power in range(degree, -1, -1)))
    ln2_high, ln2_low = _split_ln2(dtype)
    log2_e = real(1 / _LN2)
    lowest = real(math.log(limits.smallest_subnormal) - 1)
    highest = real(math.log(limits.max) + 1)
    digits = limits.nmant
    bias = limits.maxexp - 1
    # Adding this rounds a number to a whole one, which then lies in the low bits as a float's exponent.
    shifter = real(1.5 * 2**digits + bias + boost)

    def exp(x: Any) -> Any:
        x = lowest if x < lowest else x
        if not never_positive:
            x = highest if x > highest else x
        shifted = multiply_add(x, log2_e, shifter)
        whole = shifted - shifter
        exponent = to_bits(shifted)
        power = series(multiply_add(whole, -ln2_low, multiply_add(whole, -ln2_high, x)))
        if never_positive:
            return power * from_bits(integer(exponent << digits))
        half = integer(integer(exponent - to_bits(shifter)) >> 1)
        return power * from_bits(integer((half + bias) << digits)) * from_bits(integer((exponent - half) << digits))

    return inline_jit(exp)


@cache
def logarithm(dtype: DType) -> Compiled:
    """Return log as n * ln 2 + log(1 + f), where 1 + f is within a factor of sqrt(2) of 1, by the series of atanh."""
    real = dtype.type
    integer = np.dtype(f"i{dtype.itemsize}").type
    limits = np.finfo(dtype)
    to_bits = reinterpret_as(np.dtype(integer))
    from_bits = reinterpret_as(dtype)
    terms = 4 if dtype == FP32 else 10
    series = polynomial(dtype, *(2 / (2 * k + 1) for k in range(terms, 0, -1)))
    ln2_high, ln2_low = _split_ln2(dtype)
    digits = limits.nmant
    smallest = limits.smallest_normal
    root_half = real(math.sqrt(0.5))
    boost = real(2**digits)

    def log(x: Any) -> Any:
        bits = to_bits(x * boost if x < smallest else x)
        n = integer(integer(bits - to_bits(root_half)) >> digits)
        f = from_bits(integer(bits - (n << digits))) - real(1)
        whole = real(np.int32(n - digits if x < smallest else n))
        s = f / (f + real(2))
        result = whole * ln2_high + (f - (s * (f - s * s * series(s * s)) - whole * ln2_low))
        infinity_or_nan = x if x > 0 else real(np.nan)
        special = real(-np.inf) if x == 0 else infinity_or_nan
        return result if (x > 0) & (x < np.inf) else special

    return inline_jit(log)
