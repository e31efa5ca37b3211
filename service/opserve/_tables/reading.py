"""The verbs that read. Each turns keys into rows, or rows into keys, around an op that goes by position."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve._core.context import RequestContext
from opserve._core.searches import NEAREST, run_search
from opserve._errors import NotFoundError
from opserve._formats.table_schema import KEY, Schema
from opserve._store.table import Table
from opserve._tables.columns import as_keys, check_column, chosen_column, fitted, value_columns
from opserve._tables.filters import passing_rows
from opserve._tables.verbs import COLUMN_PREFIX, Verb
from opserve_kernels._api import (
    BF16,
    BOOL,
    FLOATS,
    FP16,
    FP32,
    FP64,
    INT64,
    INTEGERS,
    NAMES,
    NATIVE,
    UINT64,
    Array,
    BoundOp,
    DType,
    InvalidArgumentError,
    bind,
    check_values,
    find_op,
    may_scan,
    names_of,
    run,
)
from opserve_kernels._api.tables import Search


def _checked(op: str, max_bytes: int, **arguments: Any) -> BoundOp:
    return check_values(bind(find_op(op), arguments), max_bytes)


def absence_error(keys: Array, found: Array, lenient: str) -> NotFoundError:
    at, count = np.unravel_index(found.argmin(), keys.shape), found.size - np.count_nonzero(found)
    return NotFoundError(
        f"keys{[*map(int, at)]} is {keys[at]}, which is not in the table"
        f" ({count} of {keys.size} are absent); missing={lenient} allows that"
    )


def wanted_columns(schema: Schema, names: Sequence[str] | None) -> Sequence[str]:
    for name in names or ():
        check_column(name, value_columns(schema))
    return value_columns(schema) if names is None else list(dict.fromkeys(names))


def _gathered(table: Table, names: Sequence[str], rows: Array, max_bytes: int) -> dict[str, Array]:
    columns = {}
    for name in names:
        columns[COLUMN_PREFIX + name] = values = run(
            _checked("gather", max_bytes, x=table.nonempty(name), indices=rows), NATIVE
        )["out"]
        max_bytes -= values.nbytes
    return columns


def _lookup(
    table: Table, tensors: Mapping[str, Any], max_bytes: int, columns: Sequence[str] | None, missing: str
) -> dict[str, Array]:
    names = wanted_columns(table.schema, columns)
    rows = table.index.find(keys := as_keys(table.schema, tensors["keys"]))
    if not (has_all := (found := np.asarray(rows >= 0)).all()) and missing == "error":
        raise absence_error(keys, found, "zero")
    outputs = _gathered(table, names, rows, max_bytes)
    for values in () if has_all else outputs.values():
        may_scan(values.nbytes)
        values[rows < 0] = 0
    return outputs | {"found": found}


def bagged_columns(schema: Schema) -> list[str]:
    """Return the columns that `bag` may default to. One of single numbers does only where none has vectors."""
    numbers = [name for name in value_columns(schema) if schema[name].dtype != BOOL]
    return [name for name in numbers if schema[name].shape] or numbers


def bag_type(dtype: DType) -> DType:
    return INT64 if dtype in INTEGERS and dtype != UINT64 else dtype


def bagged_column(schema: Schema, column: str | None, is_weighted: bool) -> str:
    dtype = schema[name := chosen_column(schema, column, bagged_columns(schema), "of numbers")].dtype
    if dtype not in FLOATS and (dtype == BOOL or is_weighted):
        raise InvalidArgumentError(f"{name!r} is {NAMES[dtype]}, so it has no {'weighted ' * is_weighted}bags")
    return name


def checked_bag(x: Array, rows: Array, tensors: Mapping[str, Any], max_bytes: int, **settings: Any) -> BoundOp:
    """Check a bag of these rows of a column."""
    offsets, weights = tensors.get("offsets"), tensors.get("weights")
    if not rows.ndim or (offsets is None and rows.ndim != 2):
        raise InvalidArgumentError("bag needs a list of keys and its offsets, or a matrix with a row for each bag")
    weights = None if weights is None else fitted("weights", weights, x.dtype)
    return _checked("embedding_bag", max_bytes, x=x, indices=rows, offsets=offsets, weights=weights, **settings)


def _bag(
    table: Table, tensors: Mapping[str, Any], max_bytes: int, is_part: bool, column: str | None, mode: str, missing: str
) -> dict[str, Array]:
    x = table.nonempty(bagged_column(table.schema, column, tensors.get("weights") is not None))
    rows = table.index.find(keys := as_keys(table.schema, tensors["keys"]))
    has_all = rows.min(initial=0) >= 0
    dtype = FP32 if is_part and x.dtype in (FP16, BF16) else bag_type(x.dtype)
    bound = checked_bag(x, rows, tensors, max_bytes, mode=mode, padding_idx=None if has_all else -1, output_dtype=dtype)
    if not has_all and missing == "error":
        raise absence_error(keys, rows >= 0, "skip")
    return run(bound, NATIVE) | ({"found": rows >= 0} if is_part else {})


def searched_columns(schema: Schema) -> list[str]:
    return [name for name, spec in schema.items() if len(spec.shape) == 1 and spec.dtype in NEAREST.datatypes]


def _search_of(table: Table, tensors: Mapping[str, Any], max_bytes: int, parameters: Mapping[str, Any]) -> Search:
    fitting, needs = searched_columns(table.schema), f"of vectors of {', '.join(names_of(NEAREST.datatypes))}"
    if (name := chosen_column(table.schema, parameters["column"], fitting, needs)) not in fitting:
        raise InvalidArgumentError(f"search needs a column {needs}, and {name!r} is not")
    wanted_columns(table.schema, parameters["columns"])
    x, queries, k, metric = table.columns[name].array, tensors["queries"], parameters["k"], parameters["metric"]
    if isinstance(queries, np.ndarray) and queries.dtype in INTEGERS and queries.dtype != x.dtype:
        queries = fitted("queries", queries, FP64)
    queries = _checked("nearest", max_bytes, x=x, queries=queries, k=k, metric=metric).tensors["queries"]
    return Search(x, queries, k, metric, passing_rows(table, parameters["filter"], tensors), table.columns[KEY].array)


async def read(
    verb: Verb,
    table: Table,
    arguments: Mapping[str, Any],
    max_bytes: int,
    context: RequestContext,
    is_part: bool = False,
) -> dict[str, Array]:
    """Run a verb on a table whose lock the request holds.

    A part of an answer has what a front needs to merge it: unrounded sums and scores, and a bag's `found`.
    """

    def begin() -> tuple[dict[str, Array] | Search, Sequence[str]]:
        parameters = verb.read_parameters(arguments)
        if verb.name == "search":
            search = _search_of(table, arguments, max_bytes, parameters)
            return search._replace(gives_ranked=is_part), parameters["columns"]
        if verb.name == "bag":
            return _bag(table, arguments, max_bytes, is_part, **parameters), ()
        return _lookup(table, arguments, max_bytes, **parameters), ()

    begun, columns = await context.compute(begin)
    if not isinstance(begun, Search):
        return begun
    scores, keys = await run_search(begun, True, context)
    if not columns:
        return {"keys": keys, "scores": scores}
    looked_up = await context.compute(partial(_lookup, table, {"keys": keys}, max_bytes, columns, "error"))
    del looked_up["found"]
    return {"keys": keys, "scores": scores, **looked_up}
