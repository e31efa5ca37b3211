"""A search service of two models, a durable table and one saved pipeline. The reranker needs the extra `export`."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.local_server import local_server
from examples.minilm import import_minilm
from examples.passages import write_passages
from examples.relay import counting_relay
from opserve_client import Client, save_pipeline

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CANDIDATES = 30
QUESTIONS = [
    ("How do I delete a folder and everything in it?", "function"),
    ("How can I find the middle value of my numbers?", "function"),
    ("What lets threads pass work to each other, lowest priority first?", "class"),
]
WITHDRAWN = "shutil."


def run(command: str, folder: str) -> None:
    print(f"$ {command}", flush=True)
    subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=folder, check=True)


def save_search(client: Client, models: Path) -> None:
    """Save the pipeline that embeds a question, searches under a filter, and reranks the text of the hits."""
    question = client.placeholder("question", "BYTES", [1])
    tag = client.placeholder("tag", "BYTES", [1])
    query = client.lazy_infer("minilm", {"text": question})["embedding"][0]
    hits = client.table("docs").lazy.search(
        query, k=CANDIDATES, metric="cosine", filter=[("tags", "contains", tag)], columns=["text"]
    )
    texts = hits["columns"]["text"]
    best = client.lazy_infer("reranker", {"text": question, "text_pair": texts})["score"].top_k(3, clamp=True)
    outputs = {"keys": hits["keys"].gather(best["indices"]), "text": texts.gather(best["indices"])}
    save_pipeline(models / "find.pipeline.json", outputs | {"scores": best["values"]})
    client.load_model("find")


def ask(url: str) -> None:
    with counting_relay(url) as (relay_url, traffic), Client(relay_url) as client:
        for question, tag in QUESTIONS:
            hits = client.infer("find", {"question": [question], "tag": [tag]})
            print(f"\n{question}")
            for key, text, score in zip(hits["keys"], hits["text"], hits["scores"], strict=True):
                print(f"  {score:.2f} {key.decode()}: {text.decode()[:80]}")
    requests = traffic["requests"] // len(QUESTIONS)
    nbytes = traffic["bytes"] // len(QUESTIONS)
    print(f"\nEach question took {requests} request, and {nbytes:,} bytes there and back.\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = import_minilm(folder)
        run(f"opserve import {RERANKER} --models models --name reranker", folder)
        write_passages(Path(folder, "passages.jsonl"))
        flags = ["--models", models, "--data", f"{folder}/data"]
        with local_server(*flags) as server, Client(server.url) as client:
            run(f"opserve put docs passages.jsonl --table --embed text=minilm --url {server.url}", folder)
            save_search(client, Path(models))
            ask(server.url)
            client.table("docs").delete(filter=[("key", "starts with", WITHDRAWN)])
        with local_server(*flags) as server:
            print(f"After deleting {WITHDRAWN}* and a restart:")
            ask(server.url)


if __name__ == "__main__":
    main()
