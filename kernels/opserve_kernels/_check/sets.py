"""Cases for the ops that look values up. The answers come from Python's own numbers, which compare exactly."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from typing import Any

import numpy as np

from opserve_kernels._check.case import Case, CaseMaker, Rng, pick, random_shape, random_tensor, widened
from opserve_kernels._datatypes import BOOL, FLOATS, FP32, FP64, INT8, INT64, UINT64, Array, DType

_MAX_SIZE = 40_000


def _numbers(x: Array) -> list[Any]:
    values = widened(x) if x.dtype in FLOATS else x
    return list(values.ravel().tolist())


def _keys(x: Array) -> list[tuple[bool, Any]]:
    """Return sort keys by which NaN comes last, and equals itself."""
    return [(True, 0) if math.isnan(each) else (False, each) for each in _numbers(x)]


def _two_tensors(rng: Rng, dtype: DType, size: int) -> tuple[Array, Array]:
    other = pick(rng, dtype, dtype, INT8, INT64, UINT64, FP32, FP64)
    x, y = (random_tensor(rng, each, random_shape(rng, min(size, _MAX_SIZE))) for each in (dtype, other))
    return x, y


def _isin(rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _two_tensors(rng, dtype, size)
    members = set(_numbers(y))
    return Case({"x": x, "y": y}, np.array([each in members for each in _numbers(x)], BOOL).reshape(x.shape))


def _searchsorted(rng: Rng, dtype: DType, size: int) -> Case:
    x, y = _two_tensors(rng, dtype, size)
    side = pick(rng, "left", "right")
    x = x.ravel()[sorted(range(x.size), key=_keys(x).__getitem__)]
    keys = _keys(x)
    place = bisect_left if side == "left" else bisect_right
    expected = np.array([place(keys, each) for each in _keys(y)], INT64).reshape(y.shape)
    return Case({"x": x, "y": y, "side": side}, expected)


def _unique(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, min(size, _MAX_SIZE)))
    keys = _keys(x)
    counts = Counter(keys)
    found_at = {key: at for at, key in enumerate(keys)}
    places = {key: place for place, key in enumerate(sorted(counts))}
    expected = {
        "values": x.ravel()[[found_at[key] for key in places]],
        "inverse": np.array([places[key] for key in keys], INT64).reshape(x.shape),
        "counts": np.array([counts[key] for key in places], INT64),
    }
    return Case({"x": x}, expected)


CASES: dict[str, CaseMaker] = {"isin": _isin, "searchsorted": _searchsorted, "unique": _unique}
