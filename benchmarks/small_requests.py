"""Small requests, whose cost is the server's own: python -m benchmarks.small_requests"""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.light_client import Connection, Message, infer_message, op_message, requests_per_second
from benchmarks.peer_servers import WIDTH, peer_process
from benchmarks.process import cpu_seconds, wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server

FEATURES = 30
_CONNECTIONS = 32
_SECONDS = 2
_ROUNDS = 3


def save_small_model(path: Path) -> None:
    """Save a classifier of one hidden layer, whose run takes some microseconds."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        classifier (float[n, {FEATURES}] x) => (float[n, 2] y) {{
            hidden = MatMul(x, first) active = Relu(hidden) logits = MatMul(active, second) y = Softmax(logits)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in (("first", (FEATURES, 64)), ("second", (64, 2))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), name))
    onnx.save(model, path)


def _port(url: str) -> int:
    return int(url.rpartition(":")[2])


def _cpu_per_request(pid: int, port: int, message: Message) -> float:
    before = cpu_seconds(pid)
    started = time.perf_counter()
    rate = requests_per_second(port, [message], _CONNECTIONS, _SECONDS)
    requests = rate * (time.perf_counter() - started)
    return (cpu_seconds(pid) - before) / requests


def _compare_cpu(label: str, ours: tuple[int, int, Message], theirs: tuple[int, int, Message]) -> None:
    rounds = [[_cpu_per_request(*ours), _cpu_per_request(*theirs)] for _ in range(_ROUNDS)]
    us, them = np.min(rounds, axis=0)
    print(f"| {label} | {us * 1e6:.0f} us | {them * 1e6:.0f} us | {us / them:.2f}x the CPU |", flush=True)


def small_op(pid: int, port: int) -> None:
    x = np.ones((4096 // 4 // WIDTH, WIDTH), np.float32)
    ours = op_message("sum", {"x": x}, dims=1)
    theirs = Message("/sum", [x.tobytes()])
    with peer_process("fastapi") as (peer_pid, peer_port):
        one = Connection(port)
        other = Connection(peer_port)
        with one.socket, other.socket:
            assert bytes(one.exchange(ours)).endswith(bytes(other.exchange(theirs)))
            runs = {"opserve": lambda: one.exchange(ours), "peer": lambda: other.exchange(theirs)}
            us, them = median_seconds(runs, 1).values()
        print(f"| A 4 KB sum, one caller | {us * 1e6:.0f} us | {them * 1e6:.0f} us | {us / them:.2f}x the time |")
        _compare_cpu("A 4 KB sum, 32 callers", (pid, port, ours), (peer_pid, peer_port, theirs))


def timings(port: int) -> None:
    x = np.ones((4096 // 4 // WIDTH, WIDTH), np.float32)
    connection = Connection(port)
    with connection.socket:
        runs = {
            str(on): partial(connection.exchange, op_message("sum", {"x": x}, dims=1, timings=on))
            for on in (True, None)
        }
        timed, plain = median_seconds(runs, 0.2, rounds=10).values()
    figures = f"{timed * 1e6:.0f} us | {plain * 1e6:.0f} us | {timed / plain:.2f}x the time"
    print(f"| A 4 KB sum with `timings`, beside without | {figures} |")


def small_model(pid: int, port: int, path: Path) -> None:
    x = np.random.default_rng(0).normal(size=(1, FEATURES)).astype(np.float32)
    route = "/v2/models/small/infer"
    as_json = {"content-type": "application/json"}
    entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    binary = infer_message(route, {"x": x}), Message("/bytes", [x.tobytes()])
    text = (
        Message(route, [json.dumps({"inputs": [entry]}).encode()], as_json),
        Message("/json", [json.dumps({"x": x.tolist()}).encode()], as_json),
    )
    with peer_process("onnx", str(path)) as (peer_pid, peer_port):
        one = Connection(port)
        other = Connection(peer_port)
        with one.socket, other.socket:
            assert bytes(one.exchange(binary[0])).endswith(bytes(other.exchange(binary[1])))
        for label, (ours, theirs) in (
            ("A small model in JSON, beside a `def` route with pydantic", text),
            ("A small model in binary, beside an `async def` route on bare bytes", binary),
        ):
            _compare_cpu(label, (pid, port, ours), (peer_pid, peer_port, theirs))


def two_workers(port: int, model: Path) -> None:
    messages = {
        "a 4 KB sum": op_message("sum", {"x": np.ones((4, WIDTH), np.float32)}, dims=1),
        "a small model": infer_message("/v2/models/small/infer", {"x": np.ones((1, FEATURES), np.float32)}),
    }
    with local_server("--models", str(model), "--workers", "2") as server:
        wait_until_idle(server.pid)
        for label, message in messages.items():
            ports = _port(server.url), port
            rounds = [
                [requests_per_second(each, [message], _CONNECTIONS, _SECONDS) for each in ports] for _ in range(_ROUNDS)
            ]
            two, one = np.max(rounds, axis=0)
            print(f"| Two workers beside one, on {label} | {two:.0f}/s | {one:.0f}/s | {two / one:.2f}x the rate |")


def main() -> None:
    print("| Measure | opserve | Beside | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "small.onnx")
        save_small_model(model)
        with local_server("--models", str(model)) as server:
            wait_until_idle(server.pid)
            small_op(server.pid, _port(server.url))
            timings(_port(server.url))
            small_model(server.pid, _port(server.url), model)
            two_workers(_port(server.url), model)


if __name__ == "__main__":
    main()
