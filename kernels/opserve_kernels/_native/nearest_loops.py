"""The loops of `nearest`. They bound every score from above, and compute it exactly only where the bound might win.

The approximate arithmetic therefore affects how long a search takes, but never its result.
"""

from typing import Any

import numpy as np

from opserve_kernels._datatypes import BOOL, FP32, FP64, INT64, Array, DType
from opserve_kernels._native.dot_tiles import BLOCK_ROWS, Tiling, block_scorer
from opserve_kernels._native.intrinsics import lowest_set_bit, stack_array, use_widest_vectors
from opserve_kernels._native.jit import FLOAT, INT, Compiled, Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.score_bounds import COSINE, L2, not_below, set_row_terms
from opserve_kernels._native.top_k import sift_down
from opserve_kernels._native.values import loader, ranking, storer

MAX_QUERIES = 256
MAX_LEAD = 128
GAIN, NORM, LIMIT_SCALE, LIMIT_OFFSET = range(4)  # These are the columns of a query's `terms`.
NO_RANK = -(2**63)
LOWEST_RANK = 1 - 2**63
TOP_RANK = 2**63 - 1
# A vector whose squared norm is outside these limits is scaled by `RESCALING` for its cosine.
TINY_SQUARES = 1e-280
HUGE_SQUARES = 1e280
RESCALING = 2.0**600
_CHUNK = 2048


@inline_jit
def _rescaled_sums(row: Array, query: Array, scale: float) -> Any:
    total = square = 0.0
    for i in range(row.size):
        value = row[i] * scale
        total += value * query[i]
        square += value * value
    return total, square


def _exact_scorer(dtype: DType) -> Compiled:
    load = loader(dtype)
    may_leave_range = dtype == FP64

    def score(metric: int, row: Array, query: Array, query_norm: float) -> Any:
        """Return a score in FP64, with a distance negated so that larger is always better."""
        total = square = 0.0
        if metric == L2:
            for i in range(row.size):
                total += (np.float64(load(row[i])) - query[i]) ** 2
            return -total
        for i in range(row.size):
            value = np.float64(load(row[i]))
            total = total + value * query[i]
            square = square + value * value
        if may_leave_range and metric == COSINE and not TINY_SQUARES <= square <= HUGE_SQUARES:
            total, square = _rescaled_sums(row, query, RESCALING if square < 1 else 1 / RESCALING)
        return total / (np.sqrt(square) * query_norm) if metric == COSINE and total != 0 else total

    return inline_jit(score, reassociate=True)


