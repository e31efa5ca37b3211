"""The 15 datatypes, as NumPy dtypes under their protocol names."""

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
NAMES = {dtype: name for name, dtype in DATATYPES.items()}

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
INDICES = frozenset({INT32, INT64})
EVERY = frozenset(NAMES)
_COMPONENTS = {COMPLEX64: FP32, COMPLEX128: FP64}


def names_of(dtypes: frozenset[DType]) -> list[str]:
    """The protocol names of a set of dtypes, in the usual order."""
    return [name for name, dtype in DATATYPES.items() if dtype in dtypes]


@cache
def unsigned_like(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def component(dtype: DType) -> DType:
    """The type of a complex number's parts; any other type is its own."""
    return _COMPONENTS.get(dtype, dtype)


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on this one is done in."""
    return FP32 if dtype in HALVES else dtype


def exact_common_type(first: DType, second: DType) -> DType | None:
    """A real type with arithmetic that holds every value of both types, if there is one."""
    if first in COMPLEX or second in COMPLEX:
        return None
    common = np.promote_types(*(FP32 if t in HALVES else UINT8 if t == BOOL else t for t in (first, second)))
    return None if common == FP64 and {first, second} & {INT64, UINT64} else common
