"""Shards, nodes, fronts and Ray's head are killed, and no acknowledged write is lost or made twice."""

import fcntl
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

from opserve_client import Client, IncompleteError
from tests.support.cluster import Cluster, keys_of, kill_shard, shards_of, wait_until_ready
from tests.support.server import Server, wait_until
from tests.support.tables import DOCS, Remote, as_dict, docs_table
from tests.tables.test_against_a_dict import LOST, SCHEMA, Model
from tools.local_ray import LocalRay

COUNTS = {"n": {"datatype": "INT64"}}


class AnyFront(Server):
    """Sends each request to the fronts in turn, until one gives neither a 502 nor a 503, as a load balancer would."""

    def __init__(self, fronts):
        self.fronts, self.troubles, self._turn = fronts, set(), 0

    def send(self, *request):
        deadline = time.monotonic() + 180
        while True:
            self._turn += 1
            try:
                if (reply := self.fronts[self._turn % len(self.fronts)].send(*request)).status not in (502, 503):
                    return reply
                self.troubles.add(reply.json["code"])
            except LOST:
                self.troubles.add("lost")
            assert time.monotonic() < deadline, self.troubles
            time.sleep(0.05)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_the_answers_are_one_servers_while_shards_a_node_and_a_front_are_killed(tmp_path):
    with LocalRay(3, 2, 1 << 31) as ray, Cluster(ray, tmp_path, shards=3) as cluster, ExitStack() as stack:
        fronts = [stack.enter_context(cluster.front()) for _ in range(2)]
        balancer, model, steady = AnyFront(fronts), Model(3, np.int64), fronts[0]
        table, counters, is_over = (
            Remote(balancer, "t", SCHEMA),
            Remote(balancer, "counters", COUNTS),
            threading.Event(),
        )

        def count(caller):
            """Keep writes in flight, so that the kills find some."""
            done = 0
            while not is_over.is_set():
                headers = {"Idempotency-Key": f"{caller} {done}"}
                assert counters.verb("add", {"n": 1}, headers, keys=np.arange(30)).status == 200
                done += 1
            return done

        def replace_a_front():
            fronts[1].kill()
            fronts[1] = stack.enter_context(cluster.front())

        def kill_a_node():
            ray.kill_node_of(wait_until_ready(steady)[1]["pid"])

        with ThreadPoolExecutor(4) as threads:
            callers = [threads.submit(count, caller) for caller in range(3)]
            try:
                for blow in (
                    lambda: kill_shard(steady, 0),
                    replace_a_front,
                    kill_a_node,
                    lambda: kill_shard(steady, 2),
                ):
                    for turn in range(16):
                        if turn == 5:
                            struck = threads.submit(blow)
                        verb, keys, values, headers = write = model.random_write()
                        assert table.verb(verb, values, headers, keys=keys).status == 200
                        model.apply(*write)
                        model.check_reads(table)
                    struck.result()
                    model.check_download(balancer.get(f"{table.path}/rows").outputs, model.rows)
            finally:
                is_over.set()
        assert counters.contents() == {key: {"n": sum(each.result() for each in callers)} for key in range(30)}
        assert {"lost", "incomplete", "overloaded"} <= balancer.troubles
        assert all(shard["epoch"] > 1 for shard in wait_until_ready(fronts[1]))


def test_the_sdks_default_retries_outlast_a_killed_shard_and_a_killed_node(tmp_path):
    with LocalRay(2, 2, 1 << 30) as ray, Cluster(ray, tmp_path).front() as front, Client(front.url) as client:
        table = client.create_table("t", {"n": ("INT64", [])})
        kill_shard(front, 0)
        table.add(range(10), {"n": 1})
        ray.kill_node_of(wait_until_ready(front)[1]["pid"])
        table.add(range(10), {"n": 1})
        assert table.lookup(range(10))["columns"]["n"].tolist() == [2] * 10


@pytest.fixture(scope="module")
def pair(ray, tmp_path_factory):
    with Cluster(ray, tmp_path_factory.mktemp("pair"), memory_bytes=1 << 24) as cluster, cluster.front() as front:
        yield cluster, front


def test_a_shard_whose_folder_is_held_waits_and_callers_get_errors_and_no_partial_answers(pair, name):
    cluster, front = pair
    docs, (here, there) = docs_table(front, name), (np.array(keys_of(number, 2, 2)) for number in (0, 1))
    before, pid = docs.contents(), wait_until_ready(front)[1]["pid"]
    with (cluster.folder / "shard-1/lock").open("ab") as lock:
        os.kill(pid, signal.SIGKILL)
        fcntl.flock(lock, fcntl.LOCK_EX)  # This stands for an old self that Ray has given up on.
        wait_until(lambda: "another server is using" in shards_of(front)[1].get("error", ""))
        for reply in (
            docs.verb("search", queries=np.ones(2)),
            docs.verb("lookup", keys=there, missing="zero", timeout=100_000),
            docs.verb("upsert", keys=np.concatenate([here, there]), timeout=100_000),
            front.get(f"{docs.path}/rows"),
            front.send("DELETE", docs.path),
        ):
            assert reply.is_error(503, "overloaded", "shard 1 is starting")
        assert docs.verb("lookup", keys=here, missing="zero").outputs["found"].tolist() == [False, False]
        assert docs.verb("delete", keys=here).status == 200
        assert (front.metrics()["shard_ready", "1"], front.op("abs", x=-1).out) == (0, 1)
        with cluster.front() as late:
            assert Remote(late, name).verb("lookup", keys=here, missing="zero").status == 200
    wait_until_ready(front)
    assert docs.contents() == before


