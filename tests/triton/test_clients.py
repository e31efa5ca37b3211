"""The same calls from each of Triton's clients: HTTP and gRPC, blocking and asyncio."""

import ssl
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.server import Server, self_signed, wait_until
from tests.support.triton import MODULES, Triton
from tests.triton.conftest import DTYPES

X = np.float32([1, 2, 3])
FOR_EVER = {"x": X, "steps": np.array([2**60])}


def edge_values(dtype):
    if dtype == "object":
        return np.array([[b"", "é".encode()], [b"a\nb", b"x" * 300]], object)
    if dtype == "bool":
        return np.array([[True, True], [False, True]])
    limits = (np.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype)
    return np.array([[limits.min, limits.max], [1, 0 if "int" in dtype else -np.inf]], dtype)


def refusal(client, call, *arguments, **options):
    """Return the name of the status, as gRPC would give it, and the message."""
    with pytest.raises(InferenceServerException) as raised:
        call(*arguments, **options)
    names = {"400": "INVALID_ARGUMENT", "401": "UNAUTHENTICATED", "403": "PERMISSION_DENIED", "404": "NOT_FOUND"}
    names |= {"413": "RESOURCE_EXHAUSTED", "503": "UNAVAILABLE", "504": "DEADLINE_EXCEEDED"}
    status = raised.value.status()
    return status.removeprefix("StatusCode.") if client.is_grpc else names[status], raised.value.message()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_datatype(client, dtype):
    x = edge_values(dtype)
    y = client.run(f"flip_{dtype}", {"x": x}).as_numpy("y")
    assert (y.dtype, y.tolist()) == (x.dtype, x.T.tolist())
    assert client.run(f"flip_{dtype}", {"x": x[:0]}).as_numpy("y").shape == (2, 0)


def test_a_tensor_of_100_mb(client):
    x = np.arange(25_000_000, dtype=np.float32)
    assert np.array_equal(client.run("double", {"x": x}).as_numpy("y"), 2 * x)


def test_versions_outputs_and_ids(client):
    assert client.run("versioned", {"x": X}).as_numpy("y").tolist() == [10, 20, 30]
    result = client.run("versioned", {"x": X}, model_version="2", request_id="é 7")
    response = result.get_response(as_json=True) if client.is_grpc else result.get_response()
    assert (response["model_name"], response["model_version"], response["id"]) == ("versioned", "2", "é 7")
    result = client.run("two", {"a": X, "b": X[::-1]}, ["less"])
    assert (result.as_numpy("less").tolist(), result.as_numpy("sum")) == ([True, False, False], None)
    assert client.run("scalar", {"x": np.float32(2)}).as_numpy("y").tolist() == -2


def test_ops_resident_tensors_and_saved_pipelines(client, both, name):
    assert client.run("total", {"x": X}).as_numpy("out").tolist() == 12
    rows = client.run("ops.gather", {"indices": [1]}, parameters={"x": "@table", "axis": 0})
    assert rows.as_numpy("out").tolist() == [[3, 4]]
    client.run("ops.sum", {"x": X[None]}, parameters={"dims": "1", "keep_dim": True, "out": f"@{name}"})
    assert both.fetch(name).tolist() == [[6]]
    assert client.run("ops.add", {"x": X}, parameters={"y": 0.5}).as_numpy("out").tolist() == [1.5, 2.5, 3.5]


def test_classification_of_any_output(client):
    best = client.run("double", {"x": X}, ["y"], class_count=2).as_numpy("y")
    assert best.tolist() == [b"6.000000:2", b"4.000000:1"]
    assert refusal(client, client.run, "text", {"a": np.array(["a"], object)}, ["twice"], 1) == (
        "INVALID_ARGUMENT",
        "output 'twice' is BYTES, so it has no classification",
    )


def test_health_metadata_and_management(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("ops.gather")) == (True,) * 3
    assert not client.is_model_ready("absent")
    assert {"classification", "statistics"} < set(client.get_server_metadata()["extensions"])
    metadata = client.get_model_metadata("versioned")
    assert (metadata["versions"], metadata["platform"]) == (["1", "2", "10"], "onnxruntime_onnx")
    assert [(each["name"], each["datatype"], *map(int, each["shape"])) for each in metadata["inputs"]] == [
        ("x", "FP32", -1)
    ]
    config = client.config("double")
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (0, "TYPE_FP32")
    client.unload_model("triple")
    assert not client.is_model_ready("triple")
    client.load_model("triple")
    index = client.get_model_repository_index()
    row = {"name": "triple", "version": "1", "state": "READY", "reason": ""}
    assert row in (index["models"] if client.is_grpc else index)
    client.run("triple", {"x": X})
    [statistics] = client.get_inference_statistics("triple")["model_stats"]
    assert (int(statistics["execution_count"]), int(statistics["inference_stats"]["success"]["count"])) == (1, 1)


