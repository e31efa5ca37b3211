"""Steps that turn a stored element into a value to compute with, and back."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import BF16, BOOL, FLOATS, FP16, FP32, FP64, HALVES, INT32, UINT8, DType, working_type
from opserve_kernels._native.intrinsics import has_fp16_conversion, narrow_to_fp16, prefetch, reinterpret_as, widen_fp16
from opserve_kernels._native.jit import Compiled, inline_jit, storage

_float_from_bits = reinterpret_as(FP32)
_bits_of_float = reinterpret_as(INT32)
_CACHE_LINE = 64
_PREFETCHED_BYTES = 512  # The hardware prefetcher takes over for the rest of a row.


@inline_jit
def _widen_bf16(bits: Any) -> Any:
    return _float_from_bits(np.int32(np.int32(bits) << 16))


@inline_jit
def _widen_fp16_in_software(bits: Any) -> Any:
    shifted = np.int32((bits & 0x7FFF) << 13)
    finite = _bits_of_float(_float_from_bits(shifted) * np.float32(2.0**112))
    magnitude = np.int32(shifted | 0x7F800000) if shifted >= 0x0F800000 else finite
    return _float_from_bits(np.int32(magnitude | (np.int32(bits) & -0x80000000)))


@inline_jit
def _round_to_bf16(value: Any) -> Any:
    single = np.float32(value)
    bits = _bits_of_float(single)
    nearest_even = np.int16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return nearest_even if single == single else np.int16(0x7FC0)


@inline_jit
def _round_to_fp16(value: Any) -> Any:
    bits = _bits_of_float(np.float32(value))
    magnitude = np.int32(bits & 0x7FFFFFFF)
    # Adding 0.5 leaves a subnormal's rounded digits at the bottom of the mantissa.
    subnormal = np.int32(_bits_of_float(_float_from_bits(magnitude) + np.float32(0.5)) - 0x3F000000)
    normal = np.int32((magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13)
    finite = subnormal if magnitude < 0x38800000 else min(normal, np.int32(0x7C00))
    return np.int16((np.int32(0x7E00) if magnitude > 0x7F800000 else finite) | ((bits >> 16) & 0x8000))


@inline_jit
def unchanged(value: Any) -> Any:
    return value


@cache
def loader(dtype: DType) -> Compiled:
    """Return a step that turns a stored element into a number. FP16 and BF16 become FP32, and a BOOL byte 0 or 1."""
    if dtype == FP16:
        return widen_fp16 if has_fp16_conversion() else _widen_fp16_in_software
    if dtype == BOOL:
        return inline_jit(lambda byte: np.uint8(byte != 0))
    return _widen_bf16 if dtype == BF16 else unchanged


@cache
def storer(dtype: DType) -> Compiled:
    """Return a step that turns a number into a stored element. Floats round to nearest even, and integers wrap."""
    if dtype == FP16 and has_fp16_conversion():
        return inline_jit(lambda value: narrow_to_fp16(np.float32(value)))
    if dtype in HALVES:
        return _round_to_fp16 if dtype == FP16 else _round_to_bf16
    cast = storage(dtype).type
    return inline_jit(lambda value: cast(value))


@inline_jit
def _to_odd_fp32(value: Any) -> Any:
    """Round FP64 toward zero, and set the last bit if that lost anything, so that a second rounding is still right."""
    single = np.float32(value)
    odd = np.int32(np.int32(_bits_of_float(single) - (abs(single) > abs(value))) | 1)
    is_inexact = abs(single) < abs(value) or abs(single) > abs(value)  # Unlike `!=`, this is false for NaN.
    return _float_from_bits(odd) if is_inexact else single


@cache
def reader(source: DType, target: DType) -> Compiled:
    """Return a step that turns a stored element into a number of the type in which `target` is computed."""
    load = loader(source)
    cast = storage(working_type(target)).type
    return inline_jit(lambda element: cast(load(element)))


def converter(source: DType, target: DType) -> Compiled:
    """Return a step that turns a stored element of one real type into one of another, as NumPy's `astype` does."""
    load = loader(source)
    store = storer(target)
    if target == BOOL:
        return is_nonzero(source)
    if (source, target) == (FP64, FP16):
        return inline_jit(lambda element: store(_to_odd_fp32(element)))
    return unchanged if source == target else inline_jit(lambda element: store(load(element)))


@cache
def is_nonzero(dtype: DType) -> Compiled:
    if dtype in HALVES:
        return inline_jit(lambda bits: np.int16(bits & 0x7FFF) != 0)
    zero = storage(dtype).type(0)
    return inline_jit(lambda value: value != zero)


class Ranking(NamedTuple):
    """A map from elements to integer keys, of which the largest wins. Unlike a float max with NaN, that vectorises."""

    dtype: DType
    key: Compiled
    element: Compiled  # This is the inverse of `key`.


@cache
def ranking(dtype: DType, largest: bool) -> Ranking:
    """Return the ranking for a maximum or a minimum. In both, NaN gets the top key, and 0.0 and -0.0 share a key."""
    if dtype not in FLOATS:
        integer = storage(dtype).type
        load = loader(dtype)
        flip = integer(0) if largest else ~integer(0)
        return Ranking(
            UINT8 if dtype == BOOL else dtype,
            inline_jit(lambda value: integer(load(value) ^ flip)),
            inline_jit(lambda key: integer(key ^ flip)),
        )
    keys = np.dtype(f"i{dtype.itemsize}")
    signed = keys.type
    to_bits = reinterpret_as(keys)
    from_bits = reinterpret_as(storage(dtype))
    top = signed(np.iinfo(keys).max)
    sign = signed(np.iinfo(keys).min)
    infinity = np.array(np.inf, dtype).view(keys)[()]

    def key(value: Any) -> Any:
        bits = to_bits(value)
        magnitude = signed(bits & top)
        ordered = signed(-magnitude) if (bits < 0) == largest else magnitude
        return top if magnitude > infinity else ordered

    def element(key: Any) -> Any:
        magnitude = signed(abs(key))
        is_negative = key < 0 if largest else key > 0
        return from_bits(signed(magnitude | sign) if is_negative else magnitude)

    return Ranking(keys, inline_jit(key), inline_jit(element))


@inline_jit
def wrapped(index: Any, size: Any) -> Any:
    """Make a checked index non-negative. The result is unsigned, so Numba skips its own negative-index test."""
    return np.uint64(index + size if index < 0 else np.int64(index))


@inline_jit
def prefetch_span(array: Any, first: int, nbytes: int) -> None:
    for offset in range(0, nbytes, _CACHE_LINE):
        prefetch(array, first + offset)
    if nbytes > 8:  # A table can start at any address, so a span of several numbers may reach another cache line.
        prefetch(array, first + nbytes - 1)


@inline_jit
def prefetch_row(row: Any) -> None:
    prefetch_span(row, 0, min(row.size * row.itemsize, _PREFETCHED_BYTES))
