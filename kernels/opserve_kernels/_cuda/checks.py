"""Checks the values that have a rule, on the GPU."""

from typing import Any

from opserve_kernels._catalogue.declaration import Bounds, Fits, Nonzero, Offsets, ValueRule
from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import capacity_for, ceil_div, padded
from opserve_kernels._cuda.programs import C_TYPES, PACK_BYTES
from opserve_kernels._datatypes import INT32
from opserve_kernels._native.bounds import limits_of
from opserve_kernels._placement import DeviceTensor

_BYTES_PER_THREAD = 4 * PACK_BYTES


def _struct_of(rule: ValueRule, x: DeviceTensor) -> tuple[str, Any]:
    """Return the name and the fields of a rule in checks.cu."""
    match rule:
        case Bounds(_, sizes, wraps, padding):
            fields = wraps, padding is not None, padding, len(sizes), padded(sizes)
            return f"InBounds<{capacity_for(len(sizes))}>", fields
        case Offsets(_, length):
            return "AreOffsets", length
        case Fits():
            return "Between", limits_of(x.dtype, rule).tolist()
        case Nonzero():
            return "IsNonzero", 0
    return "IsNotNegative", 0


def flag_breach(x: DeviceTensor, rule: ValueRule) -> DeviceTensor:
    card = card_of(x)
    name, fields = _struct_of(rule, x)
    flag = card.filled(INT32, (), 0)
    threads = ceil_div(x.nbytes, _BYTES_PER_THREAD)
    card.launch("checks.cu", f"Check<{name}, {C_TYPES[x.dtype]}>", threads, flag, x, x.size, fields)
    return flag
