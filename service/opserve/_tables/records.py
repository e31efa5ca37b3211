"""A table's rows as plain JSON records. They are written through `upsert`, and read through `scan`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opserve._runtime.messages import Request
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._storage.formats.request_json import parse_request_json
from opserve._storage.formats.table_schema import KEY, Schema, column_document
from opserve._tables.columns import check_column, value_columns
from opserve_client._wire.json_data import json_number
from opserve_client._wire.table_values import (
    COLUMN_PREFIX,
    GIVEN_PREFIX,
    VALID_PREFIX,
    as_columns,
    as_objects,
    as_records,
    decoded,
)
from opserve_kernels._api import BF16, FP32, NAMES, Array, InvalidArgumentError, UnsupportedError, show

_RECORDS_PER_PIECE = 256  # The JSON library holds the GIL while it writes a piece.


def read_records(body: memoryview) -> list[Any]:
    document = parse_request_json(body)
    refuse_unknown("the body", "member", document, ["records"])
    records = document.get("records")
    if not isinstance(records, list):
        raise InvalidArgumentError(f'the body must be {{"records": [...]}}, but records is {show(records)}')
    return records


def upsert_of(records: list[Any], schema: Schema) -> Request:
    """Return the request that sets what each record has. A column that a record lacks stays as it is."""
    known = value_columns(schema)
    for record in records:  # This comes first, since each name would get a list as long as the records.
        if isinstance(record, dict) and not record.keys() <= schema.keys():
            check_column(next(name for name in record if name not in schema), known)
    keys, columns, given = as_columns(records)
    if any(isinstance(key, list) for key in keys):
        raise InvalidArgumentError("a record's key must be one value, not a list")
    inputs = {GIVEN_PREFIX + name: mask for name, mask in given.items()}
    return Request(inputs, {"keys": keys, "columns": columns})


def _json_values(name: str, values: Array) -> Array:
    if values.dtype.kind == "c":
        raise UnsupportedError(f"JSON cannot hold {name!r}, which is {NAMES[values.dtype]}; leave it out of columns")
    if values.dtype == BF16:
        values = values.astype(FP32)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return as_objects(map(json_number, values.ravel().tolist()), values.shape)
    return values


def json_records(outputs: Mapping[str, Array], schema: Schema) -> Iterator[list[dict[str, Any]]]:
    """Yield the rows in some tensors as records that JSON can hold, a few at a time."""
    keys = decoded(outputs["keys"], column_document(schema[KEY]))
    columns = {}
    valid = {}
    for output, tensor in outputs.items():
        _, _, name = output.partition(".")
        if output.startswith(COLUMN_PREFIX):
            columns[name] = _json_values(name, decoded(tensor, column_document(schema[name])))
        elif output.startswith(VALID_PREFIX):
            valid[name] = tensor
    for at in range(0, keys.size, _RECORDS_PER_PIECE):
        some = slice(at, at + _RECORDS_PER_PIECE)
        some_columns = {name: values[some] for name, values in columns.items()}
        yield as_records(keys[some], some_columns, {name: mask[some] for name, mask in valid.items()})


def write_page(outputs: Mapping[str, Array], schema: Schema, limit: int) -> list[bytes]:
    """Return a scan's outputs as JSON, in pieces. `next` is the `after` of the next page, or null after the last."""
    pieces = [b'{"records":[']
    last_key = None
    for records in json_records(outputs, schema):
        text = json.dumps(records, separators=(",", ":"), ensure_ascii=False)
        pieces.append((b"" if last_key is None else b",") + text[1:-1].encode())
        last_key = records[-1][KEY]
    following = last_key if outputs["keys"].size == limit else None
    return [*pieces, b'],"next":%s}' % json.dumps(following).encode()]
