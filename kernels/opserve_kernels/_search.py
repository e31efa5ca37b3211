"""The arguments of a `nearest` kernel. Several searches of the same rows can share one pass over them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from opserve_kernels._datatypes import FP32, FP64, INTEGERS, Array, DType
from opserve_kernels._errors import TooLargeError
from opserve_kernels._placement import address_of

# A running kernel cannot be cancelled, and this many products take minutes. A row counts as at least 64 products.
MAX_PRODUCTS = 1 << 46


class Search(NamedTuple):
    """The outputs and the checked arguments of `nearest`, and what a keyed table or a fused `top_k` adds to them."""

    scores: Array
    indices: Array
    x: Array
    queries: Array
    metric: str
    mask: Array | None = None
    labels: Array | None = None  # Each row's 64-bit label replaces its index in the result and in breaking ties.
    score_type: DType = FP32  # Scores are rounded to this type before they are ranked.
    nan_first: bool = False

    @property
    def k(self) -> int:
        return int(self.scores.shape[-1])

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
        rows = address_of(self.x), self.x.shape, self.x.dtype, self.labels is None
        ranking = self.metric, self.ranked_type, self.nan_first, self.scores.dtype
        k_class = max(self.k, 16).bit_length() // 4  # Only searches with a similar k share a pass.
        return rows, ranking, k_class


def rows_to_read(searches: Sequence[Search]) -> int:
    """Return how many rows a pass must read, or refuse one that would take too long."""
    rows, width = searches[0].x.shape
    if not width and all(search.mask is None for search in searches):  # All rows tie, and there may be any number.
        rows = min(rows, max(search.k for search in searches))
    count = max(search.query_count for search in searches)
    if rows * max(width, 64) * count > MAX_PRODUCTS:
        raise TooLargeError(f"{count} queries on {rows} rows take over {MAX_PRODUCTS} products; send fewer at a time")
    return int(rows)


def search_alone(search_together: Callable[[Sequence[Search]], None], *outputs: Any, **arguments: Any) -> None:
    """Run one search. With its first argument given, this is a back end's kernel of `nearest`."""
    search_together([Search(*outputs, **arguments)])
