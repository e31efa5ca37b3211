"""Writes a downloaded table as Parquet or JSON Lines. A download comes column by column, and these go by rows."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from opserve._cli.files import PARQUET, SAFETENSORS
from opserve._cli.table_files.loading import with_pyarrow
from opserve._storage.formats.table_schema import KEY, Schema
from opserve._storage.formats.texts import read_texts
from opserve._tables.records import json_records
from opserve_client._wire.messages import Description
from opserve_kernels._api import BF16, BYTES, Array, TensorSpec

_PIECE_BYTES = 1 << 25
_MAX_PIECE_ROWS = 1 << 17


def check_writable(schema: Schema, suffix: str, key: str) -> None:
    if key != KEY and key in schema:
        raise ValueError("--key is the name of another column")
    for name, column in schema.items():
        if suffix == SAFETENSORS:
            if column.is_text or column.is_timestamp or column.nullable:
                raise ValueError(f"it cannot hold {name!r}, which is {column}; use a {PARQUET[0]} file")
        elif column.dtype.kind == "c" or (column.dtype == BF16 and suffix in PARQUET):
            raise ValueError(f"it cannot hold {name!r}, which is {column.datatype}; use a {SAFETENSORS} file")
    if suffix in PARQUET:
        with_pyarrow("parquet")


def _pieces(download: Path, outputs: list[Description]) -> Iterator[dict[str, Array]]:
    """Yield the same rows of every tensor in a file, which has them one after the other."""
    row_count = outputs[0].shape[0]
    step = int(np.clip(_PIECE_BYTES * row_count // max(download.stat().st_size, 1), 1, _MAX_PIECE_ROWS))
    with ExitStack() as stack:
        files = []
        start = 0
        for output in outputs:
            files.append(stack.enter_context(download.open("rb")))
            files[-1].seek(start)
            start += output.binary_size or 0
        for first in range(0, max(row_count, 1), step):
            piece = {}
            for file, output in zip(files, outputs, strict=True):
                spec = TensorSpec(output.dtype, (min(step, row_count - first), *output.shape[1:]))
                if spec.dtype == BYTES:
                    piece[output.name] = read_texts(file.read, spec.shape[0])
                else:
                    piece[output.name] = np.frombuffer(file.read(spec.nbytes), spec.dtype).reshape(spec.shape)
            yield piece


def _write_json_lines(path: Path, schema: Schema, key: str, pieces: Iterable[Mapping[str, Array]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for piece in pieces:
            for records in json_records(piece, schema):
                for record in records:
                    renamed = {key: record.pop(KEY), **record}
                    file.write(json.dumps(renamed, ensure_ascii=False, separators=(",", ":")) + "\n")


def convert(download: Path, outputs: list[Description], schema: Schema, key: str, target: Path) -> None:
    write = with_pyarrow("parquet").write_parquet if target.suffix.lower() in PARQUET else _write_json_lines
    write(target, schema, key, _pieces(download, outputs))
