"""`embedding_bag`: a segment op whose groups point straight into the table."""

import numpy as np

from opserve_kernels._datatypes import INT64, Array, component
from opserve_kernels._layout import as_rows
from opserve_kernels._native.folds import needs_wide_mean, wide_mean
from opserve_kernels._native.groups import Groups, sorted_groups, unsorted_groups
from opserve_kernels._native.segment import reduce_groups


def _bags(indices: Array, segment_ids: Array | None, offsets: Array | None, bags: int) -> Groups:
    """The groups of positions in the flattened `indices`."""
    if segment_ids is None:
        assert offsets is not None
        ends = np.append(offsets[1:], len(indices))
        if indices.ndim == 1:
            used = np.flatnonzero(ends > offsets)
            return Groups(np.append(offsets[used], len(indices)).astype(INT64, copy=False), used)
        segment_ids = np.arange(offsets.size).repeat(ends - offsets)
    if indices.ndim > 1:  # Each further position has bags of its own.
        positions = indices[0].size
        segment_ids = (segment_ids.astype(INT64)[:, None] * positions + np.arange(positions)).ravel()
    return sorted_groups(segment_ids) or unsorted_groups(segment_ids, bags)


def embedding_bag(
    out: Array,
    x: Array,
    indices: Array,
    mode: str,
    segment_ids: Array | None = None,
    offsets: Array | None = None,
    weights: Array | None = None,
) -> None:
    out, table = (as_rows(*rows).view(component(x.dtype)) for rows in ((out, indices.ndim), (x, 1)))
    bags = _bags(indices, segment_ids, offsets, len(out))
    members = bags.order if bags.order.size else slice(None)
    groups = bags._replace(order=indices.ravel()[members].astype(INT64, copy=False))
    if needs_wide_mean(mode, x.dtype):
        counts = np.zeros(out.shape, INT64)
        counts[groups.targets] = np.diff(groups.starts)[:, None]
        wide_mean(out, lambda fold, target: reduce_groups(fold, target, table, groups), counts.ravel())
    else:
        reduce_groups(mode, out, table, groups, None if weights is None else weights.ravel()[members])
