"""What only gRPC has: typed contents, streams and the standard health service. The messages are tritonclient's."""

import asyncio
import queue
import socket

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from opserve._storage.formats.protocol import message_class, service_named
from tests.support import models
from tests.support.server import Server, run_cli, wait_until
from tests.support.triton import Triton, tensor
from tests.triton.test_clients import FOR_EVER, X, edge_values

INFER, HEALTH = "/inference.GRPCInferenceService/ModelInfer", "/grpc.health.v1.Health/"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
CONTENTS = {
    "bool": "bool",
    "float32": "fp32",
    "float64": "fp64",
    "object": "bytes",
    "int64": "int64",
    "uint64": "uint64",
    **{f"{u}int{bits}": f"{u}int" for u in ("", "u") for bits in (8, 16, 32)},
}


@pytest.fixture
def channel(both):
    with grpc.insecure_channel(both.grpc_address) as channel:
        yield channel


def infer(channel, model, *inputs, metadata=None, **members):
    request = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, **members)
    return triton.InferResult(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=metadata))


def entry(datatype="FP32", shape=(1,), name="x", **members):
    return {"name": name, "datatype": datatype, "shape": shape, **members}


def test_the_fields_have_tritons_numbers_and_types():
    def fields(message):
        described = descriptor_pb2.DescriptorProto()
        message.CopyToProto(described)
        return {(each.name, each.number, each.type, each.label) for each in described.field}

    def compare(ours, theirs):
        assert fields(ours) <= fields(theirs), ours.full_name
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            if field.enum_type:
                assert {(v.name, v.number) for v in field.enum_type.values} <= {
                    (v.name, v.number) for v in other.enum_type.values
                }
            if field.message_type:
                compare(field.message_type, other.message_type)

    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for method in service_named("inference.GRPCInferenceService").methods:
        compare(method.input_type, theirs[method.name].input_type)
        compare(method.output_type, theirs[method.name].output_type)
    assert message_class("inference.ModelConfig") is not model_config_pb2.ModelConfig


@pytest.mark.parametrize("dtype", CONTENTS)
def test_typed_contents(channel, dtype):
    x = edge_values(dtype)
    contents = {f"{CONTENTS[dtype]}_contents": x.ravel().tolist()}
    y = infer(channel, f"flip_{dtype}", entry(np_to_triton_dtype(x.dtype), x.shape, contents=contents)).as_numpy("y")
    assert (y.dtype, y.tolist()) == (x.dtype, x.T.tolist())


def test_many_typed_contents(channel):
    x = np.arange(200_000, dtype=np.float32)
    y = infer(channel, "double", entry(shape=x.shape, contents={"fp32_contents": x.tolist()})).as_numpy("y")
    assert np.array_equal(y, 2 * x)


@pytest.mark.parametrize(
    ("inputs", "raw", "words"),
    [
        ([entry()], [], "takes 1 values in fp32_contents"),
        ([entry(contents={"fp64_contents": [1]})], [], "fp32_contents alone"),
        ([entry("INT8", contents={"int_contents": [128]})], [], "does not fit INT8"),
        ([entry("FP16", contents={"fp32_contents": [1]})], [], "only in raw_input_contents"),
        ([entry(contents={"fp32_contents": [1]})], [bytes(4)], "both contents and raw_input_contents"),
        ([entry()], [bytes(5)], "5"),
        ([entry()], [bytes(4)] * 2, "1 inputs, but 2 raw_input_contents"),
        ([entry()] * 2, [bytes(4)] * 2, "two inputs are named 'x'"),
        ([entry(shape=[-1])], [bytes(4)], "shape"),
        ([entry("FP8")], [bytes(1)], "FP8"),
    ],
)
def test_a_wrong_message(channel, inputs, raw, words):
    with pytest.raises(grpc.RpcError) as raised:
        infer(channel, "double", *inputs, raw_input_contents=raw, metadata=[("x-request-id", "mine")])
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in raised.value.details()
    assert dict(raised.value.trailing_metadata()) == {"opserve-code": "invalid_argument", "x-request-id": "mine"}


@pytest.mark.parametrize("path", [INFER, INFER.replace("ModelInfer", "ModelReady"), HEALTH + "Check", HEALTH + "Watch"])
def test_bytes_that_are_not_protobuf(channel, path):
    with pytest.raises(grpc.RpcError, match="not valid protobuf") as raised:
        next(channel.unary_stream(path)(b"\x0a\x7fshort"))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_shared_memory_is_refused_by_name(channel):
    with pytest.raises(grpc.RpcError, match="shared_memory_region") as raised:
        infer(channel, "double", entry(parameters={"shared_memory_region": {"string_param": "a"}}))
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_a_compressed_message(both, compression):
    with Triton(both, "grpc") as client:
        result = client.run("double", {"x": X.repeat(10_000)}, compression_algorithm=compression)
    assert result.as_numpy("y").sum() == 120_000


