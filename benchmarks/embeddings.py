"""Embedding real sentences, as a share of ONNX Runtime's rate with no padding: python -m benchmarks.embeddings"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.light_client import Connection, Message, infer_message, requests_per_second
from benchmarks.process import wait_until_idle
from benchmarks.sentences import real_sentences
from examples.local_server import local_server
from examples.minilm import REPOSITORY, import_minilm
from opserve_client import Client
from opserve_kernels._datatypes import BYTES, Array
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.runtime import onnxruntime

MAKERS_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCES = 512
_BATCH = 32
_CALLERS = 32
_TURN_SECONDS = 2.5
_TURNS = 3
_PIPELINE = {
    "steps": [
        {"name": "embedded", "model": "minilm", "args": {"text": "$text"}},
        {"name": "small", "op": "cast", "args": {"x": "$embedded.embedding", "datatype": "FP16"}},
    ],
    "outputs": {"vectors": "$small"},
}


def in_batches(texts: Sequence[str], size: int) -> list[list[str]]:
    return [list(texts[at : at + size]) for at in range(0, len(texts), size)]


def _rate_in_process(run: Callable[[Any], object], batches: Sequence[Any]) -> float:
    started = time.perf_counter()
    for batch in batches:
        run(batch)
    rate = _SENTENCES / (time.perf_counter() - started)
    time.sleep(0.15)  # Its threads go on spinning for a while.
    return rate


def unpadded_rate(models: Path, texts: Sequence[str]) -> Callable[[], float]:
    """Time the served file on texts that were tokenized beforehand, in batches of equal lengths."""
    tokenizer = Tokenizer.from_file(str(models / "minilm.tokenizer.json"))
    by_length: dict[int, list[list[int]]] = {}
    for text in texts:
        ids = tokenizer.encode(text).ids
        by_length.setdefault(len(ids), []).append(ids)
    batches = []
    for rows in by_length.values():
        for at in range(0, len(rows), _BATCH):
            x = np.array(rows[at : at + _BATCH], np.int64)
            batches.append({"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(models / "minilm.model/model.onnx", options)
    return partial(_rate_in_process, partial(session.run, ["sentence_embedding"]), batches)


def _messages(texts: list[str]) -> dict[str, Message]:
    column: Mapping[str, Array] = {"text": np.array([text.encode() for text in texts], BYTES)}
    body = {"model": "minilm", "input": texts, "encoding_format": "base64"}  # OpenAI's client asks for base64.
    return {
        "`/v1`": Message("/v1/embeddings", [json.dumps(body).encode()], {"content-type": "application/json"}),
        "`/v2`": infer_message("/v2/models/minilm/infer", column),
        "a pipeline": infer_message("/v2/pipeline", column, pipeline=_PIPELINE),
    }


def _rate_of_callers(port: int, messages: Sequence[Message]) -> float:
    return requests_per_second(port, messages, _CALLERS, _TURN_SECONDS)


def served_rates(port: int, texts: Sequence[str]) -> Iterator[tuple[str, Callable[[], float]]]:
    batched = [_messages(batch) for batch in in_batches(texts, _BATCH)]
    single = [_messages([text]) for text in texts]
    exchange = Connection(port).exchange
    for way in batched[0]:
        yield f"{_BATCH} in a request, on {way}", partial(_rate_in_process, exchange, [each[way] for each in batched])
    for way in single[0]:
        yield (
            f"One each from {_CALLERS} callers, on {way}",
            partial(_rate_of_callers, port, [each[way] for each in single]),
        )


def peer_rates(texts: Sequence[str], expected: Array) -> Iterator[tuple[str, Callable[[], float]]]:
    """Both peers run in this process, so they pay for no request."""
    import torch
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(thread_count())
    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf=REPOSITORY), expected.shape[1])
    fast = TextEmbedding("minilm", threads=thread_count())
    peers: dict[str, Callable[[list[str]], Any]] = {
        "sentence-transformers": SentenceTransformer(MAKERS_REPOSITORY, device="cpu").encode,
        "fastembed": lambda batch: list(fast.embed(batch)),
    }
    for name, embed in peers.items():
        np.testing.assert_allclose(embed(list(texts[:_BATCH])), expected, atol=1e-4)
        yield f"{name} in process, {_BATCH} in a call", partial(_rate_in_process, embed, in_batches(texts, _BATCH))


def compare(models: Path, texts: Sequence[str], with_peers: bool) -> None:
    flags = "--models", models, "--keep-alive-seconds", "3600"
    with local_server(*flags) as server, Client(server.url) as client:
        wait_until_idle(server.pid)
        tokens = client.infer("minilm", {"text": list(texts)})["tokens"]
        print(f"The sentences have {tokens.min()} to {tokens.max()} tokens, and {tokens.mean():.0f} on average.")
        contenders = dict(served_rates(int(server.url.rpartition(":")[2]), texts))
        if with_peers:
            contenders |= peer_rates(texts, client.embed("minilm", texts[:_BATCH]))
        unpadded = unpadded_rate(models, texts)
        unpadded()
        shares: dict[str, list[float]] = {label: [] for label in contenders}
        rates: dict[str, list[float]] = {label: [] for label in contenders}
        before = unpadded()
        for _ in range(_TURNS):
            for label, rate in contenders.items():
                ours = rate()
                after = unpadded()  # The machine's speed drifts, so each turn is set against its two neighbours.
                rates[label].append(ours)
                shares[label].append(2 * ours / (before + after))
                before = after
    print("| Texts | Rate | Share of the rate with no padding | Range |\n| --- | --- | --- | --- |")
    for label, each in shares.items():
        spread = f"{min(each):.0%} to {max(each):.0%}"
        print(f"| {label} | {np.median(rates[label]):.0f}/s | {np.median(each):.0%} | {spread} |")


def export_minilm(models: Path, *flags: str) -> None:
    command = ["opserve", "import", MAKERS_REPOSITORY, "--models", str(models), "--name", "minilm", *flags]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    texts = real_sentences(_SENTENCES)
    with tempfile.TemporaryDirectory() as folder:
        print(f"The ONNX file of {REPOSITORY}:")
        compare(Path(import_minilm(folder)), texts, with_peers=True)
        print(f"An export of {MAKERS_REPOSITORY}:")
        export_minilm(Path(folder, "exported"))
        compare(Path(folder, "exported"), texts, with_peers=False)


if __name__ == "__main__":
    main()
