"""The schema of a keyed table, and the JSON that describes it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import WithJsonSchema, field_validator

from opserve._runtime.names import MAX_NAME_LENGTH
from opserve._storage.formats.documents import Document, validate
from opserve_client._wire.tensors import checked_shape
from opserve_kernels._api import EVERY, INT64, NAMES, UINT64, DType, TensorSpec, TooLargeError, datatype_among, show

KEY = "key"
MAX_COLUMNS = 256
MAX_ROW_BYTES = 1 << 26
_MAX_RANK = 16
_COLUMN_NAME = re.compile(f"[A-Za-z_][A-Za-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}")
Schema: TypeAlias = Mapping[str, TensorSpec]  # Each column's spec is that of one row. The first column is the key.


def _datatype(given: Any, allowed: frozenset[DType]) -> DType:
    kind = datatype_among(allowed)
    try:
        dtype: DType = kind.read(given)
    except ValueError:
        raise ValueError(f"must be {kind.expected}, not {show(given)}") from None
    return dtype


class ColumnDefinition(Document):
    datatype: Any
    shape: Any = ()

    @field_validator("datatype")
    @classmethod
    def _read_datatype(cls, given: Any) -> DType:
        return _datatype(given, EVERY)

    @field_validator("shape")
    @classmethod
    def _read_shape(cls, given: Any) -> tuple[int, ...]:
        try:
            shape = checked_shape(given)
            if 0 not in shape and len(shape) <= _MAX_RANK:
                return shape
        except ValueError:
            pass
        raise ValueError(f"must be a list of at most {_MAX_RANK} positive sizes, for one row, not {show(given)}")


class TableDefinition(Document):
    columns: dict[str, Annotated[ColumnDefinition, WithJsonSchema(ColumnDefinition.model_json_schema())]]
    key_datatype: Any = "INT64"

    @field_validator("columns", mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in given:
            if name == KEY:
                raise ValueError(f"cannot have one named {KEY!r}, which stands for the keys")
            if not _COLUMN_NAME.fullmatch(name):
                raise ValueError(f"need names that match {_COLUMN_NAME.pattern}, not {show(name)}")
        return given

    @field_validator("key_datatype")
    @classmethod
    def _check_key_datatype(cls, given: Any) -> str:
        return NAMES[_datatype(given, frozenset({INT64, UINT64}))]


def row_bytes(schema: Schema) -> int:
    return sum(spec.nbytes for spec in schema.values())


def read_schema(document: Any) -> Schema:
    definition = validate(TableDefinition, document, "a table")
    if len(definition.columns) > MAX_COLUMNS:
        raise TooLargeError(f"the table has {len(definition.columns)} columns; the limit is {MAX_COLUMNS}")
    schema = {KEY: TensorSpec(_datatype(definition.key_datatype, EVERY), ())}
    schema |= {name: TensorSpec(column.datatype, column.shape) for name, column in definition.columns.items()}
    if row_bytes(schema) > MAX_ROW_BYTES:
        raise TooLargeError(f"a row would have {row_bytes(schema)} bytes; the limit is {MAX_ROW_BYTES}")
    return schema


def schema_document(schema: Schema) -> dict[str, Any]:
    columns = {name: {"datatype": NAMES[dtype], "shape": list(shape)} for name, (dtype, shape) in schema.items()}
    return {"key_datatype": columns.pop(KEY)["datatype"], "columns": columns}
