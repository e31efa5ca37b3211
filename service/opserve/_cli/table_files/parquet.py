"""Parquet, as one file or a folder of parts. A member of a struct becomes a column such as `meta.source`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from opserve._cli.table_files.arrow_values import to_arrow
from opserve._cli.table_files.batches import BATCH_BYTES, MAX_BATCH_ROWS, Batch
from opserve._cli.table_files.rows import Choice
from opserve._storage.formats.table_schema import KEY, Schema, validity_of
from opserve._tables.columns import tensor_name
from opserve_kernels._api import Array

_NULLABLE = b"opserve.nullable"  # Arrow's own flag says nothing, since nearly every writer sets it on every column.
_UNNAMED_INDEX = "__index_level_"
_BUFFER_BYTES = 1 << 20
_TABLE_LOGS = ("_delta_log", ".hoodie")


def _without_rows(schema: Any) -> Any:
    """Arrow's own `empty_table` refuses some tensor types."""
    return pa.Table.from_arrays([pa.nulls(0, each) for each in schema.types], schema.names)


def _flattened(table: Any) -> Any:
    while any(pa.types.is_struct(each) for each in table.schema.types):
        table = table.flatten()
    return table


class _Part:
    def __init__(self, path: str, partition: Mapping[str, Any]) -> None:
        """`partition` has the values that the part's folders give, as `year=2026` does."""
        self._path = path
        self._partition = partition
        schema = pyarrow.parquet.read_schema(path)
        stored = _flattened(_without_rows(schema)).schema.names
        if len(set(stored)) < len(stored):
            raise ValueError("two of its columns have one name")
        # pandas keeps an index that is a range in its metadata alone.
        indexes = (schema.pandas_metadata or {}).get("index_columns", ())
        self._ranges = {each["name"]: each for each in indexes if isinstance(each, dict) and each["name"]}
        self.names = list(dict.fromkeys([*stored, *map(str, self._ranges), *partition]))
        self.nullable = json.loads((schema.metadata or {}).get(_NULLABLE, "[]"))

    def _with_implied(self, table: Any, first_row: int, row_count: int) -> dict[str, Any]:
        columns = {name: pa.repeat(value, len(table)) for name, value in self._partition.items()}
        for name, index in self._ranges.items():
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == row_count:  # Another tool may have dropped rows, and kept the metadata.
                columns[str(name)] = pa.array(values[first_row : first_row + len(table)], pa.int64())
        flat = _flattened(table)
        return columns | {
            name: each.combine_chunks() for name, each in zip(flat.column_names, flat.columns, strict=True)
        }

    def read(self, names: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield some rows at a time, with their count. A part with no rows still tells its types."""
        with pyarrow.parquet.ParquetFile(
            self._path, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as file:
            metadata = file.metadata
            stored = file.schema_arrow.names
            wanted = [each for each in stored if any(f"{name}.".startswith(f"{each}.") for name in names)]
            groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
            values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
            nbytes = max(sum(group.total_byte_size for group in groups), 4 * values, 1)
            rows = int(np.clip(BATCH_BYTES * metadata.num_rows // nbytes, 1, MAX_BATCH_ROWS))
            if not metadata.num_rows:
                yield 0, self._with_implied(_without_rows(file.schema_arrow), 0, 0)
            done = 0
            for batch in filter(len, file.iter_batches(rows, columns=wanted or None)):
                yield len(batch), self._with_implied(pa.Table.from_batches([batch]), done, metadata.num_rows)
                done += len(batch)


def _parts_in(folder: Path) -> list[_Part]:
    if any((folder / log).exists() for log in _TABLE_LOGS):
        raise ValueError("it is a Delta or Hudi table, whose parts may hold deleted rows; export it as plain Parquet")
    fragments = pyarrow.dataset.dataset(folder, format="parquet", partitioning="hive").get_fragments()
    parts = [_Part(each.path, pyarrow.dataset.get_partition_keys(each.partition_expression)) for each in fragments]
    if not parts:
        raise ValueError("the folder has no Parquet file")
    return parts


class ParquetFile:
    guessed_kinds = ()
    may_group_by_points = False

    def __init__(self, path: Path, key: str) -> None:
        self._parts = _parts_in(path) if path.is_dir() else [_Part(str(path), {})]
        names = dict.fromkeys(name for part in self._parts for name in part.names)
        self.names = [name for name in names if name == key or not name.startswith(_UNNAMED_INDEX)]
        self.nullable = {name for part in self._parts for name in part.nullable}

    def batches(self, choices: Mapping[str, Choice | None]) -> Iterator[Batch]:
        done = 0
        for part in self._parts:
            for count, columns in part.read(list(choices)):
                yield Batch(columns, "row", range(done + 1, done + count + 1))
                done += count


def write_parquet(path: Path, schema: Schema, key: str, pieces: Iterable[Mapping[str, Array]]) -> None:
    """Write pieces of a table's tensors. There must be at least one, which may have no rows."""
    metadata = {_NULLABLE: json.dumps([name for name, column in schema.items() if column.nullable])}

    def as_table(piece: Mapping[str, Array]) -> Any:
        arrays = [
            to_arrow(piece[tensor_name(name)], piece.get(tensor_name(validity_of(name))), column)
            for name, column in schema.items()
        ]
        return pa.table(arrays, [key if name == KEY else name for name in schema], metadata=metadata)

    tables = map(as_table, pieces)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
