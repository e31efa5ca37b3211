"""Semantic search in one request for each query, beside the same work done step by step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from examples.local_server import local_server
from examples.minilm import QUERIES, SENTENCES, Encoder, model_file
from examples.relay import counting_relay
from opserve_client import Client, Handle

Tokens = dict[str, NDArray[Any]]
TABLE_ROWS = 20_000


def embed(client: Client, tokens: Tokens) -> Handle:
    hidden = client.lazy_infer("minilm", tokens)["last_hidden_state"]
    mask = client.lazy(tokens["attention_mask"]).unsqueeze(axis=-1)
    return ((hidden * mask).sum(dims=1) / mask.sum(dims=1)).normalize()


def in_one_pipeline(client: Client, table: Handle, tokens: Tokens) -> NDArray[Any]:
    return embed(client, tokens).matmul(table, transpose_y=True).top_k(k=3)["indices"].numpy()


def step_by_step(client: Client, table: Handle, tokens: Tokens) -> NDArray[Any]:
    hidden = client.infer("minilm", tokens)["last_hidden_state"]
    mask = client.unsqueeze(tokens["attention_mask"], axis=-1)
    mean = client.divide(client.sum(client.multiply(hidden, mask), dims=1), client.sum(mask, dims=1))
    return client.top_k(client.matmul(client.normalize(mean), table, transpose_y=True), k=3)["indices"]


def report(label: str, search: Callable[[Client, Handle, Tokens], object], url: str, queries: list[Tokens]) -> None:
    seconds = []
    with Client(url) as client:
        table = client.tensor("sentences")
        for tokens in queries * 20:
            started = time.perf_counter()
            search(client, table, tokens)
            seconds.append(time.perf_counter() - started)
    with counting_relay(url) as (relay_url, traffic), Client(relay_url) as client:
        table = client.tensor("sentences")
        traffic.clear()
        for tokens in queries:
            search(client, table, tokens)
    requests, nbytes = (traffic[what] // len(queries) for what in ("requests", "bytes"))
    print(f"{label:<14} {requests:>8} {statistics.median(seconds) * 1e3:>8.2f} {nbytes:>10,}")


def main() -> None:
    encode = Encoder()
    queries = [encode([query]) for query in QUERIES]
    with local_server("--models", model_file(), "--model-name", "minilm") as server, Client(server.url) as client:
        # The sentences take the first rows. Random directions stand in for the rest of a corpus.
        filler = np.random.default_rng(0).standard_normal((TABLE_ROWS, 384), np.float32)
        client.normalize(filler, out="sentences")
        table = client.tensor("sentences")
        table.scatter_nd_update_(np.arange(len(SENTENCES))[:, None], embed(client, encode(SENTENCES)))

        for query, tokens in zip(QUERIES, queries, strict=True):
            best = in_one_pipeline(client, table, tokens)
            if best.tolist() != step_by_step(client, table, tokens).tolist():
                raise SystemExit("the pipeline and its steps disagree")
            print(f"{query} -> {SENTENCES[best[0, 0]]}")

        print(f"\nFor each query, over {TABLE_ROWS:,} rows:\n{'':<14} {'requests':>8} {'ms':>8} {'bytes':>10}")
        report("one pipeline", in_one_pipeline, server.url, queries)
        report("step by step", step_by_step, server.url, queries)


if __name__ == "__main__":
    main()
