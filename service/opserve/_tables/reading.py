"""The verbs that read by key. Each turns keys into rows, around an op that goes by position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve._runtime.errors import NotFoundError
from opserve._storage.formats.table_schema import ColumnType, Schema
from opserve._tables.columns import chosen_column, value_columns, wanted_columns
from opserve._tables.source import Source
from opserve._tables.values import as_keys
from opserve._tensors.fitting import fitted
from opserve_kernels._api import (
    BF16,
    BOOL,
    FLOATS,
    FP16,
    FP32,
    INT64,
    INTEGERS,
    UINT64,
    Array,
    BoundOp,
    DType,
    InvalidArgumentError,
    bind,
    check_values,
    find_op,
    show,
)


def absence_error(keys: Array, found: Array, lenient: str) -> NotFoundError:
    at = np.unravel_index(found.argmin(), keys.shape)
    count = found.size - np.count_nonzero(found)
    key = show(keys[at].decode()) if isinstance(keys[at], bytes) else keys[at]
    return NotFoundError(
        f"keys{[*map(int, at)]} is {key}, which is not in the table"
        f" ({count} of {keys.size} are absent); missing={lenient} allows that"
    )


def lookup(
    source: Source, tensors: Mapping[str, Any], max_bytes: int, columns: Sequence[str] | None, missing: str
) -> dict[str, Array]:
    table = source.table
    wanted = wanted_columns(table.schema, columns)
    keys = as_keys(table.schema, tensors["keys"])
    rows = table.rows_of(keys)
    found = np.asarray(rows >= 0)
    has_all = found.all()
    if not has_all and missing == "error":
        raise absence_error(keys, found, "zero")
    return source.tensors_at(wanted, rows, max_bytes, None if has_all else found) | {"found": found}


def _has_bags(column: ColumnType) -> bool:
    return not (column.dtype == BOOL or column.is_text or column.is_timestamp or column.nullable)


def bagged_columns(schema: Schema) -> list[str]:
    """Return the columns that `bag` may default to. Scalar columns count only if there is no column of vectors."""
    numbers = [name for name in value_columns(schema) if _has_bags(schema[name])]
    return [name for name in numbers if schema[name].shape] or numbers


def bag_type(dtype: DType) -> DType:
    return INT64 if dtype in INTEGERS and dtype != UINT64 else dtype


def bagged_column(schema: Schema, name: str | None, is_weighted: bool) -> str:
    name = chosen_column(schema, name, bagged_columns(schema), "of numbers")
    column = schema[name]
    if not _has_bags(column) or (is_weighted and column.dtype not in FLOATS):
        kind = "nullable" if column.nullable else column.datatype
        raise InvalidArgumentError(f"{name!r} is {kind}, so it has no {'weighted bags' if is_weighted else 'bags'}")
    return name


def checked_bag(x: Array, rows: Array, tensors: Mapping[str, Any], max_bytes: int, **settings: Any) -> BoundOp:
    """Check a bag of these rows of a column."""
    offsets = tensors.get("offsets")
    weights = tensors.get("weights")
    if not rows.ndim or (offsets is None and rows.ndim != 2):
        raise InvalidArgumentError("bag needs a list of keys and its offsets, or a matrix with a row for each bag")
    if weights is not None:
        weights = fitted("weights", weights, x.dtype)
    arguments = {"x": x, "indices": rows, "offsets": offsets, "weights": weights, **settings}
    return check_values(bind(find_op("embedding_bag"), arguments), max_bytes)


def bag(
    source: Source,
    tensors: Mapping[str, Any],
    max_bytes: int,
    is_part: bool,
    column: str | None,
    mode: str,
    missing: str,
) -> dict[str, Array]:
    table, backends = source
    is_weighted = tensors.get("weights") is not None
    x = source.nonempty(bagged_column(table.schema, column, is_weighted))
    keys = as_keys(table.schema, tensors["keys"])
    rows = table.rows_of(keys)
    has_all = rows.min(initial=0) >= 0
    dtype = FP32 if is_part and x.dtype in (FP16, BF16) else bag_type(x.dtype)
    bound = checked_bag(x, rows, tensors, max_bytes, mode=mode, padding_idx=None if has_all else -1, output_dtype=dtype)
    if not has_all and missing == "error":
        raise absence_error(keys, rows >= 0, "skip")
    outputs = backends.run(bound, keep_on_device=True)
    if is_part:
        return outputs | {"found": rows >= 0}
    return outputs
