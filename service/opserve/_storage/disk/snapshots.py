"""Snapshot files. Each is written once, under a new name, and is on disk before the catalogue names it."""

import io
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from opserve._storage.formats.npy import MAX_HEADER_BYTES, read_header, write_header
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._api import BF16, UINT16, Array, DType, TensorSpec

_PIECE = 1 << 22
# A table has a spec for each column, and its snapshot is their .npy files, one after the other.
StoredSpec: TypeAlias = TensorSpec | Mapping[str, TensorSpec]


@dataclass
class Snapshot:
    file: str
    checksum: int  # This is the CRC-32 of the whole file.
    spec: StoredSpec
    committed: bool = False


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _file_type(dtype: DType) -> DType:
    return UINT16 if dtype == BF16 else dtype


def _with_headers(spec: StoredSpec, pieces: Iterator[Buffer]) -> Iterator[Buffer]:
    arrays = [spec] if isinstance(spec, TensorSpec) else spec.values()
    for array in arrays:
        yield write_header(_file_type(array.dtype), array.shape)
        left = array.nbytes
        while left:
            piece = next(pieces)
            yield piece
            left -= len(piece)


def write_snapshot(folder: Path, spec: StoredSpec, pieces: Iterable[Buffer]) -> Snapshot:
    path = folder / f"{uuid.uuid4().hex}.npy"
    try:
        with path.open("xb") as file:
            checksum = 0
            for piece in _with_headers(spec, iter(pieces)):
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return Snapshot(path.name, checksum, spec)


def _read_array(file: io.BufferedReader, into: Array, checksum: int) -> int:
    """Fill an array from the file's position on, and return the checksum so far."""
    position = file.tell()
    start = file.read(MAX_HEADER_BYTES)
    header = read_header(start)
    if (header.dtype, header.shape) != (_file_type(into.dtype), into.shape):
        raise ValueError("its datatype or shape is not the catalogue's")
    file.seek(position + header.size)
    checksum = zlib.crc32(start[: header.size], checksum)
    memory = memoryview(to_bytes(into))
    for at in range(0, len(memory), _PIECE):
        piece = memory[at : at + _PIECE]
        if file.readinto(piece) != len(piece):
            raise ValueError("it has the wrong length")
        checksum = zlib.crc32(piece, checksum)
    return checksum


def read_snapshot(path: Path, checksum: int, into: Sequence[Array]) -> None:
    """Fill arrays from a snapshot. Raise ValueError or OSError if the file is not as it was written."""
    found = 0
    with path.open("rb") as file:
        for array in into:
            found = _read_array(file, array, found)
        if file.read(1):
            raise ValueError("it has the wrong length")
    if found != checksum:
        raise ValueError("its checksum is wrong")
