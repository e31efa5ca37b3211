"""The 15 numeric datatypes and BYTES, as NumPy dtypes under their protocol names."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

DATATYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "COMPLEX64": np.dtype(np.complex64),
    "COMPLEX128": np.dtype(np.complex128),
}
BYTES: DType = np.dtype(object)  # Each element is a `bytes` object. An op takes these only if it says so.
NAMES = {dtype: name for name, dtype in DATATYPES.items()} | {BYTES: "BYTES"}

(BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FP16, BF16, FP32, FP64, COMPLEX64, COMPLEX128) = (
    DATATYPES.values()
)

UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
SIGNED = frozenset({INT8, INT16, INT32, INT64})
INTEGERS = UNSIGNED | SIGNED
HALVES = frozenset({FP16, BF16})
FLOATS = HALVES | {FP32, FP64}
COMPLEX = frozenset({COMPLEX64, COMPLEX128})
INEXACT = FLOATS | COMPLEX
INDICES = frozenset({INT32, INT64})  # Kernels get their indices in one of these types.
EVERY = frozenset(DATATYPES.values())
ORDERED = EVERY - COMPLEX
_COMPONENTS = {COMPLEX64: FP32, COMPLEX128: FP64}


def names_of(dtypes: frozenset[DType]) -> list[str]:
    """Return the protocol names of a set of dtypes, in the order of `DATATYPES`."""
    return [name for dtype, name in NAMES.items() if dtype in dtypes]


@cache
def unsigned_like(dtype: DType) -> DType:
    """Return the unsigned integer type of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def component(dtype: DType) -> DType:
    """Return the type of a complex type's parts. Any other type is returned unchanged."""
    return _COMPONENTS.get(dtype, dtype)


def working_type(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is done."""
    return FP32 if dtype in HALVES else dtype


def computable_type(dtype: DType) -> DType:
    """Return a type that holds every value of `dtype` and supports arithmetic, which BOOL and 16-bit floats lack."""
    return UINT8 if dtype == BOOL else working_type(dtype)


def exact_common_type(first: DType, second: DType) -> DType | None:
    """Return a real type that supports arithmetic and holds every value of both types, or None if there is none."""
    if first in COMPLEX or second in COMPLEX:
        return None
    common = np.promote_types(computable_type(first), computable_type(second))
    if common == FP64 and {first, second} & {INT64, UINT64}:  # FP64 would round large integers.
        return None
    return common