def test_a_write_that_one_shard_has_missed_is_incomplete_until_a_retry(pair, name):
    _, front = pair
    table, keys, key = (
        Remote(front, name, COUNTS),
        np.array(keys_of(0, 2, 1) + keys_of(1, 2, 1)),
        {"Idempotency-Key": name},
    )
    assert table.verb("upsert", {"n": 0}, keys=keys).status == 200
    with frozen(wait_until_ready(front)[1]["pid"]):
        assert table.verb("lookup", keys=keys, timeout=200_000).is_error(504, "timeout")
        assert table.verb("add", {"n": 1}, key, keys=keys, timeout=500_000).is_error(502, "incomplete", "timeout")
        assert shards_of(front)[1]["state"] == "unreachable"
    for _ in range(2):
        assert table.verb("add", {"n": 1}, key, keys=keys).status == 200
    assert table.verb("lookup", keys=keys).outputs["columns.n"].tolist() == [1, 1]


def test_a_full_shard_makes_a_write_incomplete_unless_no_other_took_a_part(pair, name):
    _, front = pair
    table = Remote(front, name, {"v": {"datatype": "UINT8", "shape": [1 << 20]}})
    crowd, other = keys_of(1, 2, 20), keys_of(0, 2, 1)
    assert table.verb("upsert", keys=np.array(crowd)).is_error(413, "too_large", "shard 1", "--shard-memory-bytes")
    assert table.contents() == {}
    with Client(front.url, retries=1) as client, pytest.raises(IncompleteError, match="--shard-memory-bytes"):
        client.table(name).upsert(crowd + other)
    assert front.get(table.path).json["rows"] == 1


def test_an_incomplete_add_is_finished_from_its_error(pair, name):
    _, front = pair
    filler = Remote(front, f"{name}_filler", {"v": {"datatype": "UINT8", "shape": [1 << 20]}})
    table = Remote(front, name, {"n": {"datatype": "INT64"}, "v": {"datatype": "UINT8", "shape": [1 << 21]}})
    crowd = keys_of(1, 2, 20)
    while filler.verb("upsert", keys=np.array([crowd.pop()])).status == 200:
        pass
    keys = keys_of(0, 2, 1) + keys_of(1, 2, 2)
    with Client(front.url, retries=0) as client:
        with pytest.raises(IncompleteError) as raised:
            client.table(name).add(keys, {"n": 1})
        assert pickle.loads(pickle.dumps(raised.value)).idempotency_key == raised.value.idempotency_key is not None
        client.table(filler.name).drop()
        client.finish(raised.value)
    assert table.verb("lookup", keys=np.array(keys), columns="n").outputs["columns.n"].tolist() == [1, 1, 1]
    assert front.send("DELETE", table.path).status == 200


@pytest.mark.parametrize("verb", ["upsert", "lookup"])
def test_a_shard_whose_lock_has_lapsed_ends_rather_than_serve(pair, name, verb):
    """The test raises the epoch, as a successor on another machine would."""
    cluster, front = pair
    table, keys, old = Remote(front, name, COUNTS), np.array(keys_of(0, 2, 1)), wait_until_ready(front)[0]
    (cluster.folder / "shard-0/epoch").write_text(f"{old['epoch'] + 1} successor\n")
    if verb == "lookup":
        time.sleep(0.5)  # A successor waits for so long before it serves.
    assert (
        Remote(AnyFront([front]), name).verb(verb, keys=keys, missing="zero" if verb == "lookup" else None).status
        == 200
    )
    new = shards_of(front)[0]
    assert (new["epoch"], new["pid"] != old["pid"]) == (old["epoch"] + 2, True)
    assert len(table.contents()) == (verb == "upsert")


def test_a_download_that_loses_a_shard_is_cut_short(ray, tmp_path):
    with Cluster(ray, tmp_path) as cluster, cluster.front() as front:
        table = Remote(front, "t", {"v": {"datatype": "UINT8", "shape": [1 << 20]}})
        assert table.verb("upsert", keys=np.arange(100)).status == 200
        connection = front.connect()
        connection.request("GET", f"{table.path}/rows")
        response = connection.getresponse()
        kill_shard(front, 1)
        with pytest.raises(LOST):
            response.read()
        connection.close()


def test_nothing_is_lost_with_rays_head(tmp_path):
    for life in range(2):
        with LocalRay(2, 1, 1 << 30) as ray, Cluster(ray, tmp_path).front() as front:
            table = Remote(front, "t", DOCS)
            assert table.verb("add", {"year": 1}, {"Idempotency-Key": "once"}, keys=np.arange(9)).status == 200
            assert table.verb("add", {"year": 10}, {"Idempotency-Key": str(life)}, keys=np.arange(9)).status == 200
            rows = as_dict(front.get(f"{table.path}/rows").outputs)
            ray.kill()
            front.kill()
    assert rows == {key: {"vector": [0, 0], "year": 21} for key in range(9)}
