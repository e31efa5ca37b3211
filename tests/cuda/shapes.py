"""Calls whose shapes reach the paths of the `cuda` kernels that small random cases do not.

Their values are small whole numbers, so that sums are exact in any order, and ties are many.
"""

import numpy as np

from opserve_kernels._datatypes import BOOL, FLOATS, INT8, UINT8, UNSIGNED

REDUCED = [
    ((1_000_003,), None),  # One long row is cut into parts.
    ((3, 70_001), [1]),  # These rows start at odd addresses.
    ((20_001, 3), [1]),
    ((17_000, 64), [1]),
    ((9_001, 48), [0]),
    ((9_001, 37), [0]),
    ((150_000, 2), [0]),
    ((3, 500, 16), [1]),
    ((5, 3, 2_100), [0, 2]),
    ((2, 3) * 5 + (2,), [0, 2, 4, 6, 8, 10]),  # No axes can be merged.
]


def calls(dtype, rng):
    """Yield an op's name and its arguments."""

    def values(*shape):
        return rng.integers(0 if dtype in UNSIGNED or dtype == BOOL else -3, 4, shape).astype(dtype)

    for shape, dims in REDUCED:
        x = values(*shape)
        yield from ((op, {"x": x, "dims": dims}) for op in ("sum", "mean", "max", "all"))
        if dims is None or len(dims) == 1:
            axis = dims[0] if dims else 0
            x.flat[rng.integers(x.size, size=3)] = 5
            yield from ((op, {"x": x, "axis": axis}) for op in ("argmax", "cumsum"))
            yield from ((op, {"x": x, "axis": axis}) for op in ("softmax", "normalize") if dtype in FLOATS)

    for shape, k, axis in (((200_001,), 10, 0), ((2, 40_000), 100, 1), ((30_000,), 256, 0), ((3, 5000), 300, 1)):
        yield "top_k", {"x": values(*shape), "k": k, "axis": axis, "largest": bool(k % 20)}
    yield "top_k", {"x": values(2000, 33), "k": 5, "axis": 0}
    rising = np.sort(rng.integers(0, 120, 20_000)).astype(dtype)
    yield "top_k", {"x": rising, "k": 40}

    yield "transpose", {"x": values(3, 130, 70), "perm": [0, 2, 1]}
    yield "transpose", {"x": values(2, 17, 2, 3, 2, 3, 2, 19), "perm": [6, 7, 4, 2, 5, 0, 3, 1]}
    yield "transpose", {"x": values(2, 3, 2, 3, 2, 16), "perm": [4, 2, 0, 3, 1, 5]}
    yield "slice", {"x": values(40, 96), "starts": [30, 16], "ends": [2, 80], "steps": [-3, 1]}
    yield "pad", {"x": values(9, 32), "before": [1, 16], "after": [2, 0], "value": 1}
    yield "less_than", {"x": values(2, 1, 3, 1, 2, 32), "y": values(3, 1, 2, 1, 32)}
    yield "gather_nd", {"x": values(2, 3, 2, 3, 2, 4), "index": rng.integers(-2, 2, (50, 5))}
    yield "take_along_axis", {"x": values(2, 1, 3, 1, 2, 9), "indices": rng.integers(-9, 9, (1, 3, 1, 2, 1, 4))}
    yield "nonzero", {"x": values(2, 3, 5, 7, 300)}
    yield "isin", {"x": values(5000), "y": rng.integers(2, 1 << 40, 5000) % rng.choice([3, 1 << 40], 5000)}
    index = rng.integers(-50, 50, (20_000, 1))
    yield "scatter_nd_update", {"x": values(50, 6), "index": index, "updates": values(20_000, 6)}
    if dtype == BOOL:
        return

    count = 70_000  # One segment then fills blocks of two levels.
    skewed = np.where(rng.random(count) < 0.7, 11, rng.integers(300, size=count))
    for ids in (skewed, np.sort(skewed), rng.integers(count, size=count).astype(np.int32)):
        for width in ((), (16,)):
            data = values(count, *width)
            yield from ((op, {"data": data, "segment_ids": ids}) for op in ("segment_sum", "segment_max"))
    yield "segment_mean", {"data": values(count, 3), "segment_ids": skewed}
    yield "scatter_nd_add", {"x": values(300, 16), "index": skewed[:, None], "updates": values(count, 16)}
    yield "scatter_nd", {"index": skewed[:, None], "updates": values(count), "shape": [300]}
    table, indices = values(100, 16), rng.integers(-1, 100, count)
    for mode in ("sum", "mean", "min"):
        bag = {"x": table, "mode": mode, "padding_idx": -1}
        yield "embedding_bag", bag | {"indices": indices, "offsets": np.array([0, 0, 5, 60_000, count])}
        yield "embedding_bag", bag | {"indices": indices.reshape(2, -1), "num_segments": 3}
        yield "embedding_bag", bag | {"indices": indices.reshape(-1, 2), "segment_ids": skewed[: count // 2]}
    if dtype.itemsize < 8:
        yield (
            "embedding_bag",
            {"x": table, "indices": indices[:60].reshape(4, 15) % 100, "mode": "mean", "output_dtype": "FP64"},
        )

    if dtype in FLOATS or dtype in (INT8, UINT8):
        for width, queries, k in ((32, 1, 10), (100, 9, 10), (34, 33, 3), (7, 2, 40), (16, 2, 200), (16, 3, 300)):
            rows = 14_001 if k > 10 else 2_001
            search = {"x": values(rows, width), "queries": values(queries, width), "k": k}
            yield "nearest", search | {"metric": "l2"}
            yield "nearest", search | {"mask": rng.random(rows) < 0.5}
