"""`nearest` where quick arithmetic would go wrong, and the index from key to row."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opserve_kernels import InvalidArgumentError, TooLargeError, call
from opserve_kernels._native import nearest
from opserve_kernels._native.dot_tiles import Tiling
from opserve_kernels._native.key_index import KeyIndex

METRICS = ("dot", "cosine", "l2")


def check(x, queries, metric, k=10):
    rows, asked = x.astype(np.longdouble), queries.astype(np.longdouble)[:, None]
    exact = ((rows - asked) ** 2 if metric == "l2" else rows * asked).sum(-1)
    if metric == "cosine":
        exact /= np.sqrt((rows**2).sum(-1) * (asked**2).sum(-1))
    with np.errstate(over="ignore"):
        scores = exact.astype(np.float32)
    best = np.argsort(scores if metric == "l2" else -scores, kind="stable")[:, :k]
    found = call("nearest", x=x, queries=queries, metric=metric, k=k)
    assert found["indices"].tolist() == best.tolist()
    np.testing.assert_allclose(found["scores"], np.take_along_axis(scores, best, 1), rtol=2e-7)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [1, 6])
def test_near_twins_far_from_the_origin_and_extreme_scales(metric, count):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((3001 + count, 37))
    twins = (1000 + noise / 100).astype(np.float32)
    check(twins[count:], twins[:count], metric)
    for row_scale, query_scale in [(1e-25, 1e25), (1e25, 1e-25), (1e-42, 1), (1e-16, 1e-16), (1e19, 1e19), (1e37, 1)]:
        check((noise[count:] * row_scale).astype(np.float32), (noise[:count] * query_scale).astype(np.float32), metric)
    mixed = noise * 10.0 ** rng.integers(-30, 30, (len(noise), 1))
    check(mixed[count:].astype(np.float32), mixed[:count].astype(np.float32), metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16, bfloat16])
def test_narrow_rows_with_float_queries(metric, dtype):
    rng = np.random.default_rng(1)
    x = (rng.integers(0, 3, (2000, 70)) + 120).astype(dtype)
    check(x, 121 + rng.standard_normal((5, 70)) * 10.0 ** -np.arange(5)[:, None], metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("width", [3, 130, 1 << 15])
@pytest.mark.parametrize("has_byte_products", [False, True])
def test_queries_of_bytes_in_both_layouts(monkeypatch, metric, dtype, width, has_byte_products):
    """A processor without the instruction reads the layout for bytes too, in an image that was built on another."""
    monkeypatch.setattr(
        nearest, "tiling_for", lambda x, queries: Tiling(4, x.dtype if has_byte_products else np.dtype("i2"))
    )
    ends, rng = np.iinfo(dtype), np.random.default_rng(3)
    x = rng.choice(np.array([ends.min, ends.max, 1, 2], dtype), (40 + 20_000 // width, width))
    x[:, 0], x[5], x[-1] = 1, ends.max, ends.min or 1
    check(x, x[[5, -1, 0, 1, 2]], metric, k=3)


@pytest.mark.parametrize("width", [1 << 15, 70_000])
def test_integers_are_ranked_exactly_where_fp32_would_tie_or_int32_overflow(width):
    x = np.full((20, width), 255, np.uint8)
    x[:, 0], query = np.arange(20), np.append(1, x[0, 1:]).astype(np.uint8)
    found = call("nearest", x=x, queries=query, k=3)
    assert found["indices"].tolist() == [19, 18, 17]
    assert found["scores"].tolist() == [np.float32((width - 1) * 255**2 + n) for n in (19, 18, 17)]


def test_more_queries_than_one_pass_takes_and_a_full_sort():
    rng = np.random.default_rng(2)
    check(rng.standard_normal((700, 9), np.float32), rng.standard_normal((600, 9)), "cosine", k=3)
    check(np.sort(rng.standard_normal((9000, 1), np.float32), 0), np.float32([[1], [-1]]), "dot", k=10**12)


def test_no_small_request_runs_for_days():
    assert call("nearest", x=np.zeros((2**50, 0), np.int8), queries=np.zeros(0), k=2)["indices"].tolist() == [0, 1]
    with pytest.raises(TooLargeError, match="send fewer"):
        call("nearest", x=(many := np.zeros((2**21, 1), np.int8)), queries=many, k=1)


def test_zeros_nans_and_masks():
    x = np.float32([[np.nan, 1], [0, 0], [-1, 0], [2, 0], [1, 0]])
    found = call("nearest", x=x, queries=[[3, 0], [0, 0]], metric="cosine")
    assert found["indices"].tolist() == [[3, 4, 1, 2, 0], [1, 2, 3, 4, 0]]
    np.testing.assert_array_equal(found["scores"], [[1, 1, 0, -1, np.nan], [0, 0, 0, 0, np.nan]])
    assert call("nearest", x=x, queries=[1, 0], mask=x[:, 0] < 1.5, k=4)["indices"].tolist() == [4, 1, 2]


@pytest.mark.parametrize("backend", ["native", "emulated", pytest.param("gpu", marks=pytest.mark.cuda)], indirect=True)
def test_fp64_rows_keep_their_digits_and_their_range(backend):
    search = partial(call, "nearest", backend=backend, k=2)
    twins = 1e8 + np.arange(3000.0)[::-1, None] * [1e-3, 0]  # As FP32, they are all one vector.
    found = search(x=twins, queries=[1e8, 1e8], metric="l2")
    assert found["indices"].tolist() == [2999, 2998]
    np.testing.assert_allclose(found["scores"], [0, 1e-6], rtol=1e-4)
    for scale in (1e-300, 1e-60, 1e60, 1e300):
        rows = np.tile([-1.0, 0.0], (3000, 1))
        rows[[1700, 2900]] = [3 * scale, 4 * scale], [scale, 0]
        for query in ([1, 0], [scale, 0], [1 / scale, 0]):
            found = search(x=rows, queries=query, metric="cosine")
            assert (found["indices"].tolist(), found["scores"].tolist()) == ([2900, 1700], [1, np.float32(0.6)])
        assert search(x=rows, queries=[0, 1 / scale], k=1)["scores"].tolist() == [4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"x": np.ones((3, 2), np.int32)}, "INT32"),
        ({"x": np.ones(2, np.float32)}, "rows, width"),
        ({"queries": np.ones(2, np.int8)}, "floats or FP32"),
        ({"queries": np.ones((1, 1, 2))}, "count, 2"),
        ({"mask": np.ones(2, bool)}, "one for each row"),
        ({"k": -1}, "negative"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(InvalidArgumentError, match=words):
        call("nearest", **{"x": np.ones((3, 2), np.float32), "queries": np.ones(2), **arguments})


@pytest.mark.thorough
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("x86-64", "+sse2")])
def test_the_loops_for_older_processors(cpu, features):
    variables = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, "-m", "opserve", "check", "nearest"], env=variables, capture_output=True)
    assert b"6 pass, 0 unsupported, 0 wrong" in done.stdout
    done = subprocess.run(
        [sys.executable, "-m", "pytest", __file__, "-k", "both_layouts"], env=variables, capture_output=True
    )
    assert done.returncode == 0, done.stdout


def test_the_key_index_agrees_with_a_dict():
    rng, index, rows = np.random.default_rng(0), KeyIndex(), {}
    pool = np.append(rng.integers(-(2**63), 2**63, 40), [0, -1, -(2**63)])
    index.make_room(pool.size, pool[:0])
    for _ in range(2000):
        keys = rng.choice(pool, rng.integers(12))
        if rng.random() < 0.6:
            index.assign(keys, values := rng.integers(2**40, size=keys.size))
            rows |= zip(keys.tolist(), values.tolist(), strict=True)
        else:
            index.remove(keys)
            rows = {key: row for key, row in rows.items() if key not in keys}
        assert index.find(pool).tolist() == [rows.get(key, -1) for key in pool.tolist()]


@pytest.mark.parametrize("stride", [1, 2**16, 2**32, 2**32 + 1, 2**47, pow(0x9E3779B97F4A7C15, -1, 2**64)])
def test_keys_with_a_pattern_spread_over_the_slots(stride):
    """Random keys leave runs of at most some hundred full slots. A weak hash would leave one of thousands."""
    keys, index = np.arange(100_000, dtype=np.uint64) * np.uint64(stride), KeyIndex()
    index.make_room(keys.size, keys)
    assert np.array_equal(index.find(keys), np.arange(keys.size))
    assert np.diff(np.flatnonzero(index._slots[:, 1] == 0)).max() < 500
