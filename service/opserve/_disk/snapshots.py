"""Snapshot files. Each is written once, under a new name, and is on disk before the catalogue names it."""

import os
import uuid
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opserve._formats.npy import MAX_HEADER_BYTES, read_header, write_header
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._api import BF16, UINT16, Array, DType, TensorSpec

_PIECE = 1 << 22


@dataclass
class Snapshot:
    file: str
    checksum: int  # This is the CRC-32 of the whole file.
    spec: TensorSpec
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


def write_snapshot(folder: Path, spec: TensorSpec, pieces: Iterable[Buffer]) -> Snapshot:
    path = folder / f"{uuid.uuid4().hex}.npy"
    try:
        with path.open("xb") as file:
            header = write_header(_file_type(spec.dtype), spec.shape)
            file.write(header)
            checksum = zlib.crc32(header)
            for piece in pieces:
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return Snapshot(path.name, checksum, spec)


def read_snapshot(path: Path, checksum: int, into: Array) -> None:
    """Fill an array from a snapshot. Raise ValueError or OSError if the file is not as it was written."""
    with path.open("rb") as file:
        start = file.read(MAX_HEADER_BYTES)
        header = read_header(start)
        if (header.dtype, header.shape) != (_file_type(into.dtype), into.shape):
            raise ValueError("its datatype or shape is not the catalogue's")
        if os.fstat(file.fileno()).st_size != header.size + into.nbytes:
            raise ValueError("it has the wrong length")
        file.seek(header.size)
        found, memory = zlib.crc32(start[: header.size]), memoryview(to_bytes(into))
        for at in range(0, len(memory), _PIECE):
            file.readinto(memory[at : at + _PIECE])
            found = zlib.crc32(memory[at : at + _PIECE], found)
    if found != checksum:
        raise ValueError("its checksum is wrong")
