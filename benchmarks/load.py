"""Many callers at once: python -m benchmarks.load [PART...]. Each ratio compares turns that were taken in one run."""

import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.light_client import Connection, Message, infer_message, op_message, requests_per_second
from benchmarks.minilm import Encoder, model_file
from benchmarks.peer_servers import peer
from benchmarks.process import wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server
from examples.minilm import QUERIES, SENTENCES, serving_minilm
from opserve_client import Client
from opserve_kernels._datatypes import Array
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.runtime import onnxruntime

CALLERS = 32
TURN_SECONDS = 2.0
TURNS = 3
# That is 67 MB of weights.
MLP_WIDTH = 2048
MLP_LAYERS = 4
rng = np.random.default_rng(0)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def compare_rates(label: str, ours: Callable[[], float], other: Callable[[], float]) -> None:
    us, them = np.median([(ours(), other()) for _ in range(TURNS + 1)][1:], axis=0)
    row(label, f"{us:.0f}/s", f"{them:.0f}/s", f"{us / them:.2f}x the rate")


def callers(port: int, messages: Sequence[Message], count: int = CALLERS) -> Callable[[], float]:
    return partial(requests_per_second, port, messages, count, TURN_SECONDS)


def save_mlp(path: Path, width: int, layers: int) -> None:
    weights = [rng.standard_normal((width, width), np.float32) / np.float32(width**0.5) for _ in range(layers)]
    names = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    nodes = []
    for n in range(layers):
        nodes += [helper.make_node("MatMul", [names[n], f"w{n}"], [f"p{n}"])]
        nodes += [helper.make_node("Relu", [f"p{n}"], [names[n + 1]])]
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width])] for name in "xy")
    constants = [numpy_helper.from_array(each, f"w{n}") for n, each in enumerate(weights)]
    graph = helper.make_graph(nodes, "mlp", x, y, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


@contextmanager
def serving(*flags: str | Path) -> Iterator[tuple[int, Client]]:
    with local_server(*flags) as server, Client(server.url) as client:
        wait_until_idle(server.pid)
        yield int(server.url.rpartition(":")[2]), client


@contextmanager
def serving_models() -> Iterator[tuple[int, Client]]:
    """Serve each model twice: as it is, and with batching under a name that ends in "-batched"."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_mlp(folder / "mlp.onnx", MLP_WIDTH, MLP_LAYERS)
        save_mlp(folder / "tiny.onnx", 16, 1)
        (folder / "minilm.onnx").write_bytes(model_file().read_bytes())
        for name, pad in {"mlp": [], "minilm": ["input_ids", "attention_mask", "token_type_ids"]}.items():
            (folder / f"{name}-batched.onnx").hardlink_to(folder / f"{name}.onnx")
            settings = {"max_batch_size": CALLERS, "pad": dict.fromkeys(pad, 0)}
            (folder / f"{name}-batched.opserve.json").write_text(json.dumps(settings))
        with serving("--models", folder) as served:
            yield served


def calls(model: str, requests: Sequence[Mapping[str, Array]]) -> list[Message]:
    return [infer_message(f"/v2/models/{model}/infer", inputs) for inputs in requests]


def mixed_texts() -> list[str]:
    words = " ".join(SENTENCES + QUERIES).split()
    return [" ".join(rng.choice(words, rng.integers(3, 41))) for _ in range(256)]


def mixed_sentences() -> list[dict[str, Array]]:
    encode = Encoder()
    return [encode([text]) for text in mixed_texts()]


def sorted_batches_per_second(requests: Sequence[Mapping[str, Array]]) -> Callable[[], float]:
    """Time ONNX Runtime in this process, on batches of 32 that were sorted by length and padded beforehand."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(model_file(), options)
    ordered = sorted(requests, key=_length)

    def padded(group: Sequence[Mapping[str, Array]], name: str) -> Array:
        return np.vstack([np.pad(each[name], ((0, 0), (0, _length(group[-1]) - _length(each)))) for each in group])

    groups = [ordered[at : at + CALLERS] for at in range(0, len(ordered), CALLERS)]
    batches = [{name: padded(group, name) for name in group[0]} for group in groups]

    def rate() -> float:
        done = 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < TURN_SECONDS:
            done += sum(len(session.run(None, batch)[0]) for batch in batches)
        time.sleep(0.15)  # Its threads go on spinning for a while.
        return done / elapsed

    return rate


def _length(inputs: Mapping[str, Array]) -> int:
    return int(inputs["input_ids"].shape[1])


def one_caller(port: int, label: str, model: str, inputs: Mapping[str, Array]) -> None:
    connection = Connection(port)
    runs = {name: partial(connection.exchange, *calls(name, [inputs])) for name in (f"{model}-batched", model)}
    with connection.socket:
        on, off = median_seconds(runs, 1).values()
    row(f"One caller of {label}, batching on beside off", *milliseconds(on, off), f"{on / off:.2f}x the time")


def milliseconds(*seconds: float) -> list[str]:
    return [f"{each * 1e3:.3g} ms" for each in seconds]


def batching() -> None:
    rows = [{"x": rng.standard_normal((1, MLP_WIDTH), np.float32)} for _ in range(8)]
    sentences = mixed_sentences()
    with serving_models() as (port, _):
        mlp = calls("mlp", rows)
        batched_mlp = calls("mlp-batched", rows)
        minilm = calls("minilm", sentences)
        batched_minilm = calls("minilm-batched", sentences)
        compare_rates("An MLP of 67 MB, with batching beside without", callers(port, batched_mlp), callers(port, mlp))
        in_process = sorted_batches_per_second(sentences)
        compare_rates("MiniLM, beside sorted batches in process", callers(port, batched_minilm), in_process)
        one_caller(port, "the MLP", "mlp", rows[0])
        one_caller(port, "MiniLM", "minilm", sentences[0])
        tiny = calls("tiny", [{"x": np.ones((1, 16), np.float32)}])
        for label, messages in {"The MLP": mlp, "MiniLM": minilm, "A tiny model": tiny}.items():
            compare_rates(f"{label} without batching, beside one caller", *against_one(port, messages))


def _embedding(port: int, message: Message) -> Any:
    connection = Connection(port)
    with connection.socket:
        return json.loads(bytes(connection.exchange(message)))["data"][0]["embedding"]


def embeddings() -> None:
    bodies = [json.dumps({"model": "minilm", "input": text}).encode() for text in mixed_texts()]
    messages = [Message("/v1/embeddings", [body], {"content-type": "application/json"}) for body in bodies]
    with serving_minilm() as server:
        wait_until_idle(server.pid)
        port = int(server.url.rpartition(":")[2])
        for kind, route in {"sentences": "def", "sentences-serial": "async def"}.items():
            with peer(kind) as other:
                np.testing.assert_allclose(_embedding(port, messages[0]), _embedding(other, messages[0]), atol=1e-4)
                label = f"`/v1/embeddings`, beside sentence-transformers in FastAPI's `{route}`"
                compare_rates(label, callers(port, messages), callers(other, messages))


def against_one(port: int, messages: Sequence[Message]) -> tuple[Callable[[], float], Callable[[], float]]:
    return callers(port, messages), callers(port, messages, 1)


def large_ops() -> None:
    search: dict[str, Any] = {
        "steps": [
            {"name": "scores", "op": "matmul", "args": {"x": "@table", "y": "$query"}},
            {"name": "best", "op": "top_k", "args": {"x": "$scores", "k": 10}},
        ],
        "outputs": {"indices": "$best.indices"},
    }
    with serving() as (port, client):
        client.put("table", rng.standard_normal((500_000, 384), np.float32))
        client.gather(client.tensor("table"), np.arange(40_000), out="head")
        bags = {"indices": rng.integers(500_000, size=8192), "offsets": np.arange(0, 8192, 256)}
        for label, message in {
            "A search of 500,000 x 384": infer_message("/v2/pipeline", {"query": np.ones(384, "f4")}, pipeline=search),
            "A sum of its 768 MB": op_message("sum", {}, x="@table", dims=0),
            "A `max` of 61 MB on `ort-cpu`": op_message("max", {}, x="@head", backend="ort-cpu"),
            "An `embedding_bag` of 8,192 rows": op_message("embedding_bag", bags, x="@table"),
        }.items():
            compare_rates(f"{label}, beside one caller", *against_one(port, [message]))


def writers() -> None:
    def update() -> Message:
        index = rng.integers(1_000_000, size=(16, 1))
        updates = rng.standard_normal((16, 64), np.float32)
        return op_message("scatter_nd_add_", {"index": index, "updates": updates}, x="@table", is_keyed=True)

    updates = [update() for _ in range(4096)]
    with tempfile.TemporaryDirectory() as data, serving("--data", data) as durable, serving() as in_memory:
        for _, client in (durable, in_memory):
            client.full(shape=[1_000_000, 64], value=0, datatype="FP32", out="table")
        for label, count in {"16 writers": 16, "One writer": 1}.items():
            rates = (callers(port, updates, count) for port, _ in (durable, in_memory))
            compare_rates(f"{label} of 16 rows, with `--data` beside without", *rates)


def p99(port: int, message: Message) -> float:
    connection = Connection(port)
    seconds = []
    with connection.socket:
        for _ in range(1000):
            started = time.perf_counter()
            connection.exchange(message)
            seconds.append(time.perf_counter() - started)
            time.sleep(0.002)
    return float(np.percentile(seconds, 99))


def isolation() -> None:
    batch = Encoder()([" ".join(SENTENCES)] * 8)
    small = {
        "a 4 KB op": op_message("sum", {"x": np.ones((4, 256), np.float32)}, dims=1),
        "a tiny model": calls("tiny", [{"x": np.ones((1, 16), np.float32)}])[0],
    }
    with serving_models() as (port, _):
        heavy = calls("minilm", [batch])
        done = threading.Event()
        one_run = 1 / requests_per_second(port, heavy, 1, TURN_SECONDS)
        load = threading.Thread(target=requests_per_second, args=(port, heavy, CALLERS, 600, done))
        load.start()
        time.sleep(1)
        for label, message in small.items():
            tail = p99(port, message)
            measure = f"p99 of {label} under a saturated model, beside one run of it"
            row(measure, *milliseconds(tail, one_run), f"{tail / one_run:.2f}x the time")
        done.set()
        load.join()


PARTS = {part.__name__: part for part in (batching, embeddings, large_ops, writers, isolation)}

if __name__ == "__main__":
    print("| Measure | opserve | Beside | Ratio |\n| --- | --- | --- | --- |")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
