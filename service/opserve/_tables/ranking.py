"""A search's query, its hits, and their order. The kernel breaks ties by 64-bit labels, so text keys need more."""

from typing import NamedTuple

import numpy as np

from opserve._storage.tables.columns import Column
from opserve._tables.filters import Group
from opserve._tensors.searches import NEAREST
from opserve_kernels._api import BYTES, Array, BoundOp, TensorSpec, bind, charge_memory, check_values, find_op
from opserve_kernels._api.tables import as_search

SPARE_HITS = 8  # A search of text keys asks for so many more, to see whether a tie runs past the last hit.
_BYTES_PER_HIT = 64


class Query(NamedTuple):
    """A search that has been checked against its table."""

    column: str
    vectors: Array
    k: int
    metric: str
    conditions: Group
    keeps_ranked_scores: bool  # The scores stay as they were ranked, so that results can be merged exactly.


class Hits(NamedTuple):
    cells: Array  # These are the cells of the keys.
    scores: Array


def checked_nearest(query: Query, x: Array, labels: Array, mask: Array | None, max_bytes: int) -> BoundOp:
    """Return the `nearest` of a query. It gives the rows' labels in place of their indices."""
    arguments = {"x": x, "queries": query.vectors, "mask": mask, "k": query.k, "metric": query.metric}
    bound = check_values(bind(find_op(NEAREST.name), arguments), max_bytes)
    plan = bound.plan._replace(extra_outputs=(TensorSpec(labels.dtype, bound.plan.out.shape),))
    search = BoundOp(NEAREST, bound.tensors | {"labels": labels}, plan)
    if not query.keeps_ranked_scores:
        return search
    return search._replace(plan=plan._replace(out=plan.out._replace(dtype=as_search(search).ranked_type)))


def best_first(keys: Array, scores: Array, metric: str) -> Array:
    """Return the order of hits along their last axis. Ties go to the lower key."""
    charge_memory(_BYTES_PER_HIT * keys.size)
    if keys.dtype == BYTES:
        keys = np.unique(keys, return_inverse=True)[1].reshape(keys.shape)
    return np.lexsort((keys, scores if metric == "l2" else -scores))


def _tie(first: Array, second: Array) -> bool:
    return bool(((first == second) | (np.isnan(first) & np.isnan(second))).any())


def with_ties_by_text(hits: Hits, keys: Column, query: Query, has_every_row: bool) -> Hits | None:
    """Cut hits with spares down to the best `k`. Return None if a row that is not among them may belong there."""
    cells, scores = hits
    k = query.k
    if not has_every_row and k and _tie(scores[..., k - 1], scores[..., -1]):
        return None
    leading = scores[..., : k + 1]
    if _tie(leading[..., 1:], leading[..., :-1]):
        order = best_first(keys.values_of(cells), scores, query.metric)
        cells = np.take_along_axis(cells, order, -1)  # Only ties have moved, so the scores stay in place.
    return Hits(cells[..., :k].copy(), scores[..., :k].copy())
