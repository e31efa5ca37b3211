"""A search through an index. It scores the rows that the index proposes, and those that are newer than it, exactly."""

import math
from functools import partial

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._runtime.queues import Job
from opserve._storage.tables.row_labels import GONE
from opserve._tables.index.building import BuiltIndex
from opserve._tables.index.tuning import TUNED_K
from opserve._tables.index.vector_index import as_indexed
from opserve._tables.matching import passing_among
from opserve._tables.ranking import SPARE_HITS, Hits, Query, checked_nearest, with_ties_by_text
from opserve._tables.source import Source
from opserve_kernels._api import NATIVE, Array, Cost, charge_memory, check_wanted, on_host

INDEX = "faiss"  # A reply names this among the back ends that ran.
_QUERIES_AT_ONCE = 16  # Each is scored against the candidates of all, so more would waste work.
_MIN_QUERIES_OF_A_JOB = 4
MAX_NEWER_SHARE = 1 / 8  # Copying more rows than this takes longer than a pass over them all.
_MAX_WIDENING = 20  # If fewer than one in so many proposals pass, it is quicker to scan the rows that do.
_ENOUGH = 0.7  # A query is done when this share of the tuned number of candidates has passed.
_ENTRY_BYTES = 256  # Scanning an entry of the index takes about as long as a pass over this much.


def _proposed_rows(source: Source, built: BuiltIndex, query: Query, live_share: float) -> list[Array] | None:
    """Return enough rows that pass for each query, or None if the index cannot give them.

    Where the filter or deletes leave too few, the search is widened in proportion, in both lists and candidates.
    """
    pending, is_usable = as_indexed(query.vectors)
    if not (is_usable.all() and pending.any(1).all()):
        return None
    tuning = built.tuning
    scale = max(query.k / TUNED_K, 1)
    wanted = tuning.candidates * scale
    widening = 1 / live_share
    found = []
    while len(pending):
        probes = math.ceil(tuning.probes * scale * widening)
        if widening > _MAX_WIDENING or probes > built.index.list_count:
            return None
        labels = built.index.propose(pending, probes, math.ceil(wanted * widening))
        rows = np.where(labels >= 0, built.labels.rows_of(labels), GONE)
        passes = rows != GONE
        if query.conditions.members:
            passes[passes] = passing_among(source, query.conditions, rows[passes])
        counts = passes.sum(1)
        is_done = counts >= max(_ENOUGH * wanted, query.k)
        found.append(rows[passes & is_done[:, None]])
        pending = pending[~is_done]
        widening *= wanted / max(counts.min(), 1)
    return found


def _best_of(source: Source, query: Query, rows: Array, max_bytes: int) -> Hits:
    table, backends = source
    x = table.columns[query.column].values_at(rows)
    cells = table.keys.cells[rows]

    def best(k: int) -> Hits:
        outputs = backends.run(checked_nearest(query._replace(k=k), x, cells, None, max_bytes))
        return Hits(outputs["indices"], outputs["scores"])

    if not table.keys.type.is_text:
        return best(query.k)
    hits = with_ties_by_text(best(query.k + SPARE_HITS), table.keys, query, rows.size <= query.k + SPARE_HITS)
    hits = hits or with_ties_by_text(best(rows.size), table.keys, query, has_every_row=True)
    assert hits is not None
    return hits


def _search_some(source: Source, built: BuiltIndex, query: Query, max_bytes: int) -> list[Hits] | None:
    table = source.table
    labels = built.labels
    newer = labels.rows_of(slice(built.label_count, None))
    if built.left_out.size:
        newer = np.concatenate([newer, labels.rows_of(built.left_out)])
    newer = newer[newer != GONE]
    if newer.size >= MAX_NEWER_SHARE * table.row_count:
        return None
    live_share = min((table.row_count - newer.size) / built.index.size, 1)
    if newer.size:
        newer = newer[passing_among(source, query.conditions, newer)]
    row_bytes = table.schema[query.column].nbytes + 32
    charged_rows = 0
    hits = []
    for at in range(0, len(query.vectors), _QUERIES_AT_ONCE):
        check_wanted()
        some = query._replace(vectors=query.vectors[at : at + _QUERIES_AT_ONCE])
        proposed = _proposed_rows(source, built, some, live_share)
        if proposed is None:
            return None
        rows = np.concatenate([newer, *proposed])
        if len(some.vectors) > 1:
            rows.sort()
            rows = rows[np.diff(rows, prepend=-1) != 0]
        charge_memory(row_bytes * max(rows.size - charged_rows, 0))
        charged_rows = max(rows.size, charged_rows)
        hits.append(_best_of(source, some, rows, max_bytes))
    return hits


def _cost(source: Source, built: BuiltIndex, query: Query, count: int) -> Cost:
    """Estimate the search of some of the queries. Under a filter, only the search can tell how far it must widen."""
    table = source.table
    column = table.schema[query.column]
    index = built.index
    newer = built.labels.count - built.label_count + built.left_out.size
    widening = max(query.k / TUNED_K, 1) * index.size / max(table.row_count - newer, 1)
    scanned = built.tuning.probes * index.size / index.list_count + index.list_count
    per_query = widening * (_ENTRY_BYTES * scanned + 4 * column.nbytes * built.tuning.candidates)
    signature = hash(
        (INDEX, column, table.keys.type, query.metric, query.vectors.dtype, count, query.keeps_ranked_scores)
    )
    return Cost(count * per_query + 4 * column.nbytes * newer, bool(query.conditions.members), signature=signature)


async def search_by_index(
    source: Source, built: BuiltIndex, query: Query, max_bytes: int, context: RequestContext
) -> Hits | None:
    """Return the hits, or None if the search must be exact. The request must hold the table's lock."""
    shape = (*query.vectors.shape[:-1], query.k)
    count = math.prod(shape[:-1])
    if not (count and query.k):
        return None
    source = source._replace(backends=source.backends.naming(NATIVE))
    job_size = max(math.ceil(count / context.scheduler.cores), _MIN_QUERIES_OF_A_JOB)

    def search_from(first: int) -> list[Hits] | None:
        vectors = on_host(query.vectors).reshape(count, -1)[first : first + job_size]
        return _search_some(source, built, query._replace(vectors=vectors), max_bytes)

    works = [partial(search_from, first) for first in range(0, count, job_size)]
    cost = _cost(source, built, query, min(job_size, count))
    if len(works) == 1:
        results = [await context.run(works[0], cost)]
    else:
        jobs = [Job(partial(context.run_here, work)) for work in works]
        results = await context.run_jobs(context.scheduler.queue_for(cost), jobs)
    if any(result is None for result in results):
        return None
    source.backends.used[INDEX] = None
    cells, scores = zip(*(hits for result in results for hits in result or ()), strict=True)
    return Hits(np.concatenate(cells).reshape(shape), np.concatenate(scores).reshape(shape))
