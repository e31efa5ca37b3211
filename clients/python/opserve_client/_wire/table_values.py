"""How a table's texts, lists, timestamps and nulls travel as tensors, and as records."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from opserve_client._wire.tensors import BYTES, Array, WireError, show

KEY = "key"
COLUMN_PREFIX = "columns."
VALID_PREFIX = "valid."  # Such a tensor says which values of a nullable column are not null.
GIVEN_PREFIX = "given."  # Such a tensor says which values of a column a write sets.
TIMESTAMP = "TIMESTAMP"
MICROSECONDS = np.dtype("datetime64[us]")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def as_microseconds(moment: object) -> int:
    """Convert a date, a time or its ISO 8601 text. With no zone, it is in UTC."""
    if isinstance(moment, np.datetime64):
        return int(moment.astype(MICROSECONDS).astype(np.int64))
    if isinstance(moment, str | bytes):
        text = moment.decode(errors="replace") if isinstance(moment, bytes) else moment
        try:
            moment = datetime.fromisoformat(text.strip().upper())
        except ValueError:
            raise WireError(f"{show(text)} is no date in ISO 8601, such as 2026-01-31T09:30:00Z") from None
    if not isinstance(moment, date):
        raise WireError(f"{show(moment)} is no date")
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day)
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def as_json_text(text: str | list[str]) -> bytes:
    try:
        return _encode(text).encode()
    except UnicodeEncodeError:
        raise WireError(f"{show(text)} is not valid Unicode") from None


def as_json_list(texts: object) -> bytes:
    """Return a list of texts as a table holds it: a JSON array without spaces."""
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise WireError(f"{show(texts)} is not a list of texts")
    return as_json_text(texts)


def as_objects(items: Iterable[Any], shape: tuple[int, ...]) -> Array:
    """Return an array of Python objects, in which a list stays one element."""
    return np.fromiter(items, BYTES).reshape(shape)


def decoded(tensor: Array, column: Mapping[str, Any]) -> Array:
    """Return a column's tensor with `str`, lists or `datetime64` as its elements, where its type calls for them."""
    if tensor.dtype == BYTES:
        read = json.loads if column["shape"] else bytes.decode
        return as_objects((read(each) for each in tensor.flat), tensor.shape)
    return tensor.view(MICROSECONDS) if column["datatype"] == TIMESTAMP else tensor


def _plain_values(values: Array, valid: Array | None) -> list[Any]:
    if values.dtype == MICROSECONDS:
        values = np.datetime_as_string(values, timezone="UTC")
    plain: list[Any] = values.tolist()
    if valid is None:
        return plain
    return [value if is_valid else None for value, is_valid in zip(plain, valid.tolist(), strict=True)]


def as_records(keys: Array, columns: Mapping[str, Array], valid: Mapping[str, Array]) -> list[dict[str, Any]]:
    """Return a record for each key, from columns that are `decoded`."""
    lists = [keys.tolist(), *(_plain_values(values, valid.get(name)) for name, values in columns.items())]
    names = [KEY, *columns]
    return [dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True)]


class RecordColumns(NamedTuple):
    keys: list[Any]
    columns: dict[str, list[Any]]
    given: dict[str, Array]  # A column that only some records have gets a mask. The others repeat a value of it.


def as_columns(records: Sequence[Any]) -> RecordColumns:
    examples: dict[Any, Any] = {}
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise WireError(f"records[{number}] must map columns' names to values, not be {show(record)}")
        if record.get(KEY) is None:
            raise WireError(f"records[{number}] has no {KEY!r}")
        if not record.keys() <= examples.keys():
            examples = {**record, **examples}
    examples.pop(KEY, None)
    split = RecordColumns([record[KEY] for record in records], {}, {})
    for name, example in examples.items():
        split.columns[name] = [record.get(name, example) for record in records]
        given = np.array([name in record for record in records])
        if not given.all():
            split.given[name] = given
    return split
