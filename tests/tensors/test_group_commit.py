"""Writes that arrive together share a commit, and nobody can tell."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.server import Server, binary_request, step, wait_until

# This server logs the size of each commit, and holds it back while a file exists.
WITH_A_SLOW_DISK = """
import os, sys, time
from opserve._cli import main
from opserve._storage.disk.folder import DataFolder

def commit(self, changes, records, real=DataFolder.commit):
    print("commit of", sum(getattr(change, "writes", 1) for change in changes), file=sys.stderr, flush=True)
    while os.path.exists(os.environ["HOLD"]):
        time.sleep(0.005)
    real(self, changes, records)

DataFolder.commit = commit
main()
"""


def update(server, op, name, index, updates, key=None):
    body, headers = binary_request({"index": np.array(index), "updates": updates}, {"x": f"@{name}"})
    return server.post(f"/v2/ops/{op}", body, headers | ({"Idempotency-Key": key} if key else {}))


def test_waiting_writes_share_one_commit_and_show_only_after_it(tmp_path):
    hold, one = tmp_path / "hold", np.ones((1, 2), np.float32)
    options = {"command": [sys.executable, "-c", WITH_A_SLOW_DISK], "env": {"HOLD": str(hold)}}
    with Server("--data", tmp_path / "data", **options) as server, ThreadPoolExecutor(16) as callers:
        for name in ("a", "b", "gone"):
            server.put(name, np.zeros((4, 2), np.float32))
        assert update(server, "scatter_nd_add_", "b", [[0]], one).version == 2
        hold.touch()
        commits = server.log.count("commit of")
        first = callers.submit(update, server, "scatter_nd_add_", "a", [[0]], one)
        wait_until(lambda: server.log.count("commit of") > commits)
        rest = [
            callers.submit(update, server, "scatter_nd_add_", name, [[0]], one, f"{n}")
            for n, name in enumerate("aaabb")
        ]
        blind = [step("w", "scatter_nd_add_", x="@a", index=[[0]], updates="$u")]
        rest += [callers.submit(server.pipeline, blind, u=one), callers.submit(server.put, "new", one)]
        rest += [callers.submit(server.delete, "gone")]
        server.wait_for("requests_queued", 8)
        assert server.op("sum", x="@a", timeout=100_000).is_error(504, "timeout")
        assert [each["version"] for each in server.get("/v2/tensors").json["tensors"]] == [1, 2, 1]
        hold.unlink()
        assert sorted(each.result().version for each in (first, *rest[:3], rest[5])) == [2, 3, 4, 5, 6]
        assert {each.result().status for each in rest} == {200}
        assert server.log.splitlines().count("commit of 8") == 1
        assert update(server, "scatter_nd_add_", "a", [[0]], one, "1").body == rest[1].result().body
        server.kill()
    with Server("--data", tmp_path / "data") as server:
        assert update(server, "scatter_nd_add_", "a", [[0]], one, "2").body == rest[2].result().body
        assert [server.fetch(name)[0, 0] for name in ("a", "b", "new")] == [5, 3, 1]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.thorough)])
def test_the_result_is_that_of_the_writes_one_by_one_in_the_order_of_their_versions(tmp_path, dtype):
    rng, shape = np.random.default_rng(0), (6, 3, 2)
    writes = []
    for _ in range(300):
        depth = rng.choice([1, 1, 1, 2, 3])
        index = rng.integers(shape[:depth], size=(rng.integers(5), depth))
        index[:1] += 9 * (rng.random() < 0.05)
        op = rng.choice(["scatter_nd_add_", "scatter_nd_add_", "scatter_nd_update_"])
        writes.append((op, index, rng.normal(size=(len(index), *shape[depth:])).astype(dtype)))
    with Server("--data", tmp_path) as server, ThreadPoolExecutor(16) as callers:
        server.put("t", np.zeros(shape, dtype))
        replies = list(callers.map(lambda write: update(server, write[0], "t", *write[1:]), writes))
        served = server.fetch("t")
        server.kill()
    assert [reply.status for reply in replies] == [400 if (index > 8).any() else 200 for _, index, _ in writes]
    done = {reply.version: write for reply, write in zip(replies, writes, strict=True) if reply.status == 200}
    assert sorted(done) == list(range(2, 2 + sum(reply.status == 200 for reply in replies)))
    assert all(each.headers["opserve-versions"] == f"t:{each.version - 1}" for each in replies if each.status == 200)
    expected = np.zeros(shape, dtype)
    for _, (op, index, updates) in sorted(done.items()):
        wide = expected.astype(np.float32)
        for place, values in zip(map(tuple, index), updates, strict=True):
            wide[place] = wide[place] * (op == "scatter_nd_add_") + values
        expected = wide.astype(dtype)
    with Server("--data", tmp_path) as server:
        assert server.fetch("t").tolist() == served.tolist() == expected.tolist()


def test_a_write_that_reads_its_own_tensor_takes_a_turn_of_its_own(tmp_path):
    steps = [
        step("row", "gather", x="@t", indices=[0]),
        step("more", "add", x="$row", y=1),
        step("w", "scatter_nd_update_", x="@t", index=[[0]], updates="$more"),
    ]
    with Server("--data", tmp_path) as server, ThreadPoolExecutor(8) as callers:
        server.put("t", np.zeros((2, 2), np.float32))
        assert set(callers.map(lambda _: server.pipeline(steps).status, range(40))) == {200}
        assert server.fetch("t").tolist() == [[40, 40], [0, 0]]
