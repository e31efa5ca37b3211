"""Cases for the segment ops."""

from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._check.case import (
    Case,
    CaseMaker,
    Rng,
    divided,
    pick,
    random_indices,
    random_shape,
    random_tensor,
    rounded,
    sum_error,
    truncated_quotient,
    widened,
)
from opserve_kernels._datatypes import COMPLEX, FLOATS, INEXACT, Array, DType


def segment_answer(mode: str, data: Array, ids: Array, segments: int) -> tuple[Any, ...]:
    """Return the expected result, and its tolerance if it has one."""
    shape = (segments, *data.shape[1:])

    def summed(values: Array) -> Array:
        total = np.zeros(shape, values.dtype)
        np.add.at(total, ids, values)
        return total

    if mode in ("max", "min"):
        values = widened(data) if data.dtype in FLOATS else data
        best = np.zeros(shape, values.dtype)
        best[ids] = values
        combine = np.maximum if mode == "max" else np.minimum
        combine.at(best, ids, values)
        return (best.astype(data.dtype),)
    counts = np.bincount(ids, minlength=segments).clip(1).reshape(segments, *[1] * (data.ndim - 1))
    if data.dtype not in INEXACT:
        if mode == "sum":
            return (summed(data),)
        return (truncated_quotient(summed(data.astype(object)), counts, data.dtype),)
    total = summed(data.astype(np.clongdouble if data.dtype in COMPLEX else np.longdouble)).astype(widened(data).dtype)
    error = summed(np.nan_to_num(np.abs(widened(data)))) * sum_error(data.dtype)
    if mode == "mean":
        total = divided(total, counts)
        error = error / counts
    return rounded(total, data.dtype, error)


def random_ids(rng: Rng, rows: int) -> tuple[Array, int | None, int]:
    """Return random ids that may be sorted, the `num_segments` to pass, and the resulting number of segments."""
    ids = random_indices(rng, 0, pick(rng, 1, 3, rows // 20, rows // 3, rows + 2, min(10 * rows, 3000)), (rows,))
    if rng.random() < 0.5:
        ids.sort()
    needed = int(ids.max(initial=-1)) + 1
    given = pick(rng, None, needed, needed + 2)
    return ids, given, needed if given is None else given


def _segment(mode: str, rng: Rng, dtype: DType, size: int) -> Case:
    data = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1), summable=mode in ("sum", "mean"))
    ids, given, segments = random_ids(rng, len(data))
    arguments = {"data": data, "segment_ids": ids, "num_segments": given}
    if ids.size and rng.random() < 0.05:
        ids[rng.integers(ids.size)] = pick(rng, -1, segments)
        return Case(arguments | {"num_segments": segments}, None)
    return Case(arguments, *segment_answer(mode, data, ids, segments))


CASES: dict[str, CaseMaker] = {f"segment_{mode}": partial(_segment, mode) for mode in ("sum", "mean", "min", "max")}
