"""A small search service: a model, a durable table, and two saved pipelines that any client can call with text."""

import tempfile
from pathlib import Path

import numpy as np

from examples.local_server import local_server
from examples.minilm import QUERIES, SENTENCES, import_minilm
from examples.relay import counting_relay
from opserve_client import Client, Handle, save_pipeline

DOCUMENTS = {
    **{100 + number: (sentence, 2024) for number, sentence in enumerate(SENTENCES)},
    7: ("How to bake bread at home.", 2011),
    2**60: ("The football match was won by the visitors.", 2025),
}
WITHDRAWN = [2**60]


def set_up(client: Client, models: Path) -> None:
    def embedded() -> Handle:
        return client.lazy_infer("minilm", {"text": client.placeholder("text", "BYTES", [-1])})["embedding"]

    docs = client.create_table("docs", {"vector": ("FP16", [384]), "year": ("INT32", [])})
    keys = client.placeholder("keys", "INT64", [-1])
    years = client.placeholder("year", "INT32", [-1])
    version = docs.lazy.upsert(keys, {"vector": embedded(), "year": years})
    save_pipeline(models / "add_documents.pipeline.json", {"version": version})

    since = client.placeholder("since", "INT32", [1])
    hits = docs.lazy.search(embedded(), k=3, metric="cosine", filter=[("year", ">=", since)])
    save_pipeline(models / "find.pipeline.json", {"keys": hits["keys"], "scores": hits["scores"]})
    for name in ("add_documents", "find"):
        client.load_model(name)


def ask(url: str, since: int) -> None:
    with counting_relay(url) as (relay_url, traffic), Client(relay_url) as client:
        for query in QUERIES:
            hits = client.infer("find", {"text": [query], "since": np.array([since], np.int32)})
            keys = hits["keys"][0].tolist()
            best_text, _ = DOCUMENTS[keys[0]]
            print(f"  {query} -> {best_text} (keys {keys})")
    requests = traffic["requests"] // len(QUERIES)
    nbytes = traffic["bytes"] // len(QUERIES)
    print(f"  Each query took {requests} request, and {nbytes:,} bytes there and back.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = import_minilm(folder)
        flags = ["--models", models, "--data", f"{folder}/data"]
        with local_server(*flags) as server, Client(server.url) as client:
            set_up(client, Path(models))
            texts, years = zip(*DOCUMENTS.values(), strict=True)
            client.infer("add_documents", {"keys": list(DOCUMENTS), "text": texts, "year": np.array(years, np.int32)})
            print(f"{len(client.table('docs'))} documents went in as text, in one request. Of any year:")
            ask(server.url, since=0)
            client.table("docs").delete(WITHDRAWN)
        with local_server(*flags) as server:
            print(f"After deleting {WITHDRAWN} and a restart, and since 2020:")
            ask(server.url, since=2020)


if __name__ == "__main__":
    main()
