"""Searches that wait together share one pass, and `matmul` then `top_k` is such a search."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.server import InProcess, Server, step, wait_until
from tests.support.tables import Remote

# This server logs the size of each pass, and holds it back while a file exists.
WITH_SLOW_PASSES = """
import os, sys, time
from opserve._cli import main
from opserve._tensors import searches

def run_searches(asked, backend, real=searches.run_searches):
    print("pass for", len(asked), file=sys.stderr, flush=True)
    while os.path.exists(os.environ["HOLD"]):
        time.sleep(0.005)
    return real(asked, backend)

searches.run_searches = run_searches
main()
"""
RNG = np.random.default_rng(0)
ROWS = RNG.integers(-9, 10, (20_000, 32)).astype(np.float32)
QUERIES = RNG.integers(-9, 10, (8, 32)).astype(np.float32)


def best(query, k, mask=None):
    passing = np.arange(len(ROWS)) if mask is None else np.flatnonzero(mask)
    return passing[np.argsort(-(ROWS[passing] @ query), kind="stable")[:k]].tolist()


def test_waiting_searches_share_a_pass_and_each_gets_its_own_answer(tmp_path):
    hold, numbers = tmp_path / "hold", np.arange(len(ROWS))
    options = {"command": [sys.executable, "-c", WITH_SLOW_PASSES], "env": {"HOLD": str(hold)}}
    with Server(**options) as server, ThreadPoolExecutor(16) as callers:
        server.put("x", ROWS)
        table = Remote(server, "t", {"v": {"datatype": "FP32", "shape": [32]}})
        table.verb("upsert", {"v": ROWS[::-1]}, keys=numbers[::-1])

        def by_op(at, k, mask):
            given = {} if mask is None else {"mask": mask}
            return server.op("nearest", x="@x", queries=QUERIES[at], k=k, **given).outputs["indices"].tolist()

        def by_step(at, k, mask):
            steps = [step("s", "nearest", x="@x", queries="$q", k=k, **({} if mask is None else {"mask": "$m"}))]
            given = {} if mask is None else {"m": mask}
            return server.pipeline(steps, {"out": "$s.indices"}, q=QUERIES[at], **given).out.tolist()

        def by_product(at, k, mask):
            steps = [step("p", "matmul", x="@x", y="$q"), step("s", "top_k", x="$p", k=k)]
            return server.pipeline(steps, {"out": "$s.indices"}, q=QUERIES[at]).out.tolist()

        def by_key(at, k, mask):
            return table.found(QUERIES[at], k=k, filter=[] if mask is None else [["key", "in", numbers[mask].tolist()]])

        for ways, masks in [
            ([by_op, by_step], [None, numbers % 3 == 0, numbers < 4, None, numbers < 0]),
            ([by_key], [numbers % 2 == 0, numbers > 19_000, numbers < 4, numbers % 7 == 0]),
            ([by_product], [None] * 4),
        ]:
            asked = [(at, (3, 10, 40)[at % 3], mask) for at, mask in enumerate(masks)]
            for arguments in asked:  # Every loop gets compiled, so that no pass is started again.
                assert ways[0](*arguments) == best(QUERIES[arguments[0]], *arguments[1:])
            server.op("nearest", x="@x", queries=QUERIES)
            hold.touch()
            passes = server.log.count("pass for")
            first = callers.submit(ways[0], *asked[0])
            wait_until(lambda passes=passes: server.log.count("pass for") > passes)
            rest = [callers.submit(ways[arguments[0] % len(ways)], *arguments) for arguments in asked]
            waiting = sum(mask is None or bool(mask.any()) for mask in masks)  # If no row passes, no pass is needed.
            server.wait_for("requests_queued", waiting)
            hold.unlink()
            assert [each.result() for each in (first, *rest)] == [
                best(QUERIES[at], k, mask) for at, k, mask in (asked[0], *asked)
            ]
            assert re.findall(r"pass for (\d+)", server.log)[passes:] == ["1", str(waiting)]


def fused_and_not(server, x, y, transpose_y, **settings):
    steps = [step("p", "matmul", x="$x", y="$y", transpose_y=transpose_y), step("s", "top_k", x="$p", **settings)]
    outputs = {"values": "$s.values", "indices": "$s.indices"}
    return [server.pipeline(steps, outputs, {"opserve_fuse": fuse}, x=x, y=y) for fuse in (True, False)]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, pytest.param(bfloat16, marks=pytest.mark.thorough), np.float64]
)
def test_fusing_keeps_the_answers(server, dtype, largest):
    """The sums are exact in FP32, so the two agree to the bit. They are too large for FP16, so rounding makes ties."""
    rows, queries = (ROWS[:3000] + 40).astype(dtype), np.abs(QUERIES[:6]).astype(dtype)
    rows[[5, 900], 3], rows[17, 0], rows[[2000, 30]] = np.nan, -np.inf, 60_000
    queries[:, 0] = 1
    for x, y, transpose_y, axis in [
        (queries, rows, True, -1),
        (queries.reshape(2, 3, 32), rows, True, 2),
        (queries[0], rows, True, 0),
        (rows, queries[0], False, -1),
        (rows, queries, True, 0),
        (rows, queries.T, False, 0),
        (queries, rows.T, False, -1),
        (ROWS[:3000].astype(np.int8), queries, True, 0),
    ]:
        fused, plain = fused_and_not(server, x, y, transpose_y, k=12, axis=axis, largest=largest)
        for name, expected in plain.outputs.items():
            assert fused.outputs[name].dtype == expected.dtype
            np.testing.assert_array_equal(fused.outputs[name].astype(float), expected.astype(float), strict=True)


def test_fusing_keeps_the_errors(server):
    for y, settings in [(ROWS, {"k": len(ROWS) + 1}), (ROWS, {"k": 1, "axis": 2}), (ROWS[:, :5], {"k": 1})]:
        fused, plain = fused_and_not(server, QUERIES, y, True, **settings)
        assert (fused.status, fused.body) == (400, plain.body)


def test_a_search_never_holds_all_the_scores():
    with InProcess(max_memory_bytes=24 << 20) as server:
        fused, plain = fused_and_not(server, ROWS[:500], ROWS, True, k=2)
        assert plain.is_error(413, "too_large")
        assert fused.outputs["indices"].tolist() == [best(query, 2) for query in ROWS[:500]]
