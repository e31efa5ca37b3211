"""Builds exact reductions from ONNX Runtime's inexact ones. Axes and segments differ only in how they group values."""

from abc import ABC, abstractmethod

import numpy as np

from opserve_kernels._datatypes import FLOATS, FP32, FP64, INT32, INT64, INTEGERS, UINT32, UINT64, UNSIGNED, DType
from opserve_kernels._ort.graph import Graph, Value

PLAIN_FP64_TERMS = 4096  # A plain sum of more terms could err by over 1e-12 of the sum of magnitudes.
_TOP_BIT = -(2**63)


class Grouping(ABC):
    def __init__(self, g: Graph) -> None:
        self._g = g

    def fold(self, how: str, values: Value) -> Value:
        """Reduce each group by "add", "mul", "max" or "min". Integers are exact, but NaN may be mishandled."""
        return self._g.exact_fold(how, values, self.plain_fold, self.spread)

    @abstractmethod
    def plain_fold(self, how: str, values: Value) -> Value:
        """Do what `fold` does on the CPU provider. On other providers, rely on it only for finite floats."""

    @abstractmethod
    def spread(self, per_group: Value) -> Value:
        """Broadcast each group's value to the members of that group."""

    @abstractmethod
    def count(self) -> Value:
        """Return each group's size as INT64, or 1 for an empty group."""


def as_ordered(g: Graph, x: Value) -> Value:
    """Convert `x` to a type that the max, min and search kernels accept, keeping the order of its values."""
    if x.dtype in FLOATS:
        return g.computable(x)
    if x.dtype == UINT64:
        return g("BitwiseXor", g.cast(x, INT64), _TOP_BIT)
    return g.cast(x, INT64 if x.dtype in (INT64, UINT32) else INT32)


def any_of(g: Graph, groups: Grouping, flags: Value) -> Value:
    return g("Greater", groups.plain_fold("max", g.cast(flags, FP32)), 0)


def _extreme(g: Graph, groups: Grouping, how: str, x: Value) -> Value:
    ordered = as_ordered(g, x)
    best = groups.fold(how, ordered)
    if x.dtype in FLOATS:
        return g.where(any_of(g, groups, g("IsNaN", ordered)), np.nan, best)
    return g("BitwiseXor", best, _TOP_BIT) if x.dtype == UINT64 else best


def _long_fp64_sum(g: Graph, groups: Grouping, x: Value) -> Value:
    """Sum many FP64 terms accurately. Terms rounded to a coarse grid add exactly, and their remainders are tiny."""
    grid = groups.spread(g("Mul", groups.fold("add", g("Abs", x)), 4.0))
    coarse = g("Sub", g("Add", x, grid), grid)
    usable = g.is_finite(coarse)
    rest = g.where(usable, g("Sub", x, coarse), g.constant(0, FP64))
    return g("Add", groups.fold("add", g.where(usable, coarse, x)), groups.fold("add", rest))


def _sum(g: Graph, groups: Grouping, x: Value, long: bool) -> Value:
    if x.dtype == FP64 and long:
        return _long_fp64_sum(g, groups, x)
    return groups.fold("add", g.cast(x, FP64 if x.dtype in FLOATS else INT64))


def _wide_mean(g: Graph, groups: Grouping, x: Value) -> Value:
    """Compute the exact mean of 64-bit integers, by long division of the sums of their halves."""
    low = g("BitwiseAnd", x, 2**32 - 1)
    high = g("Div", g("Sub", x, low), 2**32)
    low_sum = g.cast(_sum(g, groups, low, False), UINT64)
    high_sum = g("Add", g.cast(_sum(g, groups, high, False), x.dtype), g.cast(g("Div", low_sum, 2**32), x.dtype))
    count = g.cast(groups.count(), x.dtype)
    unsigned_count = g.cast(groups.count(), UINT64)
    carried = g("Mod", high_sum, count)
    upper = g("Div", g("Sub", high_sum, carried), count)
    dividend = g("Add", g("Mul", g.cast(carried, UINT64), 2**32), g("BitwiseAnd", low_sum, 2**32 - 1))
    floor = g("Add", g("Mul", g.cast(upper, UINT64), 2**32), g("Div", dividend, unsigned_count))
    toward_zero = g("And", g("Less", upper, 0), g.is_nonzero(g("Mod", dividend, unsigned_count)))
    return g("Add", floor, g.cast(toward_zero, UINT64))


def _mean(g: Graph, groups: Grouping, x: Value, long: bool) -> Value:
    if x.dtype in (INT64, UINT64):
        return _wide_mean(g, groups, x)
    dtype: DType
    if x.dtype in UNSIGNED:
        dtype = UINT64
    elif x.dtype in INTEGERS:
        dtype = INT64
    else:
        dtype = FP64
    return g("Div", g.cast(_sum(g, groups, x, long), dtype), g.cast(groups.count(), dtype))


def reduce_groups(g: Graph, groups: Grouping, name: str, x: Value, long: bool) -> Value:
    """Apply the reduction `name` to each group. `long` says that a group may have over `PLAIN_FP64_TERMS` values."""
    match name:
        case "sum":
            return _sum(g, groups, x, long)
        case "mean":
            return _mean(g, groups, x, long)
        case "prod":
            return groups.fold("mul", g.cast(x, FP64 if x.dtype in FLOATS else INT64))
        case "any":
            return any_of(g, groups, g.is_nonzero(x))
        case "all":
            return g("Not", any_of(g, groups, g("Not", g.is_nonzero(x))))
        case _:
            return _extreme(g, groups, name, x)
