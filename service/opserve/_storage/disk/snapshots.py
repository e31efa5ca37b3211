"""Snapshot files. Each is written once, under a new name, and is on disk before the catalogue names it."""

import io
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from opserve._storage.formats.npy import MAX_HEADER_BYTES, read_header, write_header
from opserve._storage.formats.table_schema import Definition, stored_columns
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._api import BF16, UINT8, UINT16, Array, DType, TensorSpec

_PIECE = 1 << 22


class TableLayout(NamedTuple):
    """A table's snapshot is a .npy file for each stored column, one after the other.

    The file of a column of texts is a vector of bytes, in which each text comes after its length.
    """

    definition: Definition
    rows: int
    text_bytes: Mapping[str, int]

    def arrays(self) -> Iterator[TensorSpec]:
        for name, column in stored_columns(self.definition.schema).items():
            if column.is_text:
                yield TensorSpec(UINT8, (self.text_bytes[name],))
            else:
                yield TensorSpec(column.dtype, (self.rows, *column.shape))


class TextTarget(NamedTuple):
    """Takes a snapshot's column of texts. `fill` is given a function that reads the column's next bytes."""

    nbytes: int
    fill: Callable[[Callable[[int], bytes]], None]


StoredSpec: TypeAlias = TensorSpec | TableLayout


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
    arrays = [spec] if isinstance(spec, TensorSpec) else spec.arrays()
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


def _skip_header(file: io.BufferedReader, spec: TensorSpec, checksum: int) -> int:
    """Check the header at the file's position, and return the checksum so far."""
    position = file.tell()
    start = file.read(MAX_HEADER_BYTES)
    header = read_header(start)
    if (header.dtype, header.shape) != (_file_type(spec.dtype), spec.shape):
        raise ValueError("its datatype or shape is not the catalogue's")
    file.seek(position + header.size)
    return zlib.crc32(start[: header.size], checksum)


def _fill(file: io.BufferedReader, pieces: Iterable[memoryview], checksum: int) -> int:
    for piece in pieces:
        if file.readinto(piece) != len(piece):
            raise ValueError("it has the wrong length")
        checksum = zlib.crc32(piece, checksum)
    return checksum


def read_snapshot(path: Path, checksum: int, into: Sequence[Array | TextTarget]) -> None:
    """Fill arrays and texts from a snapshot. Raise ValueError or OSError if the file is not as it was written."""
    found = 0
    text_starts = []
    with path.open("rb") as file:
        for target in into:
            starts = range(0, target.nbytes, _PIECE)
            if isinstance(target, TextTarget):  # Its lengths cannot be trusted before the checksum is.
                found = _skip_header(file, TensorSpec(UINT8, (target.nbytes,)), found)
                text_starts.append((target, file.tell()))
                found = _fill(file, (memoryview(bytearray(min(_PIECE, target.nbytes - at))) for at in starts), found)
            else:
                found = _skip_header(file, TensorSpec(target.dtype, target.shape), found)
                memory = memoryview(to_bytes(target))
                found = _fill(file, (memory[at : at + _PIECE] for at in starts), found)
        if file.read(1):
            raise ValueError("it has the wrong length")
        if found != checksum:
            raise ValueError("its checksum is wrong")
        for target, start in text_starts:
            file.seek(start)
            target.fill(file.read)
