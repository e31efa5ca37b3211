"""Semantic search in one request for each query, beside the same work done step by step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from examples.minilm import QUERIES, SENTENCES, serving_minilm
from examples.relay import counting_relay
from opserve_client import Client, Handle

TABLE_ROWS = 20_000


def embed(client: Client, texts: list[str]) -> Handle:
    return client.lazy_infer("minilm", {"text": texts})["embedding"]


def in_one_pipeline(client: Client, table: Handle, query: str) -> NDArray[Any]:
    return embed(client, [query]).matmul(table, transpose_y=True).top_k(3)["indices"].numpy()


def step_by_step(client: Client, table: Handle, query: str) -> NDArray[Any]:
    embedding = client.infer("minilm", {"text": [query]})["embedding"]
    return client.top_k(client.matmul(embedding, table, transpose_y=True), 3)["indices"]


def report(label: str, search: Callable[[Client, Handle, str], object], url: str) -> None:
    seconds = []
    with Client(url) as client:
        table = client.tensor("sentences")
        for query in QUERIES * 20:
            started = time.perf_counter()
            search(client, table, query)
            seconds.append(time.perf_counter() - started)
    with counting_relay(url) as (relay_url, traffic), Client(relay_url) as client:
        table = client.tensor("sentences")
        traffic.clear()
        for query in QUERIES:
            search(client, table, query)
    requests, nbytes = (traffic[what] // len(QUERIES) for what in ("requests", "bytes"))
    print(f"{label:<14} {requests:>8} {statistics.median(seconds) * 1e3:>8.2f} {nbytes:>10,}")


def main() -> None:
    with serving_minilm() as server, Client(server.url) as client:
        # The sentences take the first rows. Random directions stand in for the rest of a corpus.
        filler = np.random.default_rng(0).standard_normal((TABLE_ROWS, 384), np.float32)
        client.normalize(filler, out="sentences")
        table = client.tensor("sentences")
        table.scatter_nd_update_(np.arange(len(SENTENCES))[:, None], embed(client, SENTENCES))

        for query in QUERIES:
            best = in_one_pipeline(client, table, query)
            if best.tolist() != step_by_step(client, table, query).tolist():
                raise SystemExit("the pipeline and its steps disagree")
            print(f"{query} -> {SENTENCES[best[0, 0]]}")

        print(f"\nFor each query, over {TABLE_ROWS:,} rows:\n{'':<14} {'requests':>8} {'ms':>8} {'bytes':>10}")
        report("one pipeline", in_one_pipeline, server.url)
        report("step by step", step_by_step, server.url)


if __name__ == "__main__":
    main()
