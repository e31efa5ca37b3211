"""The `nearest` kernel. Several searches of the same rows can share its one pass over them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opserve_kernels._caller import check_wanted
from opserve_kernels._datatypes import BOOL, FP64, INT8, INT16, INT32, INT64, UINT64, Array
from opserve_kernels._layout import as_rows
from opserve_kernels._machine import thread_count
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native import nearest_loops as loops
from opserve_kernels._native.dot_tiles import BLOCK_ROWS, Tiling, pace_of, tiling_for
from opserve_kernels._native.jit import stored
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.score_bounds import COSINE, DOT, L2
from opserve_kernels._search import Search, rows_to_read

_METRICS = {"dot": DOT, "cosine": COSINE, "l2": L2}
_PARTS_PER_THREAD = 8
_MAX_HEAP_ENTRIES = 1 << 21
_MAX_QUERY_ELEMENTS = 1 << 20
_HEAP_COST = 4096  # A row that enters a heap takes as long as a pass over this many bytes, beside its own.
_LEAD_BYTES = 8192
_INTEGER_UNIT = 32000  # A unit query is scaled to this length before it is rounded to INT16.
_NO_LABELS = np.empty(0, INT64)
_NO_MASK = np.empty(0, BOOL)


def _part_count(rows: int, k: int) -> int:
    return max(min(thread_count() * _PARTS_PER_THREAD, rows // max(16 * k, 256)), 1)


def pass_bytes(search: Search) -> int:
    """Return about how much memory a search adds to a shared pass."""
    heaps = 16 * _part_count(len(search.x), search.k) + 24
    masks = 0 if search.mask is None else 2 * search.mask.size
    return 40 * search.queries.size + search.query_count * search.k * heaps + masks


def _error_of(tiling: Tiling, width: int) -> float:
    """Bound the error of an estimated dot product, as a share of the product of the two norms."""
    if tiling.query_type != INT16:  # Each of at least eight lanes adds up its share of the terms.
        return (width / 8 + 32) * 2.0**-22
    return (math.sqrt(width) / 2 + 1) / _INTEGER_UNIT


def _bring_into_range(queries: Array) -> None:
    """Scale the queries whose squares would overflow or vanish. That changes no cosine."""
    squares = np.einsum("ij,ij->i", queries, queries)
    queries[squares > loops.HUGE_SQUARES] /= loops.RESCALING
    queries[squares < loops.TINY_SQUARES] *= loops.RESCALING


def _prepare(queries: Array, metric: str, tiling: Tiling, error: float) -> tuple[Array, Array]:
    """Return FP64 queries as the loop's tiles, scaled to one length unless they are bytes, and their terms."""
    count, width = queries.shape
    squares = np.einsum("ij,ij->i", queries, queries)
    norms = np.sqrt(squares)
    tiles = -(-count // tiling.queries)
    steps = -(-width // tiling.step) + tiling.extra_steps
    padded = np.zeros((tiles * tiling.queries, steps * tiling.step), tiling.query_type)
    if tiling.extra_steps:
        padded[:count, :width] = queries
        unit = norms
        shift = -128 if tiling.query_type == INT8 else 128
        padded[:, -tiling.step :].view(INT32)[:count, 0] = shift * queries.sum(1)
    else:
        unit = _INTEGER_UNIT if tiling.query_type == INT16 else 1
        scaled = queries * (unit / norms)[:, None]
        padded[:count, :width] = scaled if unit == 1 else np.rint(scaled)
    terms = np.empty((count, 4))
    terms[:, loops.NORM] = norms
    terms[:, loops.GAIN] = (norms if metric == "l2" else 1) / unit
    terms[:, loops.LIMIT_SCALE] = 1 / norms if metric == "dot" else 1
    terms[:, loops.LIMIT_OFFSET] = squares * (1 - error) if metric == "l2" else 0
    is_in_range = (squares > 1e-30) & (squares < 1e30)
    terms[~is_in_range, loops.GAIN] = np.nan  # No estimate is trusted for these queries.
    memory = np.empty(padded.nbytes + 64, np.uint8)
    aligned_offset = -memory.ctypes.data % 64
    packed = np.ndarray((tiles, steps, tiling.queries, tiling.step), padded.dtype, memory, aligned_offset)
    packed[...] = padded.reshape(tiles, tiling.queries, steps, tiling.step).swapaxes(1, 2)
    return packed.reshape(tiles, steps, tiling.queries * tiling.step), terms


class _Masks(NamedTuple):
    wanted: Array  # Only these rows are read. If it is empty, all are.
    masks: Array
    numbers: Array  # Each query has the number of its mask, or -1 if it takes any row that is read.


def _joined_masks(searches: Sequence[Search]) -> _Masks:
    masks = [search.mask for search in searches if search.mask is not None]
    counts = [search.query_count for search in searches]
    if len(searches) == 1 or not masks:
        return _Masks(masks[0] if masks else _NO_MASK, _NO_MASK[None], np.full(sum(counts), -1))
    joined = np.stack(masks)
    is_masked = np.array([search.mask is not None for search in searches])
    numbers = np.where(is_masked, is_masked.cumsum() - 1, -1).repeat(counts)
    wanted = np.asarray(joined.any(0)) if is_masked.all() else _NO_MASK
    return _Masks(wanted, joined, numbers)


def _joined_queries(matrices: Sequence[Array]) -> Array:
    dtype = matrices[0].dtype if len({each.dtype for each in matrices}) == 1 else FP64
    return np.concatenate([each.astype(dtype, copy=False) for each in matrices])


def _scan(search: Search, masks: _Masks, queries: Array, scores: Array, labels: Array) -> None:
    """Fill `scores` and `labels` for as many queries as one run of the loop takes."""
    x = search.x
    k = scores.shape[1]
    tiling = tiling_for(x, queries)
    error = _error_of(tiling, x.shape[1])
    queries = queries.astype(FP64, order="C")
    if search.metric == "cosine":
        _bring_into_range(queries)
    tiles, terms = _prepare(queries, search.metric, tiling, error)
    ranks = np.full((_part_count(len(x), k), len(queries), k), loops.NO_RANK)
    kept = np.zeros_like(ranks)
    row_labels = _NO_LABELS if search.labels is None else search.labels
    flip = -(2**63) if row_labels.dtype == UINT64 else 0  # Flipping the top bit makes UINT64 labels sort as INT64.
    row_bytes = max(x.shape[1] * x.itemsize, 1)
    lead = min(max(_LEAD_BYTES // row_bytes, BLOCK_ROWS), loops.MAX_LEAD)
    pace = pace_of(x.dtype, tiling, len(tiles))
    nan_rank = loops.TOP_RANK if search.nan_first else loops.LOWEST_RANK
    nbytes = len(x) * max(row_bytes, 64) * len(tiles) + ranks.size * (_HEAP_COST + row_bytes)
    selection = row_labels.view(INT64), flip, stored(masks.wanted), stored(masks.masks), masks.numbers
    scoring = tiles, queries, terms, _METRICS[search.metric], error, nan_rank
    loop = loops.scan_loop(x.dtype, tiling, search.ranked_type)
    parallel_for(loop, len(ranks), nbytes, stored(x), *selection, *scoring, lead, pace, ranks, kept)
    parallel_for(loops.merge_loop(scores.dtype), len(queries), 256 * ranks.size, ranks, kept, scores, labels)
    labels ^= flip


@np.errstate(all="ignore")
def search_together(searches: Sequence[Search]) -> None:
    """Run compatible searches of the same rows, in a shared pass over those rows."""
    first = searches[0]._replace(x=searches[0].x[: rows_to_read(searches)])
    rows, width = first.x.shape
    k = max(search.k for search in searches)
    matrices = [as_rows(search.queries, search.queries.ndim - 1) for search in searches]
    if len(searches) == 1:
        queries = matrices[0]
        scores = first.scores.reshape(-1, k)
        labels = first.indices.reshape(-1, k).view(INT64)
    else:
        queries = _joined_queries(matrices)
        scores = empty((len(queries), k), first.scores.dtype)
        labels = empty((len(queries), k), INT64)
    masks = _joined_masks(searches)
    entries = k * _part_count(rows, k)
    batch_size = max(min(loops.MAX_QUERIES, _MAX_HEAP_ENTRIES // entries, _MAX_QUERY_ELEMENTS // max(width, 1)), 1)
    charge_memory(min(batch_size, len(queries)) * (16 * entries + 32 * width))
    for at in range(0, len(queries), batch_size):
        check_wanted()
        batch = slice(at, at + batch_size)
        _scan(first, masks._replace(numbers=masks.numbers[batch]), queries[batch], scores[batch], labels[batch])
    if first.metric == "l2":
        np.abs(scores, out=scores)
    if len(searches) > 1:
        _split_results(searches, scores, labels)


def _split_results(searches: Sequence[Search], scores: Array, labels: Array) -> None:
    """Give each search its own part of the results of a shared pass."""
    at = 0
    for search in searches:
        own = slice(at, at + search.query_count), slice(search.k)
        search.scores.reshape(-1, search.k)[...] = scores[own]
        search.indices.reshape(-1, search.k).view(INT64)[...] = labels[own]
        at += search.query_count
