"""Parquet files of tables, through PyArrow. A column of vectors is one of lists, all of one length."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from opserve_kernels._api import BF16, NAMES, Array, TensorSpec

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BUFFER_BYTES = 1 << 20


def _from_arrow(name: str, values: Any) -> Array:
    shape = [len(values)]
    while not values.null_count and isinstance(values.type, _LISTS):
        lengths = pyarrow.compute.list_value_length(values).to_numpy()
        if lengths.size and lengths.min() != lengths.max():
            raise ValueError(f"the column {name!r} has lists of {lengths.min()} and of {lengths.max()} values")
        if not (lengths.size or hasattr(values.type, "list_size")):
            raise ValueError(f"the column {name!r} has no values that would tell its shape")
        shape.append(int(lengths[0]) if lengths.size else values.type.list_size)
        values = values.flatten()
    if values.null_count:
        raise ValueError(f"the column {name!r} has nulls; fill them in")
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or pa.types.is_boolean(values.type)):
        raise ValueError(f"the column {name!r} holds {values.type}, but a table takes only numbers; convert or drop it")
    array: Array = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array


class ParquetRows:
    def __init__(self, path: Path) -> None:
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = self._file.schema_arrow.names
        if len(set(names)) < len(names):
            raise ValueError("two of its columns have one name")
        first = next(self._batches(1), None)
        if not first:  # The file has no rows, so only its schema can tell the types.
            first = {field.name: _from_arrow(field.name, pa.array([], field.type)) for field in self._file.schema_arrow}
        self.specs = {
            name: TensorSpec(each.dtype, (self._file.metadata.num_rows, *each.shape[1:]))
            for name, each in first.items()
        }

    def _batches(self, rows: int) -> Iterator[dict[str, Array]]:
        for batch in filter(len, self._file.iter_batches(rows)):
            yield {
                name: _from_arrow(name, values) for name, values in zip(batch.schema.names, batch.columns, strict=True)
            }

    def pieces(self, rows: int) -> Iterator[dict[str, Array]]:
        for piece in self._batches(rows):
            for name, values in piece.items():
                shape = self.specs[name].shape[1:]
                if values.shape[1:] != shape:
                    raise ValueError(
                        f"the column {name!r} has values of shape {list(shape)} and {list(values.shape[1:])}"
                    )
            yield piece


def _to_arrow(array: Array) -> Any:
    values = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def check_writable(specs: Mapping[str, TensorSpec]) -> None:
    for name, (dtype, _) in specs.items():
        if dtype == BF16 or dtype.kind == "c":
            raise ValueError(f"Parquet cannot hold {name!r}, which is {NAMES[dtype]}; use a .safetensors file")


def write_parquet(path: Path, specs: Mapping[str, TensorSpec], pieces: Iterable[Mapping[str, Array]]) -> None:
    empty = pa.table({name: _to_arrow(np.empty((0, *shape[1:]), dtype)) for name, (dtype, shape) in specs.items()})
    with pyarrow.parquet.ParquetWriter(path, empty.schema, use_dictionary=False) as writer:
        for piece in pieces:
            writer.write_table(pa.table({name: _to_arrow(piece[name]) for name in specs}))
