"""One budget for everything that a request holds."""

import gzip
import json
import socket
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from benchmarks.process import peak_extra_bytes, wait_until_idle
from opserve._api.bodies.header import read_header
from opserve._runtime.budget import Budget, Lease
from opserve._storage.idempotency import IdempotencyRecord, IdempotencyRecords
from opserve_client import Client, OverloadedError
from opserve_client._wire.messages import read_tensors
from opserve_kernels import OpError, _memory
from opserve_kernels._api import charge_memory, this_thread
from opserve_kernels._backends import NATIVE
from opserve_kernels._catalogue import OPS, find_op
from opserve_kernels._check.runner import cases
from opserve_kernels._datatypes import FP16, FP32, INT64, NAMES
from opserve_kernels._engine import bind, check_values, run
from tests.support.server import Server, binary_request, head, json_tensor, npy, read_reply, step

MB = 1_000_000
MATRIX = [
    pytest.param(op, dtype, id=f"{op.name}-{NAMES[dtype]}")
    for op in OPS.values()
    for dtype in (FP16, FP32, INT64)
    if dtype in op.datatypes
]


@pytest.fixture(scope="module")
def small():
    with Server("--max-memory-bytes", 20 * MB) as server:
        yield server
        server.wait_for("memory_request_bytes", 0)


@pytest.mark.parametrize(("op", "parameters"), [("sum", {}), ("multiply", {"y": 2})])
@pytest.mark.thorough
def test_a_crowd_of_large_requests_stays_within_the_budget(op, parameters):
    x, budget = np.ones(12 * MB, np.float32), 1 << 30
    path, body, headers = f"/v2/ops/{op}", *binary_request({"x": x}, parameters)
    outcomes, all_begun = Counter(), threading.Barrier(48)

    def in_two_parts(body):
        yield body[:MB]
        all_begun.wait(120)
        yield body[MB:]

    def send(_):
        for _ in range(3):
            reply = server.post(path, in_two_parts(memoryview(body)), headers | {"Content-Length": len(body)})
            outcomes[reply.status] += 1
            if reply.status == 200:
                assert reply.out.flat[-1] == (x.size if op == "sum" else 2)
            else:
                assert reply.is_error(503, "overloaded")
                assert reply.headers["retry-after"] == "1"
            assert server.get("/v2/health/ready").status == 200

    with Server("--max-memory-bytes", budget) as server, ThreadPoolExecutor(48) as clients:
        assert server.post(path, body, headers).status == 200
        wait_until_idle(server.process.pid)
        extra = peak_extra_bytes(server.process.pid, lambda: list(clients.map(send, range(48))))
        print(f"{dict(outcomes)}; the peak was {extra / budget:.2f} of the budget above idle")
        assert set(outcomes) == {200, 503}
        assert extra < 1.2 * budget
        server.wait_for("memory_used_bytes", 0)


@pytest.mark.thorough
def test_so_do_requests_of_mixed_sizes():
    x, budget = np.ones(8 * MB, np.float32), 1 << 28

    def send(seed):
        sizes = np.random.default_rng(seed).integers(100_000, x.size, 8)
        return {
            server.op("multiply", x=x[:size], y=2, backend="ort-cpu" if size % 3 else "native").status for size in sizes
        }

    with Server("--max-memory-bytes", budget) as server, ThreadPoolExecutor(32) as clients:
        statuses = send(99)
        wait_until_idle(server.process.pid)
        assert (
            peak_extra_bytes(server.process.pid, lambda: statuses.update(*clients.map(send, range(32)))) < 1.2 * budget
        )
        assert statuses <= {200, 503}


def test_an_idle_connection_does_not_keep_its_last_body():
    body = npy(np.ones(4 * MB, np.float32))
    with Server("--max-memory-bytes", 64 * MB) as server, ExitStack() as stack:

        def send_and_stay():
            link = stack.enter_context(closing(server.connect()))
            link.request("POST", "/v2/ops/is_empty", body, {"Content-Type": "application/x-npy"})
            reply = link.getresponse()
            assert reply.status == 200, reply.read()
            reply.read()

        send_and_stay()
        wait_until_idle(server.process.pid)
        before = server.memory()
        for _ in range(12):
            send_and_stay()
        assert server.memory() - before < 4 * len(body)


def test_what_others_hold_is_a_503_and_what_can_never_fit_a_413(small):
    eight = np.ones(2 * MB, np.float32)
    with small.socket(head("POST", "/v2/ops/sum", content_length=15 * MB)):
        small.wait_for("requests_in_flight", 1)
        assert small.op("sum", x=eight).is_error(503, "overloaded", "the body")
        assert small.put("t", eight).is_error(503, "overloaded")
        assert small.op("full", shape=[MB], value=1).is_error(503, "overloaded")
        assert small.op("full", shape=[MB], value=1, out="@t").is_error(503, "overloaded")
        assert small.op("full", shape=[3 * MB], value=1).is_error(413, "too_large")
        assert small.op("sum", x=eight[:9]).out == 9
        with Client(small.url, retries=0) as client, pytest.raises(OverloadedError):
            client.sum(eight)
    small.wait_for("requests_in_flight", 0)
    assert small.op("add", x=eight, y=1).status == 200
    assert small.op("cast", x=eight, datatype="FP64").is_error(413, "too_large")
    assert small.op("cast", x=eight, datatype="FP64", out="@t").is_error(413, "too_large")
    assert small.get("/v2/tensors").json == {"tensors": []}


