"""Times a cluster on this machine beside one server, and measures what sizing needs. Run it under `tools.isolated`."""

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

ROWS, WIDTH, LOOKED_UP, UPSERTED = 1_000_000, 128, 256, 1000
_rng = np.random.default_rng(0)


class Running(NamedTuple):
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

    def asking(self, messages: Sequence[Message]) -> Callable[[], object]:
        return in_turn(Connection(self.port), messages)


@contextmanager
def _serving(*flags: str) -> Iterator[Running]:
    with local_server(*flags) as server, Client(server.url, retries=100) as client:
        wait_until_idle(server.pid)
        yield Running(client, *server)


@contextmanager
def _cluster(ray: LocalRay, shards: int) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as data:
        try:
            with _serving("--ray", ray.address, "--shards", str(shards), "--shard-data", data) as front:
                while {shard["state"] for shard in front.shards()} != {"ready"}:
                    time.sleep(0.2)
                yield front
        finally:
            subprocess.run([sys.executable, "-m", "opserve", "cluster", "stop", "--ray", ray.address], check=True)


def _table(rows: int) -> tuple[Array, Array]:
    return _rng.integers(-(2**63), 2**63, rows), _rng.standard_normal((rows, WIDTH), np.float32).astype(np.float16)


def _searches(count: int) -> list[Message]:
    queries = _rng.standard_normal((64, count, WIDTH), np.float32)
    return [infer_message("/v2/tables/t/search", {"queries": each}) for each in queries]


def _lookups(keys: Array) -> list[Message]:
    return [infer_message("/v2/tables/t/lookup", {"keys": _rng.choice(keys, LOOKED_UP)}) for _ in range(2000)]


def _upserts(keys: Array, vectors: Array) -> list[Message]:
    inputs = ({"keys": _rng.choice(keys, UPSERTED), "columns.vector": vectors[:UPSERTED]} for _ in range(64))
    return [infer_message("/v2/tables/t/upsert", each, is_keyed=True) for each in inputs]


def _bytes_of_a_search(front: Running) -> float:
    def moved() -> float:
        return sum(map(float, re.findall(rb"\nopserve_shard_\w+_bytes_total\S+ (\S+)", front.get("/metrics"))))

    search, before = front.asking(_searches(1)), moved()
    for _ in range(100):
        search()
    return (moved() - before) / 100


def beside_one_server(ray: LocalRay) -> None:
    keys, vectors = _table(ROWS)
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
        ours, theirs = (each.client.table("t").search(vectors[:8], columns=["vector"]) for each in (front, one))
        assert all(np.array_equal(ours[name], theirs[name]) for name in ("keys", "scores"))
        assert np.array_equal(front.client.table("t").lookup(keys[:999])["columns"]["vector"], vectors[:999])
        cases = {"search": _searches(1), "search of 32": _searches(32), "lookup": _lookups(keys)}
        for label, messages in (cases | {"upsert": _upserts(keys, vectors)}).items():
            runs = {"cluster": front.asking(messages), "one": one.asking(messages)}
            for pid in (one.pid, *(shard["pid"] for shard in front.shards())):
                wait_until_idle(pid)
            spread, alone = median_seconds(runs, turn_seconds=0.5, rounds=6).values()
            print(f"{label}: {spread * 1e3:.2f} ms beside {alone * 1e3:.2f} ms, {spread / alone:.2f}x the time")
        lone, many = (requests_per_second(front.port, cases["search"], callers, 4) for callers in (1, 32))
        print(f"32 callers search at {many:.0f}/s beside {lone:.0f}/s for one, {many / lone:.1f}x the rate")
        _report_a_shard(front, cases)
        _report_restarts(ray, front)
    print()


def _cpu_per_call(pids: Sequence[int], run: Callable[[], object]) -> list[float]:
    before, ends, calls = [*map(cpu_seconds, pids)], time.perf_counter() + 4, 0
    while time.perf_counter() < ends:
        run()
        calls += 1
    return [(cpu_seconds(pid) - used) / calls for pid, used in zip(pids, before, strict=True)]


def _report_a_shard(front: Running, cases: dict[str, list[Message]]) -> None:
    shard = front.shards()[0]
    rows, counted = shard["rows"], shard["memory_used_bytes"]
    beyond = resident_bytes(shard["pid"]) - counted
    print(f"A shard counts {counted / rows:.0f} bytes a row, and holds {beyond / 1e6:.0f} MB more")
    for label in ("search", "search of 32"):
        [seconds] = _cpu_per_call([shard["pid"]], front.asking(cases[label]))
        print(f"{label}: {seconds / rows * 1e9:.1f} ms of its CPU for each million rows")


def _report_restarts(ray: LocalRay, front: Running) -> None:
    blows: dict[str, Callable[[int], None]] = {
        "shard": lambda pid: os.kill(pid, signal.SIGKILL),
        "node": ray.kill_node_of,
    }
    for victim, kill in blows.items():
        shard, started = front.shards()[0], time.perf_counter()
        kill(shard["pid"])
        front.client.table("t")
        print(
            f"A killed {victim} with {shard['rows']:,} rows answers again after {time.perf_counter() - started:.1f} s"
        )
    ray.add_node()


def fan_out(ray: LocalRay) -> None:
    """The table is tiny, so what is left is the cost of asking."""
    keys, vectors = _table(2000)
    cases = {"search": _searches(1), "lookup": _lookups(keys), "upsert": _upserts(keys, vectors)}
    counts, costs = (1, 2, 4, 8), {label: list[float]() for label in cases}
    for count in counts:
        with _cluster(ray, count) as front:
            filled(front.client, keys, vector=vectors)
            pids = [front.pid, *(shard["pid"] for shard in front.shards())]
            for label, messages in cases.items():
                own, *shards = _cpu_per_call(pids, front.asking(messages))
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
        for part in [PARTS[only]] if only else PARTS.values():
            part(ray)


if __name__ == "__main__":
    main()
