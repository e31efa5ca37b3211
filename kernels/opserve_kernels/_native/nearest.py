"""The `nearest` kernel. Several searches of the same rows can share its one pass over them."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from opserve_kernels._blocking import may_scan
from opserve_kernels._datatypes import BOOL, FP32, FP64, INT8, INT16, INT32, INT64, INTEGERS, UINT64, Array, DType
from opserve_kernels._errors import TooLargeError
from opserve_kernels._layout import as_rows
from opserve_kernels._machine import thread_count
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native import nearest_loops as loops
from opserve_kernels._native.dot_tiles import BLOCK_ROWS, Tiling, pace_of, tiling_for
from opserve_kernels._native.jit import stored
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.score_bounds import COSINE, DOT, L2

MAX_PRODUCTS = 1 << 46  # Nothing stops a kernel, and this many take some minutes. A row counts as at least 64.
_METRICS = {"dot": DOT, "cosine": COSINE, "l2": L2}
_PARTS_PER_THREAD = 8
_MAX_HEAP_ENTRIES = 1 << 21
_MAX_QUERY_ELEMENTS = 1 << 20
_HEAP_COST = 4096  # A row that enters a heap takes as long as a pass over this many bytes, beside its own.
_LEAD_BYTES = 8192
_INTEGER_UNIT = 32000  # A unit query is scaled to this length before it is rounded to INT16.
_NO_LABELS, _NO_MASK = np.empty(0, INT64), np.empty(0, BOOL)


class Search(NamedTuple):
    """The arguments of `nearest`, checked, and what a keyed table or a fused `top_k` adds to them."""

    x: Array
    queries: Array
    k: int
    metric: str
    mask: Array | None = None
    labels: Array | None = None  # Each row has one, of 64 bits. They are returned, and break ties, in place of indices.
    score_type: DType = FP32
    nan_first: bool = False
    gives_ranked: bool = False  # The scores come in `ranked_type`, not FP32, so that results can be merged exactly.

    @property
    def query_count(self) -> int:
        return math.prod(self.queries.shape[:-1])

    @property
    def ranked_type(self) -> DType:
        """Return the type in which scores are compared. Whole numbers stay exact, even where FP32 would tie."""
        is_whole = self.queries.dtype in INTEGERS and self.x.dtype in INTEGERS and self.metric != "cosine"
        return FP64 if is_whole else self.score_type

    @property
    def kind(self) -> Hashable:
        """Return a value that is equal for searches which can share a pass."""
        rows = self.x.__array_interface__["data"][0], self.x.shape, self.x.dtype, self.labels is None
        return rows, self.metric, self.ranked_type, self.nan_first, self.gives_ranked, max(self.k, 16).bit_length() // 4

    @property
    def nbytes(self) -> int:
        """Return about how much memory the search adds to a pass."""
        heaps = 16 * _part_count(len(self.x), self.k) + 24
        masks = 0 if self.mask is None else 2 * self.mask.size
        return 40 * self.queries.size + self.query_count * min(self.k, len(self.x)) * heaps + masks


def _part_count(rows: int, k: int) -> int:
    return max(min(thread_count() * _PARTS_PER_THREAD, rows // max(16 * k, 256)), 1)


def _error_of(tiling: Tiling, width: int) -> float:
    """Bound the error of an estimated dot product, as a share of the product of the two norms."""
    if tiling.query_type != INT16:  # Each of at least eight lanes adds up its share of the terms.
        return (width / 8 + 32) * 2.0**-22
    return (math.sqrt(width) / 2 + 1) / _INTEGER_UNIT


def _prepare(queries: Array, metric: str, tiling: Tiling, error: float) -> tuple[Array, Array]:
    """Return FP64 queries as the loop's tiles, scaled to one length unless they are bytes, and their terms."""
    count, width = queries.shape
    squares = np.einsum("ij,ij->i", queries, queries)
    norms = np.sqrt(squares)
    tiles, steps = -(-count // tiling.queries), -(-width // tiling.step) + tiling.extra_steps
    padded = np.zeros((tiles * tiling.queries, steps * tiling.step), tiling.query_type)
    if tiling.extra_steps:
        padded[:count, :width], unit = queries, norms
        shift = -128 if tiling.query_type == INT8 else 128
        padded[:, -tiling.step :].view(INT32)[:count, 0] = shift * queries.sum(1)
    else:
        scaled = queries * ((unit := _INTEGER_UNIT if tiling.query_type == INT16 else 1) / norms)[:, None]
        padded[:count, :width] = scaled if unit == 1 else np.rint(scaled)
    terms = np.empty((count, 4))
    terms[:, loops.NORM] = norms
    terms[:, loops.GAIN] = (norms if metric == "l2" else 1) / unit
    terms[:, loops.LIMIT_SCALE] = 1 / norms if metric == "dot" else 1
    terms[:, loops.LIMIT_OFFSET] = squares * (1 - error) if metric == "l2" else 0
    terms[~((squares > 1e-30) & (squares < 1e30)), loops.GAIN] = np.nan  # No estimate is trusted for these queries.
    memory = np.empty(padded.nbytes + 64, np.uint8)
    packed = np.ndarray((tiles, steps, tiling.queries, tiling.step), padded.dtype, memory, -memory.ctypes.data % 64)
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
    joined, is_masked = np.stack(masks), np.array([search.mask is not None for search in searches])
    numbers = np.where(is_masked, is_masked.cumsum() - 1, -1).repeat(counts)
    return _Masks(np.asarray(joined.any(0)) if is_masked.all() else _NO_MASK, joined, numbers)


def _joined_queries(matrices: Sequence[Array]) -> Array:
    dtype = matrices[0].dtype if len({each.dtype for each in matrices}) == 1 else FP64
    return np.concatenate([each.astype(dtype, copy=False) for each in matrices])


def _scan(search: Search, masks: _Masks, queries: Array, scores: Array, labels: Array) -> None:
    """Fill `scores` and `labels` for as many queries as one run of the loop takes."""
    x, k = search.x, scores.shape[1]
    tiling = tiling_for(x, queries)
    error, queries = _error_of(tiling, x.shape[1]), queries.astype(FP64, order="C")
    tiles, terms = _prepare(queries, search.metric, tiling, error)
    ranks = np.full((_part_count(len(x), k), len(queries), k), loops.NO_RANK)
    kept = np.zeros_like(ranks)
    row_labels = _NO_LABELS if search.labels is None else search.labels
    flip = -(2**63) if row_labels.dtype == UINT64 else 0
    row_bytes = max(x.shape[1] * x.itemsize, 1)
    lead = min(max(_LEAD_BYTES // row_bytes, BLOCK_ROWS), loops.MAX_LEAD)
    parallel_for(
        loops.scan_loop(x.dtype, tiling, search.ranked_type),
        len(ranks),
        len(x) * max(row_bytes, 64) * len(tiles) + ranks.size * (_HEAP_COST + row_bytes),
        *(stored(x), row_labels.view(INT64), flip, stored(masks.wanted), stored(masks.masks), masks.numbers),
        *(tiles, queries, terms, _METRICS[search.metric], error),
        *(loops.TOP_RANK if search.nan_first else loops.LOWEST_RANK, lead, pace_of(x.dtype, tiling, len(tiles))),
        *(ranks, kept),
    )
    parallel_for(loops.merge_loop(scores.dtype), len(queries), 256 * ranks.size, ranks, kept, scores, labels)
    labels ^= flip


@np.errstate(all="ignore")
def search_together(searches: Sequence[Search]) -> list[tuple[Array, Array]]:
    """Run searches of one `kind`. Return the scores of each, and its indices or labels."""
    first, (rows, width) = searches[0], searches[0].x.shape
    if not width and all(search.mask is None for search in searches):  # All rows tie, and there may be any number.
        first = first._replace(x=first.x[: (rows := min(rows, max(search.k for search in searches)))])
    if rows * max(width, 64) * first.query_count > MAX_PRODUCTS:
        raise TooLargeError(
            f"{first.query_count} queries on {rows} rows take over {MAX_PRODUCTS} products; send fewer at a time"
        )
    may_scan(rows * sum(search.mask is not None for search in searches))
    counts = [min(each.k, rows if each.mask is None else int(np.count_nonzero(each.mask))) for each in searches]
    matrices = [as_rows(search.queries, search.queries.ndim - 1) for search in searches]
    queries = matrices[0] if len(matrices) == 1 else _joined_queries(matrices)
    score_type = first.ranked_type if first.gives_ranked else FP32
    scores, labels = (empty((len(queries), max(counts)), dtype) for dtype in (score_type, INT64))
    if scores.size:
        masks, entries = _joined_masks(searches), max(counts) * _part_count(rows, max(counts))
        most = max(min(loops.MAX_QUERIES, _MAX_HEAP_ENTRIES // entries, _MAX_QUERY_ELEMENTS // max(width, 1)), 1)
        charge_memory(min(most, len(queries)) * (16 * entries + 32 * width))
        for at in range(0, len(queries), most):
            some = slice(at, at + most)
            _scan(first, masks._replace(numbers=masks.numbers[some]), queries[some], scores[some], labels[some])
    if first.metric == "l2":
        np.abs(scores, out=scores)
    labels, results, at = labels if first.labels is None else labels.view(first.labels.dtype), [], 0
    for search, matrix, count in zip(searches, matrices, counts, strict=True):
        own, shape = (slice(at, at + len(matrix)), slice(count)), (*search.queries.shape[:-1], count)
        results.append(
            (np.ascontiguousarray(scores[own]).reshape(shape), np.ascontiguousarray(labels[own]).reshape(shape))
        )
        at += len(matrix)
    return results


def nearest(scores: Array, indices: Array, x: Array, queries: Array, metric: str, mask: Array | None = None) -> None:
    [(scores[...], indices[...])] = search_together([Search(x, queries, scores.shape[-1], metric, mask)])
