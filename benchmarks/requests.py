"""Requests on loopback, beside bare servers, tritonclient and ONNX Runtime: python -m benchmarks.requests"""

import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import grpc
import numpy as np
import tritonclient.http as triton
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from benchmarks.light_client import Connection, Message, op_message
from benchmarks.minilm import Encoder, model_file
from benchmarks.peer_servers import GRPC_OPTIONS, GRPC_SERVICE, WIDTH, peer, work
from benchmarks.process import wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import free_port, local_server
from examples.minilm import QUERIES, SENTENCES
from opserve_client import Client
from opserve_kernels._datatypes import Array
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.runtime import onnxruntime


def row(label: str, ours: float, theirs: float, ratio: str) -> None:
    print(f"| {label} | {ours * 1e3:.3g} ms | {theirs * 1e3:.3g} ms | {ratio} |", flush=True)


def matrix(nbytes: int) -> Array:
    return np.random.default_rng(0).integers(9, size=(nbytes // 4 // WIDTH, WIDTH)).astype(np.float32)


def round_trips(label: str, port: int, ours: Message, peer_port: int, path: str, x: Array) -> None:
    expected = work(path, x.data).tobytes()
    theirs = Message(f"/{path}", [x.tobytes()])
    one = Connection(port)
    other = Connection(peer_port)
    with one.socket, other.socket:
        runs = {"opserve": partial(one.exchange, ours), "peer": partial(other.exchange, theirs)}
        assert all(bytes(run()[-len(expected) :]) == expected for run in runs.values())
        us, them = median_seconds(runs, 0.4).values()
    row(label, us, them, f"{us / them:.2f}x the time")


def against_bare_socket(port: int) -> None:
    with peer("socket") as bare:
        for megabytes in (2, 24):
            x = matrix(megabytes << 20)
            for what, ours, path, sent in (
                ("in", op_message("sum", {"x": x}, dims=1), "sum", x),
                ("out", op_message("full", {}, shape=x.size, value=1, datatype="FP32"), str(x.size), x[:0]),
                ("in and out", op_message("multiply", {"x": x}, y=-1), "negate", x),
            ):
                round_trips(f"{megabytes} MB {what}, beside a bare socket", port, ours, bare, path, sent)


def _grpc_calls(port: int, op: str, x: Array, parameters: dict[str, int]) -> Callable[[], bytes]:
    """Return a function that sends a request with a new id. Its messages are made beforehand, and stay unparsed."""
    infer = grpc.insecure_channel(f"127.0.0.1:{port}", GRPC_OPTIONS).unary_unary(f"/{GRPC_SERVICE}/ModelInfer")
    request = ModelInferRequest(
        model_name=f"ops.{op}",
        parameters={name: {"int64_param": value} for name, value in parameters.items()},
        inputs=[{"name": "x", "datatype": "FP32", "shape": x.shape}],
        raw_input_contents=[x.tobytes()],
    ).SerializeToString()
    ids = (ModelInferRequest(id=random.randbytes(8).hex()) for _ in range(min((1 << 27) // x.nbytes, 1 << 15)))
    messages = itertools.cycle([each.SerializeToString() + request for each in ids])
    return lambda: bytes(infer(next(messages)))


def against_bare_grpc(port: int) -> None:
    with peer("grpc") as threaded, peer("grpc-asyncio") as looped:
        for label, nbytes, op, path, parameters in (
            ("4 KB", 4096, "sum", "sum", {"dims": 1}),
            ("16 MB in", 16 << 20, "sum", "sum", {"dims": 1}),
            ("16 MB in and out", 16 << 20, "multiply", "negate", {"y": -1}),
        ):
            x = matrix(nbytes)
            ports = {"opserve": port, "threads": threaded, "asyncio": looped}
            runs = {name: _grpc_calls(each, op, x, parameters) for name, each in ports.items()}
            for run in runs.values():
                assert ModelInferResponse.FromString(run()).raw_output_contents[0] == work(path, x.data).tobytes()
            seconds = median_seconds(runs, 0.6)
            us = seconds.pop("opserve")
            for kind, them in seconds.items():
                row(f"gRPC, {label}, beside bare grpcio on {kind}", us, them, f"{us / them:.2f}x the time")


def against_tritonclient(client: Client, port: int) -> None:
    x = matrix(16 << 20)
    with closing(triton.InferenceServerClient(f"127.0.0.1:{port}")) as stock:

        def by_triton(op: str, **parameters: Any) -> Any:
            tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
            return stock.infer(f"ops.{op}", [tensor], parameters=parameters).as_numpy("out")

        for what, op, parameters in (("in", "sum", {"dims": 1}), ("in and out", "multiply", {"y": -1})):
            runs = {
                "sdk": partial(getattr(client, op), x, **parameters),
                "triton": partial(by_triton, op, **parameters),
            }
            assert np.array_equal(*(run() for run in runs.values()))
            us, them = median_seconds(runs, 0.4).values()
            row(f"SDK, 16 MB {what}, beside tritonclient", us, them, f"{them / us:.2f}x the speed")


def against_ort_in_process(client: Client) -> None:
    inputs = Encoder()((SENTENCES + QUERIES)[:8])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(model_file(), options)
    runs: dict[str, Callable[[], Any]] = {
        "opserve": lambda: client.infer("minilm", inputs)["last_hidden_state"],
        "ort": lambda: session.run(None, inputs)[0],
    }
    np.testing.assert_allclose(runs["opserve"](), runs["ort"](), atol=1e-4)
    us, them = median_seconds(runs, 1, {"ort": 0.15}).values()
    row("MiniLM on 8 sentences, beside ONNX Runtime", us, them, f"{us / them:.2f}x the time")


def _send_large(port: int, seconds: float) -> None:
    connection = Connection(port)
    large = op_message("sum", {"x": matrix(64 << 20)}, dims=0)
    ends = time.time() + seconds
    while time.time() < ends:
        connection.exchange(large)


def tail_latency(port: int) -> None:
    connection = Connection(port)
    small = op_message("sum", {"x": matrix(4096)}, dims=1)

    def p99() -> float:
        seconds = []
        for _ in range(1000):
            started = time.perf_counter()
            connection.exchange(small)
            seconds.append(time.perf_counter() - started)
            time.sleep(0.001)
        return float(np.percentile(seconds, 99))

    idle = p99()
    sender = multiprocessing.get_context("spawn").Process(target=_send_large, args=(port, 30))
    sender.start()
    time.sleep(5)
    busy = p99()
    sender.terminate()
    row("p99 of 4 KB while 64 MB requests run, beside idle", busy, idle, "")


def starting() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache  # It will hold the warm-up's kernels, and no other.
        with local_server() as server:
            wait_until_idle(server.pid)
        started = time.perf_counter()
        with local_server() as server, Client(server.url) as client:
            print(f"| Start to ready, with a warm cache | {time.perf_counter() - started:.2f} s | | |")
            x = np.ones((4, 4), np.int16)
            seconds = []
            for first_call in (partial(client.sum, dims=1), client.max, client.argmax, partial(client.equal, y=x)):
                started = time.perf_counter()
                first_call(x)
                seconds.append(time.perf_counter() - started)
    print(f"| Then the first calls of four new kernels | {', '.join(f'{each:.2f}' for each in seconds)} s | | |")


def main() -> None:
    print("| Measure | opserve | Peer | Ratio |\n| --- | --- | --- | --- |")
    grpc_port = free_port()
    flags = "--models", str(model_file()), "--model-name", "minilm", "--grpc-port", str(grpc_port)
    with local_server(*flags) as server, Client(server.url) as client:
        wait_until_idle(server.pid)
        port = int(server.url.rpartition(":")[2])
        against_bare_socket(port)
        against_bare_grpc(grpc_port)
        against_tritonclient(client, port)
        against_ort_in_process(client)
        tail_latency(port)
    starting()


if __name__ == "__main__":
    main()
