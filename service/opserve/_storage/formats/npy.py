"""NumPy's .npy and .npz files. Only headers are parsed, so nothing is ever unpickled."""

import io
import re
import threading
import zipfile
from collections.abc import Mapping
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from opserve_client._wire.tensors import (
    BYTES,
    NAMES,
    Buffer,
    UnrepresentableError,
    WireError,
    canonical,
    checked_shape,
    from_bytes,
    to_bytes,
)
from opserve_kernels._api import BF16, Array, Cost, DType, Shape, charge_memory, text_cost

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 10_000 + 12  # This is NumPy's own limit, after the magic bytes, the version and the length.
_PARSING = threading.Lock()  # NumPy uses the ast module, which on Python 3.11 fails in two threads at once.
_USUAL_HEADER_BYTES = 128
_TEXT_TYPE = re.compile(rb"'descr': '.?[SU]")


class Header(NamedTuple):
    dtype: DType  # This has the file's byte order.
    shape: Shape
    fortran_order: bool
    size: int


def is_npy(data: Buffer) -> bool:
    return data[: len(MAGIC)] == MAGIC


def read_header(data: Buffer) -> Header:
    stream = io.BytesIO(data[:MAX_HEADER_BYTES])
    try:
        major, _ = np.lib.format.read_magic(stream)
        if major not in (1, 2, 3):
            raise ValueError(f"its format version is {major}")
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        with _PARSING:
            shape, fortran_order, dtype = read(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise WireError(f"the .npy header cannot be read: {str(error)[:200]}") from None
    if dtype.hasobject:
        raise WireError("the .npy file holds pickled objects, which are refused; save an array of numbers or strings")
    if dtype == np.dtype("V2"):
        raise WireError(
            "the .npy file does not say what its 2-byte values are; send BF16 in the protocol's binary form"
        )
    if not dtype.itemsize or (dtype.kind not in "SU" and dtype.newbyteorder("=") not in NAMES):
        raise WireError(f"the .npy file holds NumPy's {dtype}, which is not a supported datatype")
    return Header(dtype, checked_shape(shape), fortran_order, stream.tell())


def reading_cost(data: Buffer) -> Cost:
    """Estimate `read_npy`. Only text and Fortran order need more than a view, or one copy."""
    header = bytes(data[:_USUAL_HEADER_BYTES])
    is_plain = b"'fortran_order': False" in header and not _TEXT_TYPE.search(header)
    return Cost(len(data)) if is_plain else text_cost(len(data))


def read_npy(data: memoryview) -> Array:
    dtype, shape, fortran_order, size = read_header(data)
    try:
        if fortran_order:
            return canonical(from_bytes(data[size:], dtype, shape[::-1], charge_memory).T, charge_memory)
        return from_bytes(data[size:], dtype, shape, charge_memory)
    except WireError as error:
        raise WireError(f"the .npy file is not valid: {error}") from None


def write_header(dtype: DType, shape: Shape) -> bytes:
    if dtype in (BF16, BYTES):
        raise UnrepresentableError(
            f"a .npy file cannot hold {NAMES[dtype]}; ask for the protocol's form, as Accept: application/json does"
        )
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def write_npy(tensor: Array) -> list[Buffer]:
    return [write_header(tensor.dtype, tensor.shape), to_bytes(tensor)]


def write_npz(tensors: Mapping[str, Array]) -> list[Buffer]:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.writelines(write_npy(tensor))
    return [stream.getbuffer()]
