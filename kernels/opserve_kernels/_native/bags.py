"""The `embedding_bag` kernel, a segment op that reads its rows directly from the table."""

import math
from functools import partial

import numpy as np

from opserve_kernels._datatypes import INT64, Array
from opserve_kernels._errors import TooLargeError
from opserve_kernels._layout import Bags, flat_ids, ids_from_offsets
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.arithmetic import cast
from opserve_kernels._native.filling import clear, copy
from opserve_kernels._native.folds import needs_wide_mean, wide_mean
from opserve_kernels._native.gather import gather
from opserve_kernels._native.grouping import Groups, with_groups
from opserve_kernels._native.segment import real_rows, reduce_groups

MAX_VALUES_READ = 1 << 36  # Indices may repeat, so memory does not bound the work. This many take some seconds.


def _in_order_of(bags: Groups, values: Array) -> Array:
    if not bags.order.size:
        return values.ravel()
    ordered = empty((values.size,), values.dtype)
    gather(ordered, values, bags.order, (1, 1, values.size, 1))
    return ordered


def _reduce_bags(mode: str, out: Array, table: Array, indices: Array, weights: Array | None, bags: Groups) -> None:
    """Reduce the table rows of each bag into `out`. `bags` are groups of positions in the flattened `indices`."""
    rows = _in_order_of(bags, indices)
    if rows.dtype != INT64:
        narrow = rows
        rows = empty(rows.shape, INT64)
        copy(rows, narrow)
    groups = bags._replace(order=rows)
    if needs_wide_mean(mode, table.dtype):
        charge_memory(2 * out.nbytes)
        counts = np.zeros(out.shape, INT64)
        targets = groups.targets if groups.targets.size else slice(None)
        counts[targets] = np.diff(groups.starts)[:, None]
        wide_mean(out, lambda fold, target: reduce_groups(fold, target, table, groups), counts.ravel())
    else:
        if weights is not None:
            weights = _in_order_of(bags, weights)
        reduce_groups(mode, out, table, groups, weights)


def embedding_bag(out: Array, x: Array, mode: str, padding_idx: int | None = None, **bags: Array) -> None:
    count = bags["indices"].size
    width = math.prod(x.shape[1:])
    if count * width > MAX_VALUES_READ:
        raise TooLargeError(f"{count} indices times rows of {width} values is over the limit of {MAX_VALUES_READ}")
    indices, segment_ids, offsets, weights = Bags(**bags).without_padding(padding_idx)
    if not indices.size:
        clear(out)
        return
    if out.dtype != x.dtype and mode in ("min", "max"):  # These folds can give only the rows' own type.
        best = empty(out.shape, x.dtype)
        embedding_bag(best, x, mode, padding_idx, **bags)
        cast(out, best)
        return
    out = real_rows(out, out.ndim - x.ndim + 1)
    reduce_bags = partial(_reduce_bags, mode, out, real_rows(x, 1), indices, weights)
    if segment_ids is None:
        assert offsets is not None
        if indices.ndim == 1:
            starts = empty((len(out) + 1,), INT64)
            starts[: offsets.size] = offsets
            starts[offsets.size :] = indices.size
            reduce_bags(Groups(indices.size, starts))
            return
        segment_ids = ids_from_offsets(offsets, len(indices))
    with_groups(flat_ids(segment_ids, indices), len(out), reduce_bags)
