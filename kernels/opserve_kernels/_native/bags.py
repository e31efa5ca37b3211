"""`embedding_bag`: a segment op whose groups point straight into the table."""

import numpy as np

from opserve_kernels._datatypes import INT64, Array
from opserve_kernels._native.folds import needs_wide_mean, wide_mean
from opserve_kernels._native.grouping import Groups, sorted_groups, unsorted_groups
from opserve_kernels._native.segment import real_rows, reduce_groups


def _bags(indices: Array, segment_ids: Array | None, offsets: Array | None, bags: int) -> Groups:
    """The groups of positions in the flattened `indices`."""
    if segment_ids is None:
        assert offsets is not None
        if indices.ndim == 1 and bags == offsets.size:
            starts = np.empty(bags + 1, INT64)
            starts[:-1], starts[-1] = offsets, indices.size
            return Groups(starts)
        segment_ids = np.arange(offsets.size).repeat(np.diff(offsets, append=len(indices)))
    if indices.ndim > 1:  # Each further position has bags of its own.
        positions = indices[0].size
        segment_ids = (segment_ids.astype(INT64)[:, None] * positions + np.arange(positions)).ravel()
    return sorted_groups(segment_ids, bags) or unsorted_groups(segment_ids, bags)


def embedding_bag(
    out: Array,
    x: Array,
    indices: Array,
    mode: str,
    segment_ids: Array | None = None,
    offsets: Array | None = None,
    weights: Array | None = None,
) -> None:
    out, table = real_rows(out, indices.ndim), real_rows(x, 1)
    bags = _bags(indices, segment_ids, offsets, len(out))
    members = bags.order if bags.order.size else slice(None)
    groups = Groups(bags.starts, bags.targets, indices.ravel()[members].astype(INT64, copy=False))
    if needs_wide_mean(mode, x.dtype):
        counts = np.zeros(out.shape, INT64)
        counts[groups.targets if groups.targets.size else slice(None)] = np.diff(groups.starts)[:, None]
        wide_mean(out, lambda fold, target: reduce_groups(fold, target, table, groups), counts.ravel())
    else:
        reduce_groups(mode, out, table, groups, None if weights is None else weights.ravel()[members])
