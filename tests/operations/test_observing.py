"""Metrics, request ids and the log."""

import json
import subprocess

import numpy as np
import pytest

from examples.local_server import free_port
from opserve_client import Client
from tests.support import models
from tests.support.server import OPSERVE, InProcess, Server, npy, step, wait_until

X = np.ones(100_000, np.float32)


def test_metrics(tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    with Server("--models", tmp_path, "--max-memory-bytes", 10**8) as server:
        sent = len(server.post("/v2/ops/sum", npy(X)).body) + len(server.post("/v2/models/ops.sum/infer", npy(X)).body)
        sent += len(server.post("/v2/ops/sum?dims=5", npy(X)).body)
        server.infer("double", x=X)
        server.put("t", X)
        server.pipeline([step("s", "max", x="@t")], {"out": "$s"})
        found = server.metrics()
        assert found["requests_total", "op", "sum", "200"] == 2
        assert (
            found["requests_total", "op", "sum", "400"] == found["errors_total", "op", "sum", "invalid_argument"] == 1
        )
        assert found["received_bytes_total", "op", "sum"] == 3 * len(npy(X))
        assert found["sent_bytes_total", "op", "sum"] == sent
        assert found["request_seconds_count", "op", "sum"] == 3
        for target in (("model", "double", "200", "1"), ("tensor", "put", "200"), ("pipeline", "", "200")):
            assert found["requests_total", *target] == 1
        phases = ("queued", "decoding", "computing", "encoding")
        spent = [found["phase_seconds_total", "model", "double", phase, "1"] for phase in phases]
        assert min(spent) > 0
        assert sum(spent) < found["request_seconds_sum", "model", "double", "1"]
        assert (found["memory_used_bytes",], found["memory_budget_bytes",]) == (X.nbytes, 10**8)
        assert found["process_resident_memory_bytes",] > 0


def test_a_tables_metrics_are_its_share_of_the_budget():
    with InProcess() as server:
        table = server.client.create_table("t", {"text": ("BYTES", [])})
        table.upsert(range(1000), {"text": [f"{number:01000}" for number in range(1000)]})
        server.wait_for("memory_request_bytes", 0)
        found = server.metrics()
        assert found["table_rows", "t"] == 1000
        assert 10**6 < found["table_bytes", "t"] == found["memory_used_bytes",]
        table.drop()
        assert ("table_rows", "t") not in server.metrics()


def test_no_label_comes_from_a_caller(server):
    for path in ("/odd", "/v2/ops/odd", "/v2/models/odd/infer", "/v2/models/ops.odd/infer", "/v2/tensors/odd%22%0A"):
        for method in ("GET", "POST", "PUT", "PATCH"):
            assert 400 <= server.send(method, path).status < 500
    assert b"odd" not in server.get("/metrics").body


def test_request_ids(server):
    made = {server.get(path).headers["x-request-id"] for path in ("/v2", "/v2", "/nowhere")}
    assert len(made) == 3
    assert server.post("/v2/ops/sum", npy(X), {"X-Request-Id": "trace-1"}).headers["x-request-id"] == "trace-1"
    assert len(server.get("/v2", {"X-Request-Id": "x" * 999}).headers["x-request-id"]) < 99


def test_the_json_log():
    with Server("--log-format", "JSON") as server:
        server.get("/v2/health/live")
        replies = [server.post("/v2/ops/sum", npy(X)), server.get("/no%0Awhere%22")]
        wait_until(lambda: "where" in server.log)
        started, good, bad = map(json.loads, server.log.splitlines())
    assert (started["level"], started["message"]) == ("INFO", f"listening on {server.url}")
    assert [line["request_id"] for line in (good, bad)] == [reply.headers["x-request-id"] for reply in replies]
    assert (good["path"], good["status"], good["received"]) == ("/v2/ops/sum", 200, len(npy(X)))
    assert (bad["path"], bad["code"]) == ('/no\nwhere"', "not_found")


def test_the_text_log_has_one_line_for_each_refusal():
    with Server() as server:
        server.get("/v2/ops")
        reply = server.get("/no%0Awhere%1B")
        wait_until(lambda: "where" in server.log)
        _, line = server.log.splitlines()
    assert reply.headers["x-request-id"] in line
    assert line.isprintable()


@pytest.mark.thorough
def test_a_log_that_nobody_reads_stalls_nothing():
    port = free_port()
    with subprocess.Popen([*OPSERVE, "serve", f"--port={port}", "--access-log"], stderr=subprocess.PIPE) as process:
        try:
            with Client(f"127.0.0.1:{port}", timeout=60) as client:
                wait_until(client.is_ready)
                for _ in range(1500):  # over 64 KiB of lines
                    assert client.list_tensors() == []
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
