"""Compares a local cluster with one server, and measures the costs that size a cluster. Run it in `tools.isolated`."""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from benchmarks.keyed_tables import filled, in_turn
from benchmarks.light_client import Connection, Message, infer_message, requests_per_second
from benchmarks.process import cpu_seconds, resident_bytes, wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server
from opserve_client import Client
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import Array
from tools.local_ray import LocalRay

ROWS = 1_000_000
WIDTH = 128
LOOKED_UP = 256
UPSERTED = 1000
_rng = np.random.default_rng(0)


class RunningServer(NamedTuple):
    client: Client
    url: str
    pid: int

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or 0

    def get(self, path: str) -> bytes:
        with urllib.request.urlopen(self.url + path) as reply:
            return bytes(reply.read())

    def shards(self) -> list[dict[str, Any]]:
        return list(parse_object(self.get("/v2/cluster"))["shards"])

    def sender(self, messages: Sequence[Message]) -> Callable[[], object]:
        """Return a function that sends the next of these messages each time it is called."""
        return in_turn(Connection(self.port), messages)


@contextmanager
def _serving(*flags: str) -> Iterator[RunningServer]:
    with local_server(*flags) as server, Client(server.url, retries=100) as client:
        wait_until_idle(server.pid)
        yield RunningServer(client, *server)


@contextmanager
def _cluster(ray: LocalRay, shards: int) -> Iterator[RunningServer]:
    with tempfile.TemporaryDirectory() as data:
        try:
            with _serving("--ray", ray.address, "--shards", str(shards), "--shard-data", data) as front:
                while {shard["state"] for shard in front.shards()} != {"ready"}:
                    time.sleep(0.2)
                yield front
        finally:
            subprocess.run([sys.executable, "-m", "opserve", "cluster", "stop", "--ray", ray.address], check=True)


def _random_rows(rows: int) -> tuple[Array, Array]:
    keys = _rng.integers(-(2**63), 2**63, rows)
    vectors = _rng.standard_normal((rows, WIDTH), np.float32).astype(np.float16)
    return keys, vectors


def _searches(count: int) -> list[Message]:
    queries = _rng.standard_normal((64, count, WIDTH), np.float32)
    return [infer_message("/v2/tables/t/search", {"queries": each}) for each in queries]


def _lookups(keys: Array) -> list[Message]:
    return [infer_message("/v2/tables/t/lookup", {"keys": _rng.choice(keys, LOOKED_UP)}) for _ in range(2000)]


def _upserts(keys: Array, vectors: Array) -> list[Message]:
    inputs = ({"keys": _rng.choice(keys, UPSERTED), "columns.vector": vectors[:UPSERTED]} for _ in range(64))
    return [infer_message("/v2/tables/t/upsert", each, is_keyed=True) for each in inputs]


def _bytes_of_a_search(front: RunningServer) -> float:
    def moved() -> float:
        counters = re.findall(rb"\nopserve_shard_\w+_bytes_total\S+ (\S+)", front.get("/metrics"))
        return sum(map(float, counters))

    search = front.sender(_searches(1))
    before = moved()
    for _ in range(100):
        search()
    return (moved() - before) / 100


