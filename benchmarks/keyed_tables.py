"""What keyed tables cost through a server. `benchmarks.search` runs these, and they need about 8 GB of disk."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np

from benchmarks.light_client import Connection, Message, infer_message, op_message, requests_per_second
from benchmarks.process import peak_extra_bytes, wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server
from opserve_client import Client, Table
from opserve_client._wire.tensors import Array

ROWS = 500_000
WIDTH = 384
CALLERS = 32
IDS = 100_000
UPSERTED = 1000
_rng = np.random.default_rng(0)


@contextmanager
def serving(*flags: str) -> Iterator[tuple[Client, int, int]]:
    """Yield a client, the port and the process id of a new server."""
    with local_server(*flags) as server, Client(server.url) as client:
        wait_until_idle(server.pid)
        yield client, urlsplit(server.url).port or 0, server.pid


def _random_keys(count: int) -> Array:
    return _rng.integers(-(2**63), 2**63, count)


def filled(client: Client, keys: Array, **columns: Array) -> Table:
    """Create the table "t", and fill it with these keys and columns."""
    table = client.create_table("t", {name: (each.dtype, each.shape[1:]) for name, each in columns.items()})
    for start in range(0, len(keys), 50_000):
        batch = slice(start, start + 50_000)
        table.upsert(keys[batch], {name: each[batch] for name, each in columns.items()})
    return table


def callers() -> None:
    vectors = _rng.standard_normal((ROWS, WIDTH), np.float32)
    queries = _rng.standard_normal((2048, WIDTH), np.float32)
    with serving() as (client, port, pid):
        table = filled(client, _random_keys(ROWS), vector=vectors, year=_rng.integers(2000, 2025, ROWS, np.int32))
        filters: dict[str, Callable[[int], object]] = {
            "no filter": lambda number: [],
            "filters that differ": lambda number: [["year", "!=", 2000 + number % 25]],
        }
        for label, filter_of in filters.items():
            messages = [
                infer_message("/v2/tables/t/search", {"queries": query}, k=5 + number % 11, filter=filter_of(number))
                for number, query in enumerate(queries[:256])
            ]
            requests_per_second(port, messages, CALLERS, 1)  # This warms the server up.
            one = 0.0
            many = 0.0
            for _ in range(3):
                one = max(one, requests_per_second(port, messages, 1, 2))
                many = max(many, requests_per_second(port, messages, CALLERS, 2))
            print(
                f"{CALLERS} callers with {label}: {many:.0f}/s beside {one:.0f}/s for one, {many / one:.1f}x the rate"
            )
        extra = peak_extra_bytes(pid, lambda: table.search(queries))
        print(f"{len(queries)} queries peak at {extra / 1e6:.0f} MB beyond the table\n")


def in_turn(connection: Connection, messages: Sequence[Message]) -> Callable[[], object]:
    """Warm the connection up, and return a function that sends the next message each time it is called."""
    upcoming = itertools.cycle(messages)
    connection.exchange(messages[0])
    return lambda: connection.exchange(next(upcoming))


def by_key() -> None:
    offsets = np.arange(0, IDS, 20)
    for width in (16, 64):
        rows = _rng.standard_normal(((256 << 20) // (4 * width), width), np.float32)
        keys = _random_keys(len(rows))
        id_sets = _rng.integers(len(rows), size=(32, IDS))
        with serving() as (client, port, _):
            client.put("x", rows)
            filled(client, keys, vector=rows)
            for verb, op, others in (("lookup", "gather", {}), ("bag", "embedding_bag", {"offsets": offsets})):
                messages = {
                    verb: [infer_message(f"/v2/tables/t/{verb}", {"keys": keys[ids], **others}) for ids in id_sets],
                    op: [op_message(op, {"indices": ids, **others}, x="@x") for ids in id_sets],
                }
                runs = {name: in_turn(Connection(port), each) for name, each in messages.items()}
                keyed, plain = median_seconds(runs, turn_seconds=0.2, rounds=8).values()
                print(f"{verb}, width {width}: {keyed * 1e3:.2f} ms, {keyed / plain:.2f}x the time of {op}")
    print()


def upserts() -> None:
    values = _rng.standard_normal((UPSERTED, 64), np.float32)
    with tempfile.TemporaryDirectory() as data, serving("--data", data) as (client, _, _):
        tables = {rows: client.create_table(f"t{rows}", {"vector": ("FP32", [64])}) for rows in (10**6, 10**7)}

        def upsert(table: Table) -> Callable[[], object]:
            return lambda: table.upsert(_random_keys(UPSERTED), {"vector": values})

        upsert(tables[10**6])()
        for rows, table in tables.items():
            timestamps = [time.perf_counter()]
            for _ in range(rows // UPSERTED):
                upsert(table)()
                timestamps.append(time.perf_counter())
            median, longest = np.quantile(np.diff(timestamps), [0.5, 1])
            print(f"Growing to {rows:,} rows: a median upsert of {median * 1e3:.1f} ms, the longest {longest:.2f} s")
        runs = {str(rows): upsert(table) for rows, table in tables.items()}
        small, large = median_seconds(runs, turn_seconds=0.2).values()
        print(f"An upsert then takes {large * 1e3:.2f} ms beside {small * 1e3:.2f}: {large / small:.2f}x\n")


PARTS = {"callers": callers, "keys": by_key, "upserts": upserts}
