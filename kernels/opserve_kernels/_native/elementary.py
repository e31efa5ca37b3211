"""Steps for exp and log in FP32 and FP64. They have no branches or calls, so loops around them use SIMD."""

import math
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, DType
from opserve_kernels._native.intrinsics import polynomial, reinterpret_as
from opserve_kernels._native.jit import Compiled, inline_jit

_LN2 = sum(Fraction(2, (2 * k + 1) * 3 ** (2 * k + 1)) for k in range(40))  # This is the series of 2 * atanh(1/3).


def _split_ln2(dtype: DType) -> tuple[Any, Any]:
    """Return two numbers that add up to ln 2. The first has so few digits that an exponent times it is exact."""
    grid = 2 ** (np.finfo(dtype).nmant - np.finfo(dtype).nexp - 1)
    high = Fraction(round(_LN2 * grid), grid)
    return dtype.type(float(high)), dtype.type(float(_LN2 - high))


@cache
def exponential(dtype: DType) -> Compiled:
    """Return exp as 2^n * exp(r), where r is at most half of ln 2, so that a short Taylor series is enough."""
    real, integer, limits = dtype.type, np.dtype(f"i{dtype.itemsize}").type, np.finfo(dtype)
    to_bits, from_bits = reinterpret_as(np.dtype(integer)), reinterpret_as(dtype)
    series = polynomial(dtype, *(1 / math.factorial(power) for power in range(7 if dtype == FP32 else 13, -1, -1)))
    (ln2_high, ln2_low), log2_e = _split_ln2(dtype), real(1 / _LN2)
    lowest, highest = real(math.log(limits.smallest_subnormal) - 1), real(math.log(limits.max) + 1)
    digits, bias = limits.nmant, limits.maxexp - 1
    shifter = real(1.5 * 2**digits)  # Adding this rounds a number to a whole one, which then lies in the low bits.

    def exp(x: Any) -> Any:
        x = lowest if x < lowest else highest if x > highest else x
        shifted = x * log2_e + shifter
        whole, n = shifted - shifter, integer(to_bits(shifted) - to_bits(shifter))
        half = integer(n >> 1)  # 2^n itself could overflow or vanish where the result does not.
        power = series((x - whole * ln2_high) - whole * ln2_low)
        return power * from_bits(integer((half + bias) << digits)) * from_bits(integer((n - half + bias) << digits))

    return inline_jit(exp)


@cache
def logarithm(dtype: DType) -> Compiled:
    """Return log as n * ln 2 + log(1 + f), where 1 + f is within a factor of sqrt(2) of 1, by the series of atanh."""
    real, integer, limits = dtype.type, np.dtype(f"i{dtype.itemsize}").type, np.finfo(dtype)
    to_bits, from_bits = reinterpret_as(np.dtype(integer)), reinterpret_as(dtype)
    series = polynomial(dtype, *(2 / (2 * k + 1) for k in range(4 if dtype == FP32 else 10, 0, -1)))
    (ln2_high, ln2_low), digits, smallest = _split_ln2(dtype), limits.nmant, limits.smallest_normal
    root_half, boost = real(math.sqrt(0.5)), real(2**digits)

    def log(x: Any) -> Any:
        bits = to_bits(x * boost if x < smallest else x)
        n = integer(integer(bits - to_bits(root_half)) >> digits)
        f = from_bits(integer(bits - (n << digits))) - real(1)
        whole, s = real(np.int32(n - digits if x < smallest else n)), f / (f + real(2))
        result = whole * ln2_high + (f - (s * (f - s * s * series(s * s)) - whole * ln2_low))
        special = real(-np.inf) if x == 0 else x if x > 0 else real(np.nan)
        return result if (x > 0) & (x < np.inf) else special

    return inline_jit(log)
