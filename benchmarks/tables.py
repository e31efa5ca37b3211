"""An index on a million rows, beside the exact search and FAISS's HNSW, and what text costs: make bench-tables"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from click.testing import CliRunner

from benchmarks.keyed_tables import filled, in_turn, serving
from benchmarks.light_client import Connection, infer_message
from benchmarks.process import wait_until_idle
from benchmarks.timing import median_seconds
from examples.minilm import import_minilm
from examples.passages import passages
from opserve._cli import main as opserve
from opserve_client import Client, Table
from opserve_client._wire.tensors import Array

ROWS = 1_000_000
WIDTH = 384
K = 10
QUERIES = 256
AT_ONCE = 32
UPSERTED = 100
_CLUSTERS = 10_000
_LATENT_WIDTH = 64
_BLOCK_ROWS = 50_000
_rng = np.random.default_rng(0)


class Vectors:
    """Unit vectors in overlapping clusters, which vary mostly along a few directions, as embeddings do."""

    def __init__(self) -> None:
        self._basis = _rng.standard_normal((_LATENT_WIDTH, WIDTH), np.float32) / np.float32(_LATENT_WIDTH**0.5)
        topics = _rng.standard_normal((100, _LATENT_WIDTH), np.float32)
        self._centres = 0.5 * topics[_rng.integers(100, size=_CLUSTERS)] + self._noise(_CLUSTERS, _LATENT_WIDTH)

    @staticmethod
    def _noise(count: int, width: int) -> Array:
        return _rng.standard_normal((count, width), np.float32)

    def draw(self, count: int) -> Array:
        vectors = np.empty((count, WIDTH), np.float16)
        for start in range(0, count, _BLOCK_ROWS):
            size = min(_BLOCK_ROWS, count - start)
            latent = self._centres[_rng.integers(_CLUSTERS, size=size)] + 0.6 * self._noise(size, _LATENT_WIDTH)
            block = latent @ self._basis + 0.3 * self._noise(size, WIDTH)
            vectors[start : start + size] = block / np.linalg.norm(block, axis=1, keepdims=True)
        return vectors


def _recall(found: Array, expected: Array) -> float:
    return float(np.mean([np.isin(best, line).mean() for line, best in zip(found, expected, strict=True)]))


def _recall_of(table: Table, queries: Array, conditions: Any = None) -> float:
    """Send each query alone, since queries that go together may find each other's neighbours."""
    found = [table.search(query, k=K, metric="cosine", filter=conditions)["keys"] for query in queries]
    return _recall(np.array(found), table.search(queries, k=K, metric="cosine", filter=conditions, exact=True)["keys"])


def _searching(port: int, requests: Any, **parameters: Any) -> Callable[[], object]:
    path = "/v2/tables/t/search"
    messages = [infer_message(path, {"queries": each}, k=K, metric="cosine", **parameters) for each in requests]
    return in_turn(Connection(port), messages)


