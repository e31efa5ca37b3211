"""The verb `search`: through the column's index if it has one that suits the query, and otherwise exactly."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._storage.formats.table_schema import KEY
from opserve._tables.columns import searched_column, wanted_columns
from opserve._tables.costs import filter_cost, gathering_cost, query_cost
from opserve._tables.filters import typed_filter
from opserve._tables.index.keeper import IndexKeeper
from opserve._tables.index.search import search_by_index
from opserve._tables.matching import passing_rows
from opserve._tables.ranking import SPARE_HITS, Hits, Query, checked_nearest, with_ties_by_text
from opserve._tables.references import Guesses
from opserve._tables.source import Source
from opserve._tensors.fitting import fitted
from opserve._tensors.searches import NEAREST
from opserve_kernels._api import (
    FP32,
    FP64,
    INT64,
    INTEGERS,
    SORT_COST,
    Array,
    BoundOp,
    Cost,
    bind,
    charge_memory,
    check_results_fit,
    find_op,
    on_host,
)


def _checked_query(source: Source, given: Mapping[str, Any], guesses: Guesses, max_bytes: int, is_part: bool) -> Query:
    table = source.table
    name = searched_column(table.schema, given["column"])
    wanted_columns(table.schema, given["columns"])
    x = table.columns[name].cells
    vectors = given["queries"]
    if getattr(vectors, "dtype", None) in INTEGERS - {x.dtype}:
        vectors = fitted("queries", on_host(vectors), FP64)
    conditions = typed_filter(given["filter"], table.schema, given, guesses)
    bound = bind(find_op(NEAREST.name), {"x": x, "queries": vectors, "k": given["k"], "metric": given["metric"]})
    if not conditions.members:
        check_results_fit(bound.plan, max_bytes)
    k = min(given["k"], table.row_count)
    return Query(name, bound.tensors["queries"], k, given["metric"], conditions, is_part or table.keys.type.is_text)


def _over_all_rows(source: Source, query: Query, labels: Array, max_bytes: int) -> BoundOp:
    mask = passing_rows(source, query.conditions)
    return checked_nearest(query, source.column(query.column), labels, mask, max_bytes)


def _ranks_of_keys(source: Source) -> tuple[Array, Array]:
    """Return the keys' cells in order, and each row's position in that order."""
    ordered = source.table.key_order.cells()
    charge_memory(2 * ordered.nbytes)
    ranks = np.empty(ordered.size, INT64)
    ranks[source.table.rows_of_cells(ordered)] = np.arange(ordered.size)
    return ordered, ranks


async def _search_exactly(source: Source, query: Query, cost: Cost, max_bytes: int, context: RequestContext) -> Hits:
    """`cost` is that of the filter."""
    table = source.table

    async def best(asked: Query, labels: Array, keep_on_device: bool) -> Hits:
        bound = await context.run(partial(_over_all_rows, source, asked, labels, max_bytes), cost)
        outputs = await source.backends.execute(bound, max_bytes, context, keep_on_device)
        return Hits(outputs["indices"], outputs["scores"])

    if not table.keys.type.is_text:
        return await best(query, source.column(KEY), True)
    asked = query._replace(k=query.k + SPARE_HITS)
    hits = await best(asked, source.column(KEY), False)
    ordering = partial(with_ties_by_text, hits, table.keys, query, hits.cells.shape[-1] < asked.k)
    ordered_hits = await context.run(ordering, Cost(8 * SORT_COST * hits.cells.size))
    if ordered_hits is not None:
        return ordered_hits
    ordered, ranks = await context.run(partial(_ranks_of_keys, source), Cost(256 * table.row_count, may_wait=True))
    hits = await best(query, ranks, False)
    return hits._replace(cells=ordered[hits.cells])


def _outputs(source: Source, hits: Hits, columns: Any, max_bytes: int, is_part: bool) -> dict[str, Array]:
    table = source.table
    keys, scores = hits
    if table.keys.type.is_text:
        keys = source.values_of(KEY, keys)
        with np.errstate(over="ignore"):
            scores = scores if is_part else scores.astype(FP32, copy=False)
    outputs = {"keys": keys, "scores": scores}
    if columns:
        rows = table.rows_of_cells(on_host(hits.cells))
        outputs |= source.tensors_at(wanted_columns(table.schema, columns), rows, max_bytes)
    return outputs


async def search(
    source: Source,
    arguments: Mapping[str, Any],
    guesses: Guesses,
    indexes: Mapping[str, IndexKeeper],
    max_bytes: int,
    is_part: bool,
    context: RequestContext,
) -> dict[str, Array]:
    table, backends = source
    checking = partial(_checked_query, source, arguments, guesses, max_bytes, is_part)
    query = await context.run(checking, query_cost(table, arguments))
    hits = None
    keeper = indexes.get(query.column)
    names_a_device = backends.named is not None and backends.has_device  # An index lies on the host.
    if (
        keeper
        and keeper.built
        and keeper.settings.metric == query.metric
        and not (arguments["exact"] or names_a_device)
    ):
        hits = await search_by_index(source, keeper.built, query, max_bytes, context)
    if hits is None:
        hits = await _search_exactly(source, query, filter_cost(table, arguments), max_bytes, context)
    columns = arguments["columns"]
    if not (columns or table.keys.type.is_text):
        return {"keys": hits.cells, "scores": hits.scores}
    gathering = partial(_outputs, source, hits, columns, max_bytes, is_part)
    return await context.run(gathering, gathering_cost(table, {"keys": hits.cells, "columns": columns}))
