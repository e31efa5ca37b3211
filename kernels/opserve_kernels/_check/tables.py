"""Cases for the table ops."""

import math

import numpy as np

from opserve_kernels._check.case import (
    Case,
    CaseMaker,
    Rng,
    pick,
    random_indices,
    random_shape,
    random_tensor,
    rounded,
    widened,
)
from opserve_kernels._check.indexing import addressing
from opserve_kernels._check.segments import random_ids, segment_answer
from opserve_kernels._datatypes import COMPLEX, FLOATS, FP16, FP32, FP64, INTEGERS, NAMES, UINT8, DType


def _embedding_bag(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1), summable=True)
    count = int(rng.integers(2 * len(x) + 2))
    trailing_shape = pick(rng, (), (), (), (2,))
    indices = random_indices(rng, 0, len(x), (count, *trailing_shape))
    ids, given, segments = random_ids(rng, len(indices))
    mode = pick(rng, "sum", "sum", "mean", *(() if dtype in COMPLEX else ("min", "max")))
    arguments = {"x": x, "indices": indices, "mode": mode, "num_segments": given, "segment_ids": ids}
    if rng.random() < 0.4:
        ids.sort()
        arguments |= {"segment_ids": None, "offsets": ids.searchsorted(np.arange(segments)).astype(indices.dtype)}
    if indices.size and (not len(x) or rng.random() < 0.05):
        indices.flat[-1] = pick(rng, -1, len(x))
        return Case(arguments, None)
    if mode != "sum" or dtype not in FLOATS or rng.random() < 0.5:
        return Case(arguments, *segment_answer(mode, x[indices], ids, segments))
    weights = random_tensor(rng, dtype, indices.shape, summable=True)
    scaled = widened(x[indices]) * widened(weights).reshape(indices.shape + (1,) * (x.ndim - 1))
    total, error = segment_answer(mode, scaled, ids, segments)
    return Case(arguments | {"weights": weights}, *rounded(total, dtype, error * (1 if dtype == FP64 else 1e7)))


def _scatter_nd_update(rng: Rng, dtype: DType, size: int) -> Case:
    x, index, positions = addressing(rng, dtype, size)
    updates = random_tensor(rng, dtype, index.shape[:-1] + x.shape[index.shape[-1] :])
    arguments = {"x": x, "index": index, "updates": updates}
    if positions is None:
        return Case(arguments, None)
    expected = x.flatten()
    targets, last = np.unique(positions.ravel()[::-1], return_index=True)
    expected[targets] = updates.ravel()[::-1][last]
    return Case(arguments, expected.reshape(x.shape))


def _full(rng: Rng, dtype: DType, size: int) -> Case:
    shape = random_shape(rng, size)
    value = random_tensor(rng, dtype, ()).real.item()
    expected = np.array(value).astype(dtype).repeat(math.prod(shape)).reshape(shape)
    return Case({"shape": list(shape), "value": value, "datatype": NAMES[dtype]}, expected)


def _nearest(rng: Rng, dtype: DType, size: int) -> Case:
    """Values have few bits, so that the scores are exact in FP64, and many of them tie."""
    width = int(pick(rng, 0, 1, 3, 16, 33, 100) if size <= 5000 else pick(rng, 5, 64, 77))
    unit = 1 if dtype in INTEGERS else 2.0 ** pick(rng, 0, -3, -12)
    high = pick(rng, 2, 100)
    low = 0 if dtype == UINT8 else -high
    x = (rng.integers(low, high, (size // max(width, 1), width)) * unit).astype(dtype)
    batch_shape = pick(rng, (), (1,), (2,), (9,))
    queries = rng.integers(0, high, (*batch_shape, width))
    queries = queries.astype(pick(rng, dtype, FP32, FP16, FP64))
    if dtype not in INTEGERS and x.size:
        x.flat[rng.integers(x.size, size=pick(rng, 0, 0, 3))] = pick(rng, np.nan, np.inf, -np.inf)
    k = int(pick(rng, 0, 1, 10, 10, 300))
    metric = pick(rng, "dot", "cosine", "l2")
    mask = pick(rng, None, None, rng.random(len(x)) < pick(rng, 0.02, 0.7))
    passing = np.arange(len(x)) if mask is None else np.flatnonzero(mask)
    rows = widened(x[passing])
    asked = widened(queries)[..., None, :]
    scores = ((rows - asked) ** 2 if metric == "l2" else rows * asked).sum(-1)
    if metric == "cosine":
        scores = np.where(scores == 0, 0, scores / (np.sqrt((rows**2).sum(-1)) * np.sqrt((asked**2).sum(-1))))
    scores = scores.astype(FP32)
    best = np.argsort(scores if metric == "l2" else -scores, axis=-1, kind="stable")[..., :k]
    expected = {"scores": np.take_along_axis(scores, best, -1), "indices": passing[best]}
    return Case({"x": x, "queries": queries, "mask": mask, "k": k, "metric": metric}, expected)


CASES: dict[str, CaseMaker] = {
    "embedding_bag": _embedding_bag,
    "scatter_nd_update": _scatter_nd_update,
    "nearest": _nearest,
    "full": _full,
}