def _report(label: str, table: Table, port: int, queries: Array, conditions: Any) -> None:
    runs = {str(exact): _searching(port, queries, filter=conditions, exact=exact) for exact in (False, True)}
    ours, exact = median_seconds(runs, turn_seconds=0.5).values()
    recall = _recall_of(table, queries, conditions)
    print(f"| {label} | {ours * 1e3:.2f} ms | {exact * 1e3:.1f} ms | {exact / ours:.1f}x | {recall:.3f} |", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _beside_hnsw(table: Table, port: int, rows: Array, queries: Array, building: float) -> None:
    graph = faiss.index_factory(WIDTH, "HNSW16,SQfp16", faiss.METRIC_INNER_PRODUCT)
    blocks = (rows[start : start + _BLOCK_ROWS].astype(np.float32) for start in range(0, len(rows), _BLOCK_ROWS))
    their_building = sum(_seconds(partial(graph.add, block)) for block in blocks)
    their_bytes = len(rows) * graph.storage.sa_code_size() + 4 * graph.hnsw.neighbors.size()
    requests = np.split(queries, len(queries) // AT_ONCE)
    expected = table.search(queries, k=K, metric="cosine", exact=True)["keys"]
    recall = _recall(np.vstack([table.search(each, k=K, metric="cosine")["keys"] for each in requests]), expected)
    for breadth in (int(K * 1.2**step) for step in range(30)):
        graph.hnsw.efSearch = breadth
        their_recall = _recall(graph.search(queries, K)[1], expected)
        if their_recall >= recall:
            break
    else:
        print("HNSW does not reach that recall")
    upcoming = itertools.cycle(requests)
    runs = {"opserve": _searching(port, requests), "faiss": lambda: graph.search(next(upcoming), K)}
    ours, theirs = median_seconds(runs, turn_seconds=0.5, pauses={"faiss": 0.3}).values()
    nbytes = table.indexes["vector"]["bytes"]
    print(
        f"\n{AT_ONCE} queries: {ours * 1e3:.2f} ms at a recall of {recall:.3f}, {theirs / ours:.2f}x the rate of HNSW"
    )
    print(f"  ({theirs * 1e3:.2f} ms at {their_recall:.3f}, with efSearch {breadth})")
    print(f"Built in {building:.1f} s, {building / their_building:.2f}x its {their_building:.0f} s")
    print(f"{nbytes / 1e6:.0f} MB, {nbytes / their_bytes:.2f}x its {their_bytes / 1e6:.0f} MB\n", flush=True)


def _new_rows(vectors: Vectors) -> Iterator[dict[str, Array]]:
    drawn = vectors.draw(200 * UPSERTED)
    return itertools.cycle({"vector": each} for each in np.split(drawn, 200))


def _upsert_rate(table: Table, values: Iterator[dict[str, Array]], seconds: float = 4) -> float:
    """Return the rows a second of one caller who replaces random rows without a pause."""
    started = time.perf_counter()
    count = 0
    while time.perf_counter() < started + seconds:
        table.upsert(_rng.integers(ROWS, size=UPSERTED), next(values))
        count += UPSERTED
    return count / (time.perf_counter() - started)


def _fill(client: Client, rows: Array) -> Table:
    return filled(client, np.arange(len(rows)), vector=rows, group=_rng.integers(100, size=len(rows), dtype=np.int32))


def index() -> None:
    vectors = Vectors()
    rows = vectors.draw(ROWS)
    queries = vectors.draw(QUERIES).astype(np.float32)
    with serving() as (client, port, _):
        table = _fill(client, rows)
        building = _seconds(partial(table.create_index, "vector", metric="cosine"))
        print(table.indexes["vector"], f"in {building:.1f} s")
        print("| One query | With the index | Exact | Speed | Recall |\n| --- | --- | --- | --- | --- |")
        _report("No filter", table, port, queries, [])
        for share in (30, 1):
            _report(f"A filter passes {share}%", table, port, queries, [["group", "<", share]])
        _beside_hnsw(table, port, rows, queries, building)
        for keys in np.array_split(_rng.permutation(ROWS)[: ROWS // 2], 50):
            table.upsert(keys, {"vector": vectors.draw(len(keys))})
        print(f"Just after half of the rows were replaced, the recall is {_recall_of(table, queries):.3f}")
        table.create_index("vector", metric="cosine")  # This waits until the index has followed.
        _report("Half replaced", table, port, queries, [])


def upserts() -> None:
    vectors = Vectors()
    rows = vectors.draw(ROWS)
    values = _new_rows(vectors)
    for is_durable in (False, True):
        with tempfile.TemporaryDirectory() as data, serving(*(["--data", data] if is_durable else [])) as started:
            client, _, pid = started
            table = _fill(client, rows)
            wait_until_idle(pid)
            _upsert_rate(table, values)  # This warms the server up, and lets a checkpoint end.
            before = _upsert_rate(table, values)
            table.create_index("vector", metric="cosine", wait=False)
            building = _upsert_rate(table, values)
            table.create_index("vector", metric="cosine")
            built = _upsert_rate(table, values)
            table.drop_index("vector")
            without = (before + _upsert_rate(table, values)) / 2
        print(f"{'Durable' if is_durable else 'In-memory'} upserts of {UPSERTED} rows: {without:,.0f} rows/s alone")
        print(f"  {building / without:.0%} of that while one is built, and {built / without:.0%} with one\n")


def real_embeddings() -> None:
    """Index MiniLM's vectors of runs of words from real passages, and ask with whole passages that were held back."""
    texts = [passage["text"] for passage in passages()]
    asked = texts[:: len(texts) // QUERIES]
    words = " ".join(text for text in texts if text not in asked).split()
    runs = list(dict.fromkeys(" ".join(words[start : start + 12]) for start in range(0, len(words), 3)))
    with tempfile.TemporaryDirectory() as folder, serving("--models", import_minilm(folder)) as (client, _, _):
        rows = np.vstack([client.embed("minilm", runs[start : start + 512]) for start in range(0, len(runs), 512)])
        table = _fill(client, rows.astype(np.float16)).create_index("vector", metric="cosine")
        queries = client.embed("minilm", asked)
        recalls = [_recall_of(table, queries, [("group", "<", share)]) for share in (100, 30)]
        print(table.indexes["vector"])
        print(f"{len(rows):,} of MiniLM's vectors: a recall of {recalls[0]:.3f}, and {recalls[1]:.3f} if 30% pass\n")


def texts() -> None:
    words = np.array(" ".join(passage["text"] for passage in passages()).split(), object)
    conditions = {
        "==": ("tenant", "==", "t7"),
        "contains": ("tags", "contains", "g3"),
        "starts with": ("text", "starts with", "Return"),
    }
    print("| Rows | Loading | " + " | ".join(f"`{name}`" for name in conditions) + " |\n" + "| --- " * 5 + "|")
    for count in (1000, 100_000, 1_000_000):  # The first only warms the command up.
        starts = _rng.integers(len(words) - 20, size=count)
        columns = {
            "key": [f"doc/{number}" for number in range(count)],
            "text": [f"{' '.join(words[start : start + 20])} {number}" for number, start in enumerate(starts)],
            "tenant": [f"t{start % 1000}" for start in starts],
            "tags": [[f"g{start % 7}", f"h{start % 11}"] for start in starts],
        }
        with tempfile.TemporaryDirectory() as folder, serving() as (client, _, _):
            file = Path(folder, "t.parquet")
            pyarrow.parquet.write_table(pa.table(columns), file)
            command = ["put", "t", str(file), "--table", "--url", client.url]
            loading = _seconds(partial(CliRunner().invoke, opserve, command))
            table = client.table("t")
            if len(table) != count:
                raise SystemExit("the file did not load")
            runs = {name: partial(table.count, [condition]) for name, condition in conditions.items()}
            cells = " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in median_seconds(runs).values())
            print(f"| {count:,} | {loading:.1f} s | {cells} |", flush=True)


PARTS: dict[str, Callable[[], None]] = {"index": index, "upserts": upserts, "real": real_embeddings, "texts": texts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    for name in parser.parse_args().only or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
