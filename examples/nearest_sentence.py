"""Serves MiniLM as the README does, embeds sentences, and finds each query's nearest one with ops."""

import json
from urllib.request import urlopen

import numpy as np

from examples.minilm import IMPORT, QUERIES, SENTENCES, serving_minilm
from opserve_client import Client


def embeddings(url: str, texts: str | list[str]) -> list[list[float]]:
    with urlopen(f"{url}/v1/embeddings", json.dumps({"model": "minilm", "input": texts}).encode()) as reply:
        return [each["embedding"] for each in json.load(reply)["data"]]


def main() -> None:
    print(f"$ {IMPORT}\n$ opserve serve --models models", flush=True)
    with serving_minilm() as server, Client(server.url) as client:
        [hello] = embeddings(server.url, "Hello")
        print(f'/v1/embeddings gives {len(hello)} numbers for "Hello": {np.round(hello[:3], 4).tolist()} and so on.')

        sentences, queries = (np.array(embeddings(server.url, texts)) for texts in (SENTENCES, QUERIES))
        best = client.lazy(queries).matmul(sentences, transpose_y=True).argmax(axis=1)
        nearest, from_ort = (best.numpy(backend=backend).tolist() for backend in ("native", "ort-cpu"))
        if nearest != from_ort:
            raise SystemExit("native and ort-cpu disagree")
        print("The nearest sentences, on which native and ort-cpu agree:")
        for query, at in zip(QUERIES, nearest, strict=True):
            print(f"{query} -> {SENTENCES[at]}")


if __name__ == "__main__":
    main()
