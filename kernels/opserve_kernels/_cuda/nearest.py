"""The `nearest` kernel. Several searches of the same rows share its one pass over them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import as_indices, ceil_div, clamp, pack_length
from opserve_kernels._cuda.indexing import gathered
from opserve_kernels._cuda.moving import paste
from opserve_kernels._cuda.programs import C_TYPES, PACK_BYTES, WARP
from opserve_kernels._cuda.sorting import sort_keys, sorting_order
from opserve_kernels._cuda.top_k import MAX_LISTED, best_entries, entries_by_sorting, new_entries, slots_for, top_k
from opserve_kernels._datatypes import BF16, FP16, FP32, FP64, INT64, UINT64
from opserve_kernels._placement import DeviceTensor, address_of
from opserve_kernels._search import Search, rows_to_read

_FILE = "nearest.cu"
_METRICS = ("dot", "cosine", "l2")  # These two are in the order of the enums in scores.cuh.
_PRECISIONS = (FP64, FP32, FP16, BF16)
_TILE_QUERIES = 8
_MAX_TILES = 4
_ENTRY_BYTES = 16
_MAX_SCRATCH_ITEMS = 1 << 24  # Queries go in groups whose bounds, or whose keys, are at most this many.
_SCORING_WARPS = 2048


class _Problem(NamedTuple):
    """The fields of `Problem`, for a group of the queries."""

    x: DeviceTensor
    queries: int
    norms: int
    masks: int | None
    rows: int
    width: int
    query_count: int
    scoring: tuple[int, int, bool]

    @property
    def chunks(self) -> int:
        return ceil_div(self.rows, WARP)

    @property
    def row_type(self) -> str:
        """Return the first arguments of the templates that score exactly."""
        return f"{C_TYPES[self.x.dtype]}, {pack_length(self.x, self.width)}"


def _error_of(x: DeviceTensor) -> float:
    """Bound the error of an estimated dot product, as a share of the product of the two norms."""
    rounding_of_queries = 2.0**-11
    truncation_of_rows = 2.0**-10 if x.itemsize >= 4 else 0  # TF32 holds the narrower types exactly.
    summing = (x.shape[1] + 32) * 2.0**-22
    return 1.01 * (rounding_of_queries + truncation_of_rows + summing)


def _bounds(problem: _Problem, directions: int, k: int) -> tuple[DeviceTensor, DeviceTensor]:
    """Return each chunk's upper bound, and the k best of the chunks' lower bounds, for each query."""
    x = problem.x
    count = problem.query_count
    card = card_of(x)
    lower = card.empty(FP32, (count, problem.chunks))
    upper = card.empty(FP32, (count, problem.chunks))
    tiles = 1 if count <= _TILE_QUERIES else _MAX_TILES
    kernel = f"BoundChunks<{C_TYPES[x.dtype]}, {math.gcd(problem.width, PACK_BYTES // x.itemsize)}, {tiles}>"
    threads = problem.chunks * ceil_div(count, tiles * _TILE_QUERIES) * WARP
    card.launch(_FILE, kernel, threads, problem, directions, lower, upper, problem.chunks, _error_of(x))
    best_lower = card.empty(FP32, (count, k))
    top_k(best_lower, card.empty(INT64, (count, k)), lower, (count, problem.chunks, 1), largest=True)
    return upper, best_lower


def _label_flip(labels: Any) -> int:
    """Return the bits whose inversion makes labels order as unsigned numbers."""
    return 1 << 63 if labels is not None and labels.dtype == INT64 else 0


def _best_by_lists(problem: _Problem, directions: int, labels: Any, k: int) -> DeviceTensor:
    card = card_of(problem.x)
    chunks = problem.chunks
    count = problem.query_count
    is_bounded = problem.width > 0 and chunks > 2 * k  # With fewer chunks, bounds would rule out too few.
    bounds = _bounds(problem, directions, k) if is_bounded else (None, None)
    part_length = max(ceil_div(chunks * count, _SCORING_WARPS), WARP if is_bounded else slots_for(k))
    parts = ceil_div(chunks, part_length)
    entries = new_entries(card, count, parts * k)
    card.launch(
        _FILE,
        f"BestRows<{problem.row_type}, {slots_for(k)}>",
        count * parts * WARP,
        *(problem, entries, labels, bounds, _label_flip(labels), chunks, parts, part_length, k),
    )
    return best_entries(entries, k)


def _best_by_sorting(problem: _Problem, labels: Any, k: int) -> DeviceTensor:
    card = card_of(problem.x)
    order = ordered_labels = None
    if labels is not None:  # The sort is stable, so rows that are in the order of their labels tie as they should.
        label_keys = sort_keys(labels)
        order = sorting_order(label_keys)
        ordered_labels = gathered(label_keys, order)
    keys = card.empty(UINT64, (problem.query_count, problem.rows))
    card.launch(_FILE, f"AllKeys<{problem.row_type}>", keys.size, problem, keys, as_indices(order))
    return entries_by_sorting(keys, k, True, keys, ordered_labels)


def _joined_queries(searches: Sequence[Any]) -> DeviceTensor:
    width = searches[0].x.shape[1]
    queries = card_of(searches[0].x).empty(FP64, (sum(search.query_count for search in searches), width))
    at = 0
    for search in searches:
        paste(queries, search.queries.reshape(search.query_count, width), (at, 0))
        at += search.query_count
    return queries


def _mask_addresses(searches: Sequence[Any]) -> DeviceTensor | None:
    """Return the address of each query's mask, or None if no query has one."""
    addresses = [0 if search.mask is None else address_of(search.mask) for search in searches]
    if not any(addresses):
        return None
    counts = [search.query_count for search in searches]
    return card_of(searches[0].x).operand(np.array(addresses, UINT64).repeat(counts))