def test_a_write_with_an_idempotency_key_happens_once(both, name):
    both.put(name, X)
    with Triton(both, "grpc") as client:
        for _ in range(2):
            inputs, headers = {"index": [[0]], "updates": np.float32([1])}, {"idempotency-key": name}
            client.run("ops.scatter_nd_add_", inputs, parameters={"x": f"@{name}"}, headers=headers)
    assert both.fetch(name).tolist() == [2, 2, 3]


def streamed(client, requests, **options):
    """Send (model, inputs) pairs down one stream. Return each answer as its id, and its `y` or its error."""
    requests = [
        {"model_name": model, "inputs": [tensor(triton, *each) for each in inputs.items()], "request_id": str(at)}
        for at, (model, inputs) in enumerate(requests)
    ]

    async def answers():
        async def sent():
            for request in requests:
                yield request

        return [each async for each in client.client.stream_infer(sent(), **options)]

    if client.module is triton:
        received = queue.Queue()
        client.start_stream(lambda result, error: received.put((result, error)), **options)
        for request in requests:
            client.async_stream_infer(**request)
        client.stop_stream()
        pairs = received.queue
    else:
        pairs = client.wait(asyncio.wait_for(answers(), 60))
    return [
        str(error) if error else (result.get_response().id, result.as_numpy("y").tolist()) for result, error in pairs
    ]


@pytest.mark.parametrize("kind", ["grpc", "grpc-asyncio"])
def test_a_stream_answers_in_order_and_goes_on_after_an_error(client):
    slow = "counter", {"x": X[:1], "steps": [100_000]}
    answers = streamed(client, [slow, ("absent", {}), *[("double", {"x": X[:1] * at}) for at in range(2, 100)]])
    assert answers[0] == ("0", [100_001])
    assert "there is no model 'absent'" in answers[1]
    assert answers[2:] == [(str(at), [2 * at]) for at in range(2, 100)]


@pytest.mark.parametrize("kind", ["grpc", "grpc-asyncio"])
def test_a_streams_requests_share_a_batch(client):
    answers = streamed(client, [("fours", {"x": X[:1] * at}) for at in range(4)], stream_timeout=30)
    assert answers == [(str(at), [-at]) for at in range(4)]


def test_a_streams_deadline_stops_all_its_models(both):
    with Triton(both, "grpc") as client:
        [error] = streamed(client, [("counter", FOR_EVER)] * 5, stream_timeout=0.5)
    assert "DEADLINE_EXCEEDED" in error
    both.wait_for("requests_in_flight", 0)
    both.wait_for("memory_request_bytes", 0)


def test_calls_are_in_the_metrics_as_http_requests_are(both, channel):
    def counts():
        samples = both.metrics()
        return np.array(
            [samples.get(("requests_total", "model", "any_rank", status, "1"), 0) for status in ("200", "400")]
        )

    before = counts()
    infer(channel, "any_rank", entry(), raw_input_contents=[bytes(4)])
    with pytest.raises(grpc.RpcError):
        infer(channel, "any_rank")
    wait_until(lambda: (counts() - before).tolist() == [1, 1])


def test_keys_health_the_budget_and_open_streams_at_the_end(tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    flags = "--models", tmp_path, "--grpc-port=0", "--api-key=secret-3f9", f"--max-memory-bytes={1 << 24}"
    key = {"authorization": "Bearer secret-3f9"}
    with (
        Server(*flags, "--log-format=json") as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        Triton(server, "grpc") as client,
    ):
        assert channel.unary_unary(HEALTH + "Check")(b"") == SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            channel.unary_unary(HEALTH + "Check")(b"\x0a\x05other")
        [error] = streamed(client, [])  # A stream is refused as it opens, so a request could not be sure to follow.
        assert "UNAUTHENTICATED" in error
        with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*memory"):
            client.run("double", {"x": X.repeat(800_000)}, headers=key)
        assert streamed(client, [("secret-3f9", {}), ("double", {"x": X})], headers=key)[1] == ("1", [2, 4, 6])
        watch, ended = channel.unary_stream(HEALTH + "Watch")(b""), queue.Queue()
        assert next(watch) == SERVING
        client.start_stream(lambda result, error: ended.put(error), headers=key)
        client.async_stream_infer("double", [tensor(triton, "x", X)])
        assert ended.get(timeout=60) is None
        server.process.terminate()
        assert next(watch) == NOT_SERVING
        assert server.process.wait(60) == 0
        assert ended.get(timeout=60).status() == "StatusCode.UNAVAILABLE"
        assert "secret-3f9" not in server.log
        assert "dropped" not in server.log


@pytest.mark.thorough
def test_a_port_that_is_taken_stops_the_start():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        done = run_cli("serve", "--port=0", "--grpc-port", taken.getsockname()[1])
    assert (done.returncode, "cannot listen for gRPC" in done.stderr) == (1, True)


@pytest.mark.thorough
def test_the_variable_of_a_kubernetes_service_opens_no_port():
    with Server(env={"OPSERVE_GRPC_PORT": "tcp://10.0.0.1:8001"}) as server:
        assert "gRPC stays off" in server.log
        assert "gRPC is on" not in server.log
