"""What defines a keyed table: its columns' types and its indexes, and the JSON that describes them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import StrictBool, WithJsonSchema, field_validator, model_validator

from opserve._runtime.names import MAX_NAME_LENGTH
from opserve._storage.formats.documents import Document, validate
from opserve_client._wire.tensors import DATATYPES, checked_shape
from opserve_kernels._api import (
    BYTES,
    EVERY,
    INT64,
    NAMES,
    OPS,
    UINT64,
    DType,
    Shape,
    TooLargeError,
    datatype_among,
    show,
)

KEY = "key"
TIMESTAMP = "TIMESTAMP"
MAX_COLUMNS = 256
MAX_ROW_BYTES = 1 << 26
MAX_KEY_BYTES = 1 << 10
ANY_LENGTH = (-1,)
_MAX_RANK = 16
_VALIDITY = ",valid"  # No user's column has a comma in its name.
_DTYPES = DATATYPES | {TIMESTAMP: INT64}
_METRIC = next(parameter for parameter in OPS["nearest"].parameters if parameter.name == "metric")


class ColumnType(NamedTuple):
    datatype: str
    declared_shape: Shape = ()
    nullable: bool = False

    @property
    def dtype(self) -> DType:
        """Return the datatype of the column's tensors."""
        return _DTYPES[self.datatype]

    @property
    def is_text(self) -> bool:
        return self.datatype == "BYTES"

    @property
    def is_list(self) -> bool:
        """Return whether a value is a list of texts. A tensor holds such a list as one JSON array."""
        return self.declared_shape == ANY_LENGTH

    @property
    def is_timestamp(self) -> bool:
        return self.datatype == TIMESTAMP

    @property
    def shape(self) -> Shape:
        """Return the shape of one row's value in a tensor."""
        return () if self.is_list else self.declared_shape

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Return what a row takes, apart from its text."""
        return self.width * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.datatype} {list(self.declared_shape)}" + (", nullable" if self.nullable else "")


class IndexSettings(NamedTuple):
    metric: str
    recall: float


Schema: TypeAlias = Mapping[str, ColumnType]  # The first column is the key.


class Definition(NamedTuple):
    schema: Schema
    indexes: Mapping[str, IndexSettings] = {}  # The keys are columns' names.


def validity_of(name: str) -> str:
    """Return the name of the BOOL column that says which values of a nullable column are not null."""
    return name + _VALIDITY


def validated_by(stored_name: str) -> str | None:
    """Return the nullable column that a column of validity belongs to, or None for any other column."""
    return stored_name.removesuffix(_VALIDITY) if stored_name.endswith(_VALIDITY) else None


def stored_columns(schema: Schema) -> Schema:
    """Return the columns as they are stored, with a column of validity after each nullable one."""
    stored = {}
    for name, column in schema.items():
        stored[name] = column
        if column.nullable:
            stored[validity_of(name)] = ColumnType("BOOL")
    return stored


def row_bytes(schema: Schema) -> int:
    return sum(column.nbytes for column in stored_columns(schema).values())


def _datatype(given: Any, numbers: frozenset[DType], others: tuple[str, ...]) -> str:
    if isinstance(given, str) and given.strip().upper() in others:
        return given.strip().upper()
    kind = datatype_among(numbers)
    try:
        return NAMES[kind.read(given)]
    except ValueError:
        raise ValueError(f"must be {kind.expected}, {', '.join(others)}, not {show(given)}") from None


class ColumnDefinition(Document):
    datatype: Any
    shape: Any = ()
    nullable: StrictBool = False

    @field_validator("datatype")
    @classmethod
    def _read_datatype(cls, given: Any) -> str:
        return _datatype(given, EVERY, (NAMES[BYTES], TIMESTAMP))

    @field_validator("shape")
    @classmethod
    def _read_shape(cls, given: Any) -> Shape:
        if given == list(ANY_LENGTH):
            return ANY_LENGTH
        try:
            shape = checked_shape(given)
            if 0 not in shape and len(shape) <= _MAX_RANK:
                return shape
        except ValueError:
            pass
        raise ValueError(f"must be a list of at most {_MAX_RANK} positive sizes, for one row, not {show(given)}")

    @model_validator(mode="after")
    def _check_together(self) -> "ColumnDefinition":
        column = self.column_type
        if column.is_text and column.shape:
            raise ValueError("is BYTES, so its shape must be [] for a text, or [-1] for a list of texts")
        if column.is_list and not column.is_text:
            raise ValueError("needs positive sizes in its shape, since only BYTES may have [-1]")
        if column.is_timestamp and self.shape:
            raise ValueError(f"is {TIMESTAMP}, so its shape must be []")
        if self.nullable and self.shape:
            raise ValueError("is nullable, so its shape must be []")
        return self

    @property
    def column_type(self) -> ColumnType:
        return ColumnType(self.datatype, self.shape, self.nullable)


def column_name_problem(name: str) -> str | None:
    if name == KEY:
        return f"cannot have one named {KEY!r}, which stands for the keys"
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and "," not in name):
        return f"need names of 1 to {MAX_NAME_LENGTH} printable characters without a comma, not {show(name)}"
    return None


class NewColumns(Document):
    columns: dict[str, Annotated[ColumnDefinition, WithJsonSchema(ColumnDefinition.model_json_schema())]]

    @field_validator("columns", mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            problem = column_name_problem(name)
            if problem:
                raise ValueError(problem)
        return given

    @property
    def types(self) -> Schema:
        return {name: column.column_type for name, column in self.columns.items()}


class NewTable(NewColumns):
    key_datatype: Any = "INT64"

    @field_validator("key_datatype")
    @classmethod
    def _check_key_datatype(cls, given: Any) -> str:
        return _datatype(given, frozenset({INT64, UINT64}), (NAMES[BYTES],))


class NewIndex(Document):
    metric: Any = _METRIC.default
    recall: Any = 0.95

    @field_validator("metric")
    @classmethod
    def _read_metric(cls, given: Any) -> Any:
        try:
            return _METRIC.kind.read(given)
        except ValueError:
            raise ValueError(f"must be {_METRIC.kind.expected}, not {show(given)}") from None

    @field_validator("recall")
    @classmethod
    def _check_recall(cls, given: Any) -> float:
        if type(given) is not float or not 0 < given < 1:
            raise ValueError(f"must be a number above 0 and below 1, not {show(given)}")
        return given


def check_limits(schema: Schema) -> None:
    if len(schema) - 1 > MAX_COLUMNS:
        raise TooLargeError(f"the table would have {len(schema) - 1} columns; the limit is {MAX_COLUMNS}")
    if row_bytes(schema) > MAX_ROW_BYTES:
        raise TooLargeError(f"a row would have {row_bytes(schema)} bytes; the limit is {MAX_ROW_BYTES}")


def read_schema(document: Any) -> Schema:
    table = validate(NewTable, document, "a table")
    schema = {KEY: ColumnType(table.key_datatype), **table.types}
    check_limits(schema)
    return schema


def read_new_columns(document: Any) -> Schema:
    return validate(NewColumns, document, "a change of a table").types


def read_index_settings(document: Any) -> IndexSettings:
    index = validate(NewIndex, document, "an index")
    return IndexSettings(index.metric, index.recall)


def column_document(column: ColumnType) -> dict[str, Any]:
    document: dict[str, Any] = {"datatype": column.datatype, "shape": list(column.declared_shape)}
    if column.nullable:
        document["nullable"] = True
    return document


def schema_document(schema: Schema) -> dict[str, Any]:
    columns = {name: column_document(column) for name, column in schema.items() if name != KEY}
    return {"key_datatype": schema[KEY].datatype, "columns": columns}


def schema_in(document: Mapping[str, Any]) -> Schema:
    """Return the schema in a document that opserve wrote, which needs no checks."""
    schema = {KEY: ColumnType(document["key_datatype"])}
    for name, column in document["columns"].items():
        schema[name] = ColumnType(column["datatype"], tuple(column["shape"]), column.get("nullable", False))
    return schema


def definition_document(definition: Definition) -> dict[str, Any]:
    indexes = {name: settings._asdict() for name, settings in definition.indexes.items()}
    return schema_document(definition.schema) | {"indexes": indexes}


def definition_in(document: Mapping[str, Any]) -> Definition:
    return Definition(schema_in(document), {name: IndexSettings(**each) for name, each in document["indexes"].items()})
