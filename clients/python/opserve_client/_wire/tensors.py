"""Datatypes, shapes, and tensors as raw bytes."""

import math
import reprlib
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Buffer: TypeAlias = bytes | memoryview
# This is called with a copy's size in bytes before the copy is made, and may raise to refuse it.
ReserveMemory: TypeAlias = Callable[[int], object]

MAX_RANK = 32
BYTES: DType = np.dtype(object)
DATATYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype("uint8"),
    "UINT16": np.dtype("uint16"),
    "UINT32": np.dtype("uint32"),
    "UINT64": np.dtype("uint64"),
    "INT8": np.dtype("int8"),
    "INT16": np.dtype("int16"),
    "INT32": np.dtype("int32"),
    "INT64": np.dtype("int64"),
    "FP16": np.dtype("float16"),
    "FP32": np.dtype("float32"),
    "FP64": np.dtype("float64"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "COMPLEX64": np.dtype("complex64"),
    "COMPLEX128": np.dtype("complex128"),
    "BYTES": BYTES,
}
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_PLAIN = frozenset(dtype for dtype in NAMES if dtype.kind not in "Ob")  # Any bits are a valid value of these.

ALIGNMENT = 64
_BYTES_PER_STRING = 128  # Each string takes about this much memory in addition to its characters.
_LENGTH = struct.Struct("<I")


class WireError(ValueError):
    """A message is malformed."""


class UnrepresentableError(WireError):
    """A tensor cannot be written in the chosen format."""


class LimitError(WireError):
    """A message exceeds a limit."""


def reserve_nothing(nbytes: int) -> None:
    pass


def show(value: object) -> str:
    """Return a repr that is short enough for an error message."""
    if isinstance(value, str):
        return repr(value[:140])
    return reprlib.repr(value)


def aligned_buffer(size: int, aligned_at: int = 0, empty: Callable[..., Array] = np.empty) -> memoryview:
    """Allocate an uninitialised buffer in which the byte at `aligned_at` starts a cache line."""
    memory = empty((size + ALIGNMENT,), DATATYPES["UINT8"])
    address = memory.__array_interface__["data"][0]
    skip = -(address + aligned_at) % ALIGNMENT
    return memory.data[skip : skip + size]


def _invalid_shape(shape: object) -> WireError:
    return WireError(f"shape must be a list of sizes that are not negative, not {show(shape)}")


def checked_shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, (list, tuple)):
        raise _invalid_shape(shape)
    sizes = []
    count = 1
    for size in shape:
        if type(size) is float and size.is_integer():  # Some JSON writers give every number a decimal point.
            size = int(size)
        if type(size) is not int or size < 0:
            raise _invalid_shape(shape)
        sizes.append(size)
        if size and len(sizes) <= MAX_RANK:
            count *= size
    if len(sizes) > MAX_RANK:
        raise WireError(f"rank {len(sizes)} is over the limit of {MAX_RANK}")
    if count >= 2**59:  # NumPy cannot represent such a shape, even if another size is 0.
        raise WireError(f"shape {sizes} is too large")
    return tuple(sizes)


def _encoded(item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise WireError(f"{show(item)} is not text or bytes, and NumPy found no numeric type for it")
    try:
        return item.encode() if isinstance(item, str) else bytes(item)
    except UnicodeEncodeError:
        raise WireError(f"{show(item)} is not valid Unicode") from None


def canonical(array: Array, reserve: ReserveMemory = reserve_nothing) -> Array:
    """Return `array` in the protocol's form: C order, aligned, native byte order, BOOL as 0 or 1, and text as bytes."""
    dtype = array.dtype
    flags = array.flags
    if dtype in _PLAIN and flags.c_contiguous and flags.aligned:
        return array
    if dtype.kind in "OSUT":
        if dtype.kind == "U":  # Text from a file may hold invalid code points, which NumPy does not check.
            characters = np.frombuffer(array.ravel(), np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
            highest = int(characters.max(initial=0))
            if highest > sys.maxunicode:
                raise WireError(f"the text holds {highest:#x}, which is not valid Unicode")
        reserve(array.size * _BYTES_PER_STRING + 2 * array.nbytes)
        strings = map(_encoded, array.ravel().tolist())
        return np.fromiter(strings, BYTES, array.size).reshape(array.shape)
    if not array.dtype.isnative:
        reserve(array.nbytes)
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not (flags.c_contiguous and flags.aligned):
        reserve(array.nbytes)
        array = array.copy()
    if array.dtype not in NAMES:
        raise WireError(f"NumPy's {array.dtype} is not a supported datatype")
    if array.dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        reserve(array.nbytes)
        return np.asarray(array.view(np.uint8) != 0)
    return array


def from_bytes(
    data: memoryview, dtype: DType, shape: tuple[int, ...], reserve: ReserveMemory = reserve_nothing
) -> Array:
    """Return a tensor that is a view over `data`, or a copy if a view would not be canonical."""
    count = math.prod(shape)
    if dtype.hasobject:
        reserve(min(count, len(data)) * _BYTES_PER_STRING + len(data))
        return _strings_from_bytes(data, count).reshape(shape)
    if len(data) != count * dtype.itemsize:
        name = NAMES.get(dtype, dtype)
        raise WireError(f"{name} {list(shape)} takes {count * dtype.itemsize} bytes, but {len(data)} were sent")
    return canonical(np.ndarray(shape, dtype, data), reserve)


def _strings_from_bytes(data: memoryview, count: int) -> Array:
    mismatch = WireError(f"{len(data)} bytes are not {count} BYTES elements, each after its 4-byte length")
    if count * _LENGTH.size > len(data):
        raise mismatch
    strings = np.empty(count, BYTES)
    at = 0
    for index in range(count):
        start = at + _LENGTH.size
        if start > len(data):
            raise mismatch
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings[index] = bytes(data[start:at])
    if at != len(data):
        raise mismatch
    return strings


def to_bytes(array: Array) -> Buffer:
    """Return a canonical array's bytes. The result is a view, unless the datatype is BYTES."""
    if array.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(item)) + item for item in array.flat)
    return array.reshape(-1).view(np.uint8).data
