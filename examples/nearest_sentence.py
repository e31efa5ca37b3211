"""Serves MiniLM as the README does, embeds sentences, and finds each query's nearest one with ops."""

import json
from urllib.request import urlopen

import numpy as np

from examples.minilm import IMPORT, QUERIES, SENTENCES, serving_minilm
from opserve_client import Client


def embeddings(url: str, texts: str | list[str]) -> list[list[float]]:
    body = json.dumps({"model": "minilm", "input": texts}).encode()
    with urlopen(f"{url}/v1/embeddings", body) as reply:
        return [each["embedding"] for each in json.load(reply)["data"]]


def main() -> None:
    print(f"$ {IMPORT}\n$ opserve serve --models models", flush=True)
    with serving_minilm() as server, Client(server.url) as client:
        [hello] = embeddings(server.url, "Hello")
        print(f'/v1/embeddings gives {len(hello)} numbers for "Hello": {np.round(hello[:3], 4).tolist()} and so on.')

        sentences = np.array(embeddings(server.url, SENTENCES))
        queries = np.array(embeddings(server.url, QUERIES))
        best = client.lazy(queries).matmul(sentences, transpose_y=True).argmax(axis=1)
        nearest = best.numpy(backend="native").tolist()
        from_ort = best.numpy(backend="ort-cpu").tolist()
        if nearest != from_ort:
            raise SystemExit("native and ort-cpu disagree")
        print("The nearest sentences, on which native and ort-cpu agree:")
        for query, index in zip(QUERIES, nearest, strict=True):
            print(f"{query} -> {SENTENCES[index]}")


if __name__ == "__main__":
    main()