@pytest.mark.parametrize(
    ("model", "inputs", "status", "words"),
    [
        ("dubble", {"x": X}, "NOT_FOUND", "double"),
        ("broken", {"x": X}, "NOT_FOUND", "is not served"),
        ("double", {"x": np.int32([1])}, "INVALID_ARGUMENT", "must be FP32"),
        ("double", {"é": X}, "INVALID_ARGUMENT", "é"),
        ("ops.gather", {"x": X, "indices": [3]}, "INVALID_ARGUMENT", "3"),
        ("outer", {"a": np.ones((10**6, 1), "f"), "b": np.ones((1, 10**6), "f")}, "RESOURCE_EXHAUSTED", "'y'"),
    ],
)
def test_an_error_names_its_cause(client, model, inputs, status, words):
    found, message = refusal(client, client.run, model, inputs)
    assert found == status
    assert words in message


def test_the_protocols_timeout_ends_a_wait(client):
    assert refusal(client, client.run, "fours", {"x": X}, timeout=50_000)[0] == "DEADLINE_EXCEEDED"


def test_a_deadline_stops_the_model(both, kind):
    limit = {"http": {"network_timeout": 0.5}, "http-asyncio": {"conn_timeout": 0.5}}.get(kind, {})
    with Triton(both, kind, **limit) as client, pytest.raises((InferenceServerException, TimeoutError)) as raised:
        client.run("counter", FOR_EVER, **({} if limit else {"client_timeout": 0.5}))
    assert raised.type is TimeoutError or raised.value.status() == "StatusCode.DEADLINE_EXCEEDED"
    both.wait_for("requests_in_flight", 0)
    both.wait_for("memory_request_bytes", 0)


def test_all_four_share_one_batch(both):
    def call(number, kind):
        with Triton(both, kind) as client:
            return client.run("fours", {"x": np.float32([number])}).as_numpy("y").item()

    def runs():
        return both.get("/v2/models/fours/stats").json["model_stats"][0]["execution_count"]

    before = runs()
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(call, range(4), MODULES)) == [0, -1, -2, -3]
    assert runs() == before + 1


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    models.scale(folder / "models/double.onnx", 2)
    certificate, key = self_signed(folder)
    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--max-request-bytes", 10_000
    with Server("--models", folder / "models", "--grpc-port=0", "--api-key=full", "--read-key=read", *flags) as server:
        yield server, certificate


def test_keys_tls_and_the_size_limit(guarded, kind):
    def bearer(key):
        return {"headers": {"authorization": f"Bearer {key}"}}

    server, certificate = guarded
    context = ssl.create_default_context(cafile=certificate)
    trust = {"http": {"ssl_context_factory": lambda **_: context}, "http-asyncio": {"ssl_context": context}}
    with Triton(server, kind, ssl=True, **trust.get(kind, {"root_certificates": certificate})) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        assert client.run("double", {"x": X}, **bearer("read")).as_numpy("y").tolist() == [2, 4, 6]
        for key in ({}, bearer("wrong")):
            assert refusal(client, client.run, "absent", {"x": X}, **key)[0] == "UNAUTHENTICATED"
            assert refusal(client, client.get_model_repository_index, **key)[0] == "UNAUTHENTICATED"
        write = {"model": "ops.sum", "inputs": {"x": X}, "parameters": {"out": "@t"}}
        assert refusal(client, client.run, **write, **bearer("read"))[0] == "PERMISSION_DENIED"
        assert refusal(client, client.unload_model, "double", **bearer("read"))[0] == "PERMISSION_DENIED"
        client.run(**write, **bearer("full"))
        assert refusal(client, client.run, "double", {"x": X.repeat(1000)}, **bearer("full"))[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.thorough
def test_sigterm_finishes_what_each_client_began(tmp_path):
    def call(kind):
        with Triton(server, kind) as client:
            return client.run("waits", {"x": X}).as_numpy("y").tolist()

    models.scale(tmp_path / "waits.onnx", 2)
    models.settings(tmp_path / "waits.onnx", max_batch_size=100, max_delay_ms=4000)
    with Server("--models", tmp_path, "--grpc-port", 0) as server, ThreadPoolExecutor(4) as callers:
        replies = callers.map(call, MODULES)
        server.wait_for("requests_in_flight", 4)
        server.process.terminate()
        wait_until(lambda: "stopping" in server.log)
        for kind in MODULES:
            with Triton(server, kind) as client:
                assert (client.is_server_live(), client.is_server_ready()) == (True, False)
                assert refusal(client, client.run, "waits", {"x": X}) == ("UNAVAILABLE", "the server is stopping")
        assert list(replies) == [[2, 4, 6]] * 4
        assert server.process.wait(60) == 0
        assert "dropped" not in server.log
