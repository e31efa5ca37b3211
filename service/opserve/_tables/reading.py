"""The verbs that read. Each turns keys into rows, or rows into keys, around an op that goes by position."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._storage.formats.table_schema import KEY, Schema
from opserve._tables.columns import as_keys, check_column, chosen_column, value_columns
from opserve._tables.costs import filter_cost, lookup_cost, parameter_cost
from opserve._tables.filters import passing_rows
from opserve._tables.source import Source
from opserve._tables.tables import Invocation
from opserve._tables.verbs import COLUMN_PREFIX
from opserve._tensors.backends import BackendChoice
from opserve._tensors.fitting import fitted
from opserve._tensors.searches import NEAREST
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
    UINT64,
    Array,
    BoundOp,
    DType,
    InvalidArgumentError,
    TensorSpec,
    bind,
    check_values,
    device_of,
    find_op,
    names_of,
    on_host,
)
from opserve_kernels._api.tables import as_search


def absence_error(keys: Array, found: Array, lenient: str) -> NotFoundError:
    at = np.unravel_index(found.argmin(), keys.shape)
    count = found.size - np.count_nonzero(found)
    return NotFoundError(
        f"keys{[*map(int, at)]} is {keys[at]}, which is not in the table"
        f" ({count} of {keys.size} are absent); missing={lenient} allows that"
    )


def wanted_columns(schema: Schema, names: Sequence[str] | None) -> Sequence[str]:
    for name in names or ():
        check_column(name, value_columns(schema))
    return value_columns(schema) if names is None else list(dict.fromkeys(names))


def _zero_absent(values: Array, found: Array, backends: BackendChoice) -> Array:
    if device_of(values):
        spread = found.reshape(*found.shape, *[1] * (values.ndim - found.ndim))
        return backends.call("where", condition=spread, x=values, y=0)
    values[~found] = 0
    return values


def _lookup(
    source: Source, tensors: Mapping[str, Any], max_bytes: int, columns: Sequence[str] | None, missing: str
) -> dict[str, Array]:
    table, backends = source
    names = wanted_columns(table.schema, columns)
    keys = as_keys(table.schema, tensors["keys"])
    rows = table.index.find(keys)
    found = np.asarray(rows >= 0)
    has_all = found.all()
    if not has_all and missing == "error":
        raise absence_error(keys, found, "zero")
    outputs = {}
    for name in names:
        gather = check_values(bind(find_op("gather"), {"x": source.nonempty(name), "indices": rows}), max_bytes)
        values = backends.run(gather, keep_on_device=True)["out"]
        outputs[COLUMN_PREFIX + name] = values if has_all else _zero_absent(values, found, backends)
        max_bytes -= values.nbytes
    return outputs | {"found": found}


def bagged_columns(schema: Schema) -> list[str]:
    """Return the columns that `bag` may default to. Scalar columns count only if there is no column of vectors."""
    numbers = [name for name in value_columns(schema) if schema[name].dtype != BOOL]
    return [name for name in numbers if schema[name].shape] or numbers


def bag_type(dtype: DType) -> DType:
    return INT64 if dtype in INTEGERS and dtype != UINT64 else dtype


def bagged_column(schema: Schema, column: str | None, is_weighted: bool) -> str:
    name = chosen_column(schema, column, bagged_columns(schema), "of numbers")
    dtype = schema[name].dtype
    if dtype not in FLOATS and (dtype == BOOL or is_weighted):
        bags = "weighted bags" if is_weighted else "bags"
        raise InvalidArgumentError(f"{name!r} is {NAMES[dtype]}, so it has no {bags}")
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


def _bag(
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
    rows = table.index.find(keys)
    has_all = rows.min(initial=0) >= 0
    dtype = FP32 if is_part and x.dtype in (FP16, BF16) else bag_type(x.dtype)
    bound = checked_bag(x, rows, tensors, max_bytes, mode=mode, padding_idx=None if has_all else -1, output_dtype=dtype)
    if not has_all and missing == "error":
        raise absence_error(keys, rows >= 0, "skip")
    outputs = backends.run(bound, keep_on_device=True)
    if is_part:
        return outputs | {"found": rows >= 0}
    return outputs


def _is_searchable(spec: TensorSpec) -> bool:
    return len(spec.shape) == 1 and spec.dtype in NEAREST.datatypes


def searched_columns(schema: Schema) -> list[str]:
    """Return the columns that `search` may default to. FP64 ones, often coordinates, count only if all are FP64."""
    vectors = [name for name, spec in schema.items() if _is_searchable(spec)]
    return [name for name in vectors if schema[name].dtype != FP64] or vectors


def _checked_search(source: Source, given: Mapping[str, Any], max_bytes: int) -> BoundOp:
    """Return the `nearest` of a search. It gives keys in place of indices."""
    schema = source.table.schema
    needs = f"of vectors of {', '.join(names_of(NEAREST.datatypes))}"
    name = chosen_column(schema, given["column"], searched_columns(schema), needs)
    if not _is_searchable(schema[name]):
        raise InvalidArgumentError(f"search needs a column {needs}, and {name!r} is not")
    wanted_columns(schema, given["columns"])
    x = source.column(name)
    queries = given["queries"]
    if getattr(queries, "dtype", None) in INTEGERS - {x.dtype}:
        queries = fitted("queries", on_host(queries), FP64)
    mask = passing_rows(source, given["filter"], given)
    arguments = {"x": x, "queries": queries, "mask": mask, "k": given["k"], "metric": given["metric"]}
    bound = check_values(bind(find_op(NEAREST.name), arguments), max_bytes)
    keys = source.column(KEY)
    plan = bound.plan._replace(extra_outputs=(TensorSpec(keys.dtype, bound.plan.out.shape),))
    return BoundOp(NEAREST, bound.tensors | {"labels": keys}, plan)


def _with_ranked_scores(search: BoundOp) -> BoundOp:
    """Return a search that gives its scores as they were ranked, so that several results can be merged exactly."""
    scores = search.plan.out._replace(dtype=as_search(search).ranked_type)
    return search._replace(plan=search.plan._replace(out=scores))


async def _search(
    source: Source, arguments: Mapping[str, Any], max_bytes: int, is_part: bool, context: RequestContext
) -> dict[str, Array]:
    cost = filter_cost(source.table, arguments["filter"], arguments)
    search = await context.run(partial(_checked_search, source, arguments, max_bytes), cost)
    if is_part:
        search = _with_ranked_scores(search)
    hits = await source.backends.execute(search, max_bytes, context, keep_on_device=True)
    outputs = {"keys": hits["indices"], "scores": hits["scores"]}
    columns = arguments["columns"]
    if columns:

        def look_up_hits() -> dict[str, Array]:
            return _lookup(source, {"keys": on_host(hits["indices"])}, max_bytes, columns, "error")

        outputs |= await context.run(look_up_hits, lookup_cost(source.table, {**outputs, "columns": columns}))
        del outputs["found"]
    return outputs


async def read(
    invocation: Invocation, max_bytes: int, context: RequestContext, is_part: bool = False
) -> dict[str, Array]:
    """Run a verb on a table whose lock the request holds. The outputs may lie on a device.

    With `is_part`, a shard adds what a front needs to merge its answer: unrounded sums and scores, and a bag's `found`.
    """
    name, verb, arguments, backends = invocation
    source = Source(invocation.transaction.read_table(name), backends)
    if backends.has_device:
        context.may_use_loop = False
    parameters = await context.run(partial(verb.read_parameters, arguments), parameter_cost(arguments))
    if verb.name == "search":
        return await _search(source, {**arguments, **parameters}, max_bytes, is_part, context)
    if verb.name == "bag":
        work = partial(_bag, source, arguments, max_bytes, is_part, **parameters)
    else:
        work = partial(_lookup, source, arguments, max_bytes, **parameters)
    return await context.run(work, lookup_cost(source.table, {**arguments, **parameters}))
