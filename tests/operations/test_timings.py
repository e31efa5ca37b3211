"""Timings and traces, on models that sleep for a known time."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support import models
from tests.support.server import InProcess, Server, model_step, npy, run_cli, step, wait_until
from tests.support.traces import TRACE_ID, TRACEPARENT, Collector

PHASES = ["queued", "decoding", "computing", "encoding"]
SLEEPER = """
import time
import opserve

@opserve.model(inputs={"x": ("FP32", [-1])}, outputs={"y": ("FP32", [-1])})
def sleeper(x):
    time.sleep(float(x[0]))
    return {"y": x}
"""
CALLER = """
import opserve

@opserve.model(inputs={"x": ("FP32", [-1])}, outputs={"y": ("FP32", [-1])})
def caller(x, client):
    return {"y": client.abs(x)}
"""
STEPS = [model_step("slow", "inner", x="$x"), step("total", "sum", x="$slow")]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.scale(folder / "double" / "7" / "model.onnx", 2)
    for name, code in (("sleeper", SLEEPER), ("caller", CALLER)):
        (folder / name).mkdir()
        (folder / name / "model.py").write_text(code)
    inner = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
        "steps": [model_step("nap", "sleeper", x="$x"), model_step("twice", "double", x="$nap")],
        "outputs": {"y": "$twice"},
    }
    (folder / "inner.pipeline.json").write_text(json.dumps(inner))
    return "--models", folder, "--allow-code"


@pytest.fixture(scope="module")
def timed(flags):
    with Server(*flags, "--log-format", "json", "--grpc-port", 0) as server:
        yield server


def entries(header):
    return {name: float(value) for name, value in (entry.split(";dur=") for entry in header.split(", "))}


def nap(server, seconds, parameters=None, headers=None):
    return server.pipeline(STEPS, {"out": "$total"}, parameters, headers, x=np.float32([seconds]))


def test_each_step_has_its_wait_apart_from_its_run(timed):
    assert "server-timing" not in nap(timed, 0).headers
    with ThreadPoolExecutor(2) as callers:
        replies = list(callers.map(lambda _: nap(timed, 0.5, {"timings": True}), range(2)))
    first, second = sorted((entries(each.headers["server-timing"]) for each in replies), key=lambda each: each["total"])
    steps = [f"{kind}.{name}" for name in ("slow.nap", "slow.twice", "total") for kind in ("wait", "step")]
    assert list(first) == [*PHASES, *steps, "total"]
    for found in (first, second):
        assert found["step.slow.nap"] >= 400
        assert sum(found[name] for name in steps) <= found["queued"] + found["computing"] + 1
        assert sum(found[name] for name in PHASES) <= found["total"] + 0.01
    assert second["wait.slow.nap"] > first["wait.slow.nap"] + 100  # The model runs one call at a time.
    assert replies[0].json["parameters"]["models"] == "inner:1,sleeper:1,double:7"


def test_every_route_takes_timings_in_its_query(timed):
    for reply in (
        timed.post("/v2/ops/sum?dims=0&timings=true", npy(np.ones(3))),
        timed.post("/v1/models/double:predict?timings=1", {"instances": [1]}),
        timed.get("/v2/tensors?timings=true"),
        timed.post("/v2/ops/absent?timings=true"),
    ):
        assert list(entries(reply.headers["server-timing"])) == [*PHASES, "total"]
    assert "server-timing" not in timed.get("/v2?timings=false").headers
    assert timed.get("/v2?timings=maybe").is_invalid("timings")


def test_a_step_that_writes_is_timed(timed, name):
    reply = timed.pipeline([step("kept", "add", x=1, y=2, out=f"@{name}")], parameters={"timings": True})
    assert entries(reply.headers["server-timing"])["step.kept"] > 0


def test_a_long_pipeline_keeps_its_slowest_steps_within_a_proxys_limit(timed):
    steps = [step(f"{'s' * 50}{at}", "abs", x="$x") for at in range(200)]
    reply = timed.pipeline([*steps, *STEPS], {"out": "$total"}, {"timings": True}, x=np.float32([0.3]))
    assert len(reply.headers["server-timing"]) < 3000
    assert entries(reply.headers["server-timing"])["step.slow.nap"] >= 200


def test_a_slow_requests_log_line_has_its_steps(timed):
    request_id = nap(timed, 1.05).headers["x-request-id"]
    wait_until(lambda: request_id in timed.log)
    [line] = [json.loads(line) for line in timed.log.splitlines() if request_id in line]
    assert line["milliseconds"]["step.slow.nap"] > 900


def test_timings_over_grpc(timed):
    x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([0.1]))
    with triton.InferenceServerClient(timed.grpc_address) as client:
        parameters = client.infer("inner", [x], parameters={"timings": True}).get_response().parameters
    assert entries(parameters["server_timing"].string_param)["step.nap"] >= 50


def test_a_trace_has_the_request_its_steps_and_the_calls_of_a_python_model(flags):
    with Collector() as collector:
        with Server(*flags, "--api-key", "secret", env=collector.variables | {"OTEL_SERVICE_NAME": "ranker"}) as server:
            key = {"Authorization": "Bearer secret"}
            assert nap(server, 0.2, headers=key | {"traceparent": TRACEPARENT, "X-Request-Id": "secret"}).status == 200
            server.post("/v2/models/caller/infer", npy(np.float32([1])), key)
            server.post("/v2/ops/private-words", None, key)
            nap(server, 0, headers=key | {"traceparent": TRACEPARENT[:-1] + "0"})  # Its caller does not sample it.
            nap(server, 0)
            server.get("/v2/health/ready")
        spans = collector.by_name()
    steps = ["step slow.nap", "step slow.twice", "step total"]
    assert sorted(span.name for span in collector.spans) == ["model caller", "op", "op abs", "pipeline", *steps]
    request = spans["pipeline"]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE_ID, TRACEPARENT.split("-")[2])
    for name in steps:
        assert spans[name].parent_span_id == request.span_id
        assert request.start_time_unix_nano < spans[name].start_time_unix_nano < spans[name].end_time_unix_nano
    assert spans[steps[0]].end_time_unix_nano - spans[steps[0]].start_time_unix_nano > 0.19e9
    assert spans["op abs"].parent_span_id == spans["model caller"].span_id
    assert {each.key: each.value.string_value for each in spans["op"].attributes}["error.type"] == "not_found"
    assert (b"ranker" in collector.received, b"secret" in collector.received) == (True, False)
    assert b"private-words" not in collector.received


def test_traces_over_grpc():
    received = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(span.name for span in request.resource_spans[0].scope_spans[0].spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    with Server(env=variables) as server:
        server.op("abs", x=1)
    collector.stop(0)
    assert received == ["op abs"]
    done = run_cli("serve", "--port", 0, env=os.environ | variables | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"})
    assert (done.returncode, "http/protobuf or grpc" in done.stderr) == (1, True)


@pytest.mark.parametrize("variables", [{}, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_nothing_is_sent_unasked(monkeypatch, variables):
    with Collector() as collector:
        for name, value in (collector.variables | variables if variables else {}).items():
            monkeypatch.setenv(name, value)
        with InProcess() as server:
            server.op("abs", x=1)
            assert not [thread for thread in threading.enumerate() if "otel" in thread.name.lower()]
    assert not collector.received


@pytest.mark.thorough
def test_a_forwarded_request_has_one_trace_and_the_owners_timings():
    with Collector() as collector, Server("--workers", 2, env=collector.variables) as server:
        wait_until(lambda: server.get("/v2/status").json.get("workers") == 2)
        replies = []

        def is_forwarded():
            replies.append(server.put("t", np.ones(1), "?timings=true", {"traceparent": TRACEPARENT}))
            return "forward" in collector.by_name()

        wait_until(is_forwarded)
        wait_until(lambda: collector.by_name()["forward"].span_id in {span.parent_span_id for span in collector.spans})
        assert {len(reply.headers.get_all("server-timing")) for reply in replies} == {1}
        for _ in range(10):
            server.op("abs", x=1)
        wait_until(lambda: sum(server.get("/v2/status").json["latency_counts"]) == len(replies) + 10)
