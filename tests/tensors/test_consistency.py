"""Reads and writes at the same time."""

import asyncio
import http.client
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve._runtime.context import WorkContext
from opserve._runtime.scheduler import Scheduler
from opserve._storage.locks import Mode, NameLocks
from tests.support.server import Server


@pytest.fixture(params=["memory", "durable"])
def storage(request, tmp_path):
    return ["--data", tmp_path] if request.param == "durable" else []


def begin_download(server, name):
    """A download that has started, and that nobody reads yet."""
    connection = server.connect()
    connection.request("GET", f"/v2/tensors/{name}", headers={"Accept": "application/x-npy", "Connection": "close"})
    return connection.getresponse()


@pytest.mark.thorough
def test_no_read_is_torn_and_no_write_is_lost(storage):
    index, ones = np.arange(2048)[:, None], np.ones((2048, 64), np.int32)
    with Server(*storage) as server, ThreadPoolExecutor(6) as threads:
        first = server.put("t", ones * 0).version

        def write(_):
            return server.op("scatter_nd_add_", x="@t", index=index, updates=ones).version

        def read(n):
            reply = server.get("/v2/tensors/t") if n % 2 else server.op("gather", x="@t", indices=index[:, 0])
            assert np.unique(reply.out).tolist() == [int(reply.headers["Opserve-Versions"][2:]) - first]

        pending = [threads.submit(read if n % 3 else write, n) for n in range(240)]
        assert sorted(filter(None, (each.result() for each in pending))) == list(range(first + 1, first + 81))
        assert (server.fetch("t") == 80).all()


def test_a_stalled_download_shows_one_version_and_holds_no_writer_up(storage):
    rng = np.random.default_rng(0)
    original = rng.integers(100, size=(1_000_003, 5, 3), dtype=np.int32)
    with Server(*storage) as server:
        server.put("t", original)
        download = begin_download(server, "t")
        for depth in (1, 2, 3, 1):
            index = np.vstack([rng.integers(original.shape[:depth], size=(500, depth)), [[-1] * depth]])
            updates = np.full((501, *original.shape[depth:]), -1, np.int32)
            assert server.op("scatter_nd_update_", x="@t", index=index, updates=updates).status == 200
        assert server.delete("t").status == 200
        assert download.read()[128:] == original.tobytes()


@pytest.mark.parametrize("pressure", ["row writes", "a new tensor"])
@pytest.mark.thorough
def test_a_download_that_outgrows_the_budget_is_cut_off(pressure):
    with Server("--max-memory-bytes", 90_000_000) as server:
        server.op("full", shape=[20_000, 1000], value=0, datatype="FP32", out="@t")
        download = begin_download(server, "t")
        if pressure == "row writes":
            for first in range(12_000, 20_000, 1000):
                rows = {"index": np.arange(first, first + 1000)[:, None], "updates": np.ones((1000, 1000), np.float32)}
                assert server.op("scatter_nd_add_", x="@t", **rows).status == 200
        else:
            server.delete("t")
            assert server.op("full", shape=[80_000_000], value=True, out="@t").status == 200
        with pytest.raises(http.client.IncompleteRead):
            download.read()
        assert server.op("full", shape=[10_000_000], value=True, out="@rest").status == 200


def test_readers_share_a_lock_but_do_not_overtake_a_writer():
    locks, order = NameLocks(), []

    async def take(label, exclusive):
        await locks.acquire("t", Mode.EXCLUSIVE if exclusive else Mode.READ, WorkContext(Scheduler(1, 0)))
        order.append(label)
        locks.release("t")

    async def play():
        await locks.acquire("t", Mode.READ, WorkContext(Scheduler(1, 0)))
        await take("another reader", False)
        turns = asyncio.gather(take("writer", True), take("late reader", False))
        await asyncio.sleep(0.01)
        locks.release("t")
        await turns

    asyncio.run(play())
    assert (order, locks._locks) == (["another reader", "writer", "late reader"], {})
