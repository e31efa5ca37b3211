"""Embeds sentences with MiniLM, pools the tokens with ops, and finds each query's nearest sentence."""

import numpy as np

from examples.local_server import local_server
from examples.minilm import QUERIES, SENTENCES, Encoder, model_file
from opserve_client import Client


def main() -> None:
    inputs = Encoder()(SENTENCES + QUERIES)
    with local_server("--models", model_file(), "--model-name", "minilm") as server, Client(server.url) as client:
        hidden = client.infer("minilm", inputs)["last_hidden_state"]
        tokens = hidden.reshape(-1, hidden.shape[-1])
        real = np.flatnonzero(inputs["attention_mask"])  # without the padding
        sentence_of = real // hidden.shape[1]

        pooled, from_ort = (
            client.segment_mean(client.gather(tokens, real, backend=backend), sentence_of, backend=backend)
            for backend in ("native", "ort-cpu")
        )
        if not client.allclose(pooled, from_ort, atol=1e-6):
            raise SystemExit("native and ort-cpu disagree")
        print(f"Pooled {len(real)} tokens into {list(pooled.shape)}; native and ort-cpu agree.")

        unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        similarity = unit[len(SENTENCES) :] @ unit[: len(SENTENCES)].T
        for query, nearest in zip(QUERIES, client.argmax(similarity, axis=1), strict=True):
            print(f"{query} -> {SENTENCES[nearest]}")


if __name__ == "__main__":
    main()
