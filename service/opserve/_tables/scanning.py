"""The verbs that read by filter: `count` and `scan`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve._storage.formats.table_schema import KEY, Schema
from opserve._tables.columns import wanted_columns
from opserve._tables.filters import Group
from opserve._tables.matching import passing_among, passing_rows
from opserve._tables.source import Source
from opserve._tables.values import as_keys
from opserve_kernels._api import INT64, Array, InvalidArgumentError, check_wanted, on_host

_GROWTH = 4  # While too few rows pass, each further stretch of keys is so many times as long.


def count(source: Source, conditions: Group) -> dict[str, Array]:
    mask = passing_rows(source, conditions)
    return {"count": np.array(source.table.row_count if mask is None else np.count_nonzero(on_host(mask)), INT64)}


def key_after(schema: Schema, given: Any) -> Array | None:
    """Return the key that a page starts after, as a vector of one. An empty tensor asks for the first page."""
    if given is None:
        return None
    after = as_keys(schema, given, "after")
    if after.size > 1:
        raise InvalidArgumentError(f"after must be one key, not {after.size}")
    return after.reshape(1) if after.size else None


def scan(source: Source, conditions: Group, arguments: Mapping[str, Any], max_bytes: int) -> dict[str, Array]:
    """Walk the keys in order. A page reads about as many rows as it passes over, so all the pages take one pass."""
    table = source.table
    wanted = wanted_columns(table.schema, arguments["columns"])
    after = key_after(table.schema, arguments.get("after"))
    ordered = table.key_order.cells()
    start = 0 if after is None else int(table.keys.count_up_to(ordered, after)[0])
    missing = length = min(arguments["limit"], ordered.size)
    found = [np.empty(0, INT64)]
    while missing and start < ordered.size:
        check_wanted()
        rows = table.rows_of_cells(ordered[start : start + length])
        found.append(rows[passing_among(source, conditions, rows)][:missing])
        missing -= found[-1].size
        start += length
        length *= _GROWTH
    return source.tensors_at({KEY: table.schema[KEY], **wanted}, np.concatenate(found), max_bytes)