def _best_for_all(searches: Sequence[Any], scoring: tuple[int, int, bool], k: int) -> DeviceTensor:
    """Return k entries for each query of each search."""
    x = searches[0].x
    labels = searches[0].labels
    card = card_of(x)
    rows = rows_to_read(searches)
    queries = _joined_queries(searches)
    masks = _mask_addresses(searches)
    count, width = queries.shape
    norms = card.empty(FP64, (count,))
    directions = card.empty(FP32, queries.shape)
    card.launch(_FILE, "PrepareQueries", count * WARP, queries, norms, directions, count, width, scoring[0])

    entries = new_entries(card, count, k)
    items_per_query = ceil_div(rows, WARP) if k <= MAX_LISTED else rows
    group = clamp(_MAX_SCRATCH_ITEMS // items_per_query, 1, count)

    def row_address(tensor: DeviceTensor, row: int) -> int:
        return address_of(tensor) + row * (tensor.nbytes // count)

    for first in range(0, count, group):
        problem = _Problem(
            x=x,
            queries=row_address(queries, first),
            norms=row_address(norms, first),
            masks=None if masks is None else row_address(masks, first),
            rows=rows,
            width=width,
            query_count=min(group, count - first),
            scoring=scoring,
        )
        if k <= MAX_LISTED:
            best = _best_by_lists(problem, row_address(directions, first), labels, k)
        else:
            best = _best_by_sorting(problem, labels, k)
        card.copy(entries, best, first * k * _ENTRY_BYTES)
    return entries


def search_together(searches: Sequence[Search]) -> None:
    """Run searches of one kind."""
    first = searches[0]
    scoring = _METRICS.index(first.metric), _PRECISIONS.index(first.ranked_type), first.nan_first
    k = max(search.k for search in searches)
    entries = _best_for_all(searches, scoring, k)
    address = address_of(entries)
    for search in searches:
        count = search.scores.size
        card_of(entries).launch(
            _FILE,
            f"WriteHits<{C_TYPES[search.scores.dtype]}>",
            count,
            *(search.scores, search.indices, address, scoring, _label_flip(first.labels), count, search.k, k),
        )
        address += search.query_count * k * _ENTRY_BYTES