def beside_one_server(ray: LocalRay) -> None:
    keys, vectors = _random_rows(ROWS)
    with (
        tempfile.TemporaryDirectory() as data,
        _serving("--threads=2", "--data", data) as one,
        _cluster(ray, 2) as front,
    ):
        for rows in (ROWS // 100, ROWS):
            started = time.perf_counter()
            filled(front.client, keys[:rows], vector=vectors[:rows])
            print(f"{rows:,} rows, loaded in {time.perf_counter() - started:.1f} s:", end=" ")
            print(f"a search moves {_bytes_of_a_search(front):.0f} bytes between the front and the shards")
        filled(one.client, keys, vector=vectors)
        from_cluster = front.client.table("t").search(vectors[:8], columns=["vector"])
        from_one = one.client.table("t").search(vectors[:8], columns=["vector"])
        assert np.array_equal(from_cluster["keys"], from_one["keys"])
        assert np.array_equal(from_cluster["scores"], from_one["scores"])
        looked_up = front.client.table("t").lookup(keys[:999])
        assert np.array_equal(looked_up["columns"]["vector"], vectors[:999])
        cases = {"search": _searches(1), "search of 32": _searches(32), "lookup": _lookups(keys)}
        cases["upsert"] = _upserts(keys, vectors)
        for label, messages in cases.items():
            runs = {"cluster": front.sender(messages), "one": one.sender(messages)}
            shard_pids = [shard["pid"] for shard in front.shards()]
            for pid in [one.pid, *shard_pids]:
                wait_until_idle(pid)
            sharded, alone = median_seconds(runs, turn_seconds=0.5, rounds=6).values()
            print(f"{label}: {sharded * 1e3:.2f} ms beside {alone * 1e3:.2f} ms, {sharded / alone:.2f}x the time")
        lone = requests_per_second(front.port, cases["search"], 1, 4)
        many = requests_per_second(front.port, cases["search"], 32, 4)
        print(f"32 callers search at {many:.0f}/s beside {lone:.0f}/s for one, {many / lone:.1f}x the rate")
        _report_a_shard(front, cases)
        _report_restarts(ray, front)
    print()


def _cpu_per_call(pids: Sequence[int], run: Callable[[], object]) -> list[float]:
    """Call `run` for 4 s, and return the CPU seconds that each process spent per call."""
    before = [cpu_seconds(pid) for pid in pids]
    ends = time.perf_counter() + 4
    calls = 0
    while time.perf_counter() < ends:
        run()
        calls += 1
    return [(cpu_seconds(pid) - used) / calls for pid, used in zip(pids, before, strict=True)]


def _report_a_shard(front: RunningServer, cases: dict[str, list[Message]]) -> None:
    shard = front.shards()[0]
    rows = shard["rows"]
    counted = shard["memory_used_bytes"]
    beyond = resident_bytes(shard["pid"]) - counted
    print(f"A shard counts {counted / rows:.0f} bytes a row, and holds {beyond / 1e6:.0f} MB more")
    for label in ("search", "search of 32"):
        [seconds] = _cpu_per_call([shard["pid"]], front.sender(cases[label]))
        print(f"{label}: {seconds / rows * 1e9:.1f} ms of its CPU for each million rows")


def _report_restarts(ray: LocalRay, front: RunningServer) -> None:
    killers: dict[str, Callable[[int], None]] = {
        "shard": lambda pid: os.kill(pid, signal.SIGKILL),
        "node": ray.kill_node_of,
    }
    for victim, kill in killers.items():
        shard = front.shards()[0]
        started = time.perf_counter()
        kill(shard["pid"])
        front.client.table("t")
        seconds = time.perf_counter() - started
        print(f"A killed {victim} with {shard['rows']:,} rows answers again after {seconds:.1f} s")
    ray.add_node()


def fan_out(ray: LocalRay) -> None:
    """Measure the CPU that each extra shard costs. The table is tiny, so only the requests' overhead counts."""
    keys, vectors = _random_rows(2000)
    cases = {"search": _searches(1), "lookup": _lookups(keys), "upsert": _upserts(keys, vectors)}
    counts = (1, 2, 4, 8)
    costs: dict[str, list[float]] = {label: [] for label in cases}
    for count in counts:
        with _cluster(ray, count) as front:
            filled(front.client, keys, vector=vectors)
            pids = [front.pid, *(shard["pid"] for shard in front.shards())]
            for label, messages in cases.items():
                own, *shards = _cpu_per_call(pids, front.sender(messages))
                costs[label].append(own)
                each = np.mean(shards)
                print(f"{count} shards, {label}: {own * 1e6:.0f} us of the front's CPU, {each * 1e6:.0f} of a shard's")
    for label, seconds in costs.items():
        slope, fixed = statistics.linear_regression(counts, seconds)
        print(f"{label}: the front spends {fixed * 1e6:.0f} us, and {slope * 1e6:.0f} more for each shard")


PARTS = {"beside": beside_one_server, "fan-out": fan_out}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    with LocalRay(nodes=2, cpus=4, memory_bytes=1 << 33) as ray:
        os.environ |= ray.environment
        names = [only] if only else list(PARTS)
        for name in names:
            PARTS[name](ray)


if __name__ == "__main__":
    main()