def test_the_sdk_waits_until_there_is_room(small):
    refused = small.metrics().get(("errors_total", "op", "max", "overloaded"), 0)
    with Client(small.url) as client, ThreadPoolExecutor() as thread:
        with small.socket(head("POST", "/v2/ops/sum", content_length=15 * MB)):
            small.wait_for("requests_in_flight", 1)
            answer = thread.submit(client.max, np.arange(2 * MB))
            while small.metrics().get(("errors_total", "op", "max", "overloaded"), 0) == refused:
                assert not answer.done()
        assert answer.result() == 2 * MB - 1


def test_an_unread_reply_is_counted(small):
    with small.socket(head("POST", "/v2/ops/full?shape=2000000&value=1&binary_data_output=1")) as link:
        link.recv(1, socket.MSG_PEEK)
        assert small.metrics()["memory_request_bytes",] > 15 * MB
        assert read_reply(link).out.sum() == 2 * MB


def test_text_compression_and_temporaries_are_counted(small):
    assert small.post("/v2/ops/sum", {"inputs": [json_tensor("x", [0.5] * MB)]}).is_error(413, "too_large")
    assert small.post("/v2/ops/full?shape=1000000&value=1").is_error(413, "too_large")
    squeezed = gzip.compress(npy(np.zeros(30 * MB, np.uint8)))
    assert small.post("/v2/ops/sum", squeezed, {"Content-Encoding": "gzip"}).is_error(413, "too_large")
    assert small.post("/v2/ops/sum", npy(np.zeros(3 * MB, ">f4"))).is_error(413, "too_large")
    assert small.op("unique", x=np.zeros(MB, np.float32)).is_error(413, "too_large")
    assert small.op("sum", x=np.zeros(3 * MB, np.float32), backend="ort-cpu").is_error(413, "too_large")


def test_a_pipeline_holds_only_its_live_intermediates(small):
    steps = [step("s0", "full", shape=[MB], value=0), *(step(f"s{n + 1}", "add", x=f"$s{n}", y=1) for n in range(9))]
    assert small.pipeline([*steps, step("top", "max", x="$s9")], {"out": "$top"}).out == 9


def test_a_full_store_can_be_read_and_emptied(small):
    assert small.op("full", shape=[20 * MB], value=1, datatype="UINT8", out="@all").status == 200
    assert small.metrics()["memory_used_bytes",] == 20 * MB
    assert small.fetch("all").sum() == 20 * MB
    assert small.delete("all").status == 200


def test_receipts_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(_memory, "_pool", _memory._Pool())  # A budget sets the pool's limit.
    budget, receipts = Budget(1000, lambda: False), IdempotencyRecords(1000)
    for number in range(100_001):
        (lease := Lease(budget)).resize(0 if number else 900, "the first reply")
        receipts.add(IdempotencyRecord(str(number), b"", b"", float("inf")), lease)
    assert (receipts.find_record("0"), receipts.find_record("1").key, budget.resident_bytes) == (None, "1", 0)


def uncounted_bytes(work, monkeypatch):
    """What `work` allocates at its peak, less what it declares."""
    work()  # Compiling allocates too.
    charges = []
    with monkeypatch.context() as patch:
        patch.setattr(this_thread.caller, "charge", charges.append)
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1] - sum(charges)
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("op", "dtype"), MATRIX)
@pytest.mark.thorough
def test_a_kernel_declares_its_temporaries(op, dtype, monkeypatch):
    def work():
        with suppress(OpError):
            run(check_values(bind(find_op(op.name), arguments), 1 << 40), NATIVE)

    monkeypatch.setattr(_memory, "_pool", _memory._Pool())
    _memory.set_pool_limit(0)
    for case in cases(op, dtype, (400_000,) * 4):
        arguments = {
            name: np.array(value, order="C") if isinstance(value, np.ndarray) else value
            for name, value in case.arguments.items()
        }
        assert uncounted_bytes(work, monkeypatch) < 300_000, {name: np.shape(v) for name, v in arguments.items()}


@pytest.mark.parametrize(
    ("kind", "item"), [("FP64", 0.5), ("INT64", 1000), ("FP32", [0.5]), ("BYTES", "ab"), ("INT8", {"a": {}})]
)
@pytest.mark.thorough
def test_parsed_json_takes_no_more_than_is_declared(kind, item, monkeypatch):
    def work():
        with suppress(ValueError):
            header = read_header(memoryview(body), is_whole_body=True)
            read_tensors(header.inputs, memoryview(body), len(body), charge_memory)

    body = json.dumps({"inputs": [json_tensor("x", [item] * 100_000, kind)]}, separators=(",", ":")).encode()
    assert uncounted_bytes(work, monkeypatch) < 100_000