@inline_jit
def _list_rows(rows: Array, first: int, end: int, done: int, wanted: Array) -> Any:
    """List the wanted rows of a part's next chunk in `rows`, and return their count. Later entries are only prefetched.

    The rows are taken from the part's quarters in turn, since memory serves several streams faster than one.
    """
    quarter = (end - first + 3) >> 2
    count = size = min(_CHUNK, 4 * quarter - done)
    for i in range(size + MAX_LEAD):
        rows[i] = first + ((done + i) & 3) * quarter + ((done + i) >> 2)
    if wanted.size or done + size + 16 > end - first:  # The last quarter may be up to three rows short.
        count = 0
        for i in range(size):
            row = min(rows[i], end - 1)
            is_wanted = (rows[i] < end) & (not wanted.size or wanted[np.uint64(row)] != 0)
            rows[np.uint64(count)] = row
            count += is_wanted  # An `if` here would often be mispredicted.
    for i in range(count, -(-count // BLOCK_ROWS) * BLOCK_ROWS):
        rows[i] = first
    return count


@specialised
def scan_loop(dtype: DType, tiling: Tiling, score_type: DType) -> Loop:
    """Build the loop that scans the rows. It ranks scores after rounding them to `score_type`."""
    first_tile = block_scorer(dtype, tiling, with_squares=True)
    later_tile = block_scorer(dtype, tiling, with_squares=False)
    new_rows = stack_array(INT64, _CHUNK + MAX_LEAD)
    new_block = stack_array(FP32, BLOCK_ROWS)
    new_dots = stack_array(FP32, MAX_QUERIES * BLOCK_ROWS)
    new_limits = stack_array(FP32, MAX_QUERIES)
    exact_score = _exact_scorer(dtype)
    load = loader(score_type)
    store = storer(score_type)
    _, rank_of, score_of = ranking(FP64, True)
    # These bound the error of rounding a score to `score_type`.
    relative_error = 2.0**-7 if score_type.itemsize == 2 else 2.0**-21
    absolute_error = 2.0**-24 if score_type.itemsize == 2 else 2.0**-149
    has_more_tiles = tiling.queries > 1

    def scan(
        x: Array,
        labels: Array,
        label_flip: int,
        wanted: Array,
        masks: Array,
        mask_numbers: Array,
        tiles: Array,
        queries: Array,
        terms: Array,
        metric: int,
        error: float,
        nan_rank: int,
        lead: int,
        pace: int,
        all_ranks: Array,
        all_labels: Array,
        start: int,
        stop: int,
    ) -> None:
        """Keep a heap of each query's best rows in each part of x. The heaps are [parts, queries, k]."""
        use_widest_vectors()
        rows = new_rows()
        dots = new_dots()
        limits = new_limits()
        squares = new_block()
        scales = new_block()
        offsets = new_block()
        parts, count, k = all_ranks.shape
        for query in range(count):
            limits[query] = np.nan
        for part in range(start, stop):
            first = len(x) * part // parts
            end = len(x) * (part + 1) // parts
            for done in range(0, end - first, _CHUNK):
                listed = _list_rows(rows, first, end, done, wanted)
                for at in range(0, listed, BLOCK_ROWS):
                    first_tile(x, rows, at, lead, pace, tiles, 0, dots, squares)
                    if has_more_tiles:
                        for tile in range(1, len(tiles)):
                            later_tile(x, rows, at, lead, pace, tiles, tile, dots, squares)
                    set_row_terms(metric, np.float32(error), squares, scales, offsets)
                    in_block = (1 << min(listed - at, BLOCK_ROWS)) - 1
                    for query in range(count):
                        gain = np.float32(terms[query, GAIN])
                        candidates = not_below(dots, query, gain, scales, offsets, limits[query]) & in_block
                        while candidates:
                            row = rows[at + lowest_set_bit(candidates)]
                            candidates = candidates & (candidates - 1)
                            if mask_numbers[query] >= 0 and not masks[mask_numbers[query], row]:
                                continue
                            exact = exact_score(metric, x[row], queries[query], terms[query, NORM])
                            score = np.float64(load(store(exact)))
                            rank = rank_of(score) if score == score else nan_rank
                            label = labels[row] ^ label_flip if labels.size else row
                            ranks = all_ranks[part, query]
                            kept = all_labels[part, query]
                            if rank > ranks[0] or (rank == ranks[0] and label < kept[0]):
                                sift_down(ranks, kept, k, 0, rank, label)
                                if ranks[0] > LOWEST_RANK:
                                    worst = score_of(ranks[0])
                                    # A score this much lower may round up to a tie.
                                    worst -= abs(worst) * relative_error + absolute_error
                                    limit = np.float32(worst * terms[query, LIMIT_SCALE] + terms[query, LIMIT_OFFSET])
                                    limits[query] = limits[query] if limit < limits[query] else limit

    selection = reads(INT64), INT, reads(BOOL), reads(BOOL, 2), reads(INT64)
    scoring = reads(tiling.query_type, 3), reads(FP64, 2), reads(FP64, 2), INT, FLOAT, INT
    return Loop(scan, (reads(dtype, 2), *selection, *scoring, INT, INT, writes(INT64, 3), writes(INT64, 3)))


@specialised
def merge_loop(score_type: DType) -> Loop:
    score_of = ranking(FP64, True).element

    def merge(all_ranks: Array, all_labels: Array, scores: Array, labels: Array, start: int, stop: int) -> None:
        """Join the parts' heaps of each query, and list the result, best first."""
        parts, _, k = all_ranks.shape
        for query in range(start, stop):
            ranks = all_ranks[0, query]
            kept = all_labels[0, query]
            for part in range(1, parts):
                for i in range(k):
                    rank = all_ranks[part, query, i]
                    label = all_labels[part, query, i]
                    if rank > ranks[0] or (rank == ranks[0] and label < kept[0]):
                        sift_down(ranks, kept, k, 0, rank, label)
            for size in range(k - 1, -1, -1):
                is_number = LOWEST_RANK < ranks[0] < TOP_RANK
                scores[query, size] = score_of(ranks[0]) if is_number else np.nan
                labels[query, size] = kept[0]
                sift_down(ranks, kept, size, 0, ranks[size], kept[size])

    return Loop(merge, (writes(INT64, 3), writes(INT64, 3), writes(score_type, 2), writes(INT64, 2)))
