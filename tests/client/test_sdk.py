"""The SDK, blocking and async, against a real server."""

import asyncio
import inspect
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import opserve_client
import opserve_kernels
from opserve_client import AsyncClient, Client
from opserve_kernels._catalogue import VARIANTS
from tests.support.server import InProcess, Server

MATRIX = np.float32([[1, 2], [3, 4]])


@pytest.mark.parametrize("form", VARIANTS.values(), ids=VARIANTS)
def test_each_method_matches_the_call_in_process(client, form):
    parameters = dict(form.op.example)
    tensors = [parameters.pop(tensor.name, None) for tensor in form.op.tensors]
    got = getattr(client, form.name)(*tensors, **parameters)
    np.testing.assert_equal(got, opserve_kernels.call(form.name, **form.op.example))


def test_both_clients_have_the_same_methods():
    def signatures(kind):
        public = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
        functions = {name: getattr(member, "fget", member) for name, member in public.items()}
        return {name: list(inspect.signature(function).parameters) for name, function in functions.items()}

    assert signatures(Client) == signatures(AsyncClient)


def test_what_counts_as_a_tensor(client):
    class HasArray:
        def __array__(self, dtype=None, copy=None):
            return MATRIX

    class HasDlpack:
        __dlpack__, __dlpack_device__ = MATRIX.__dlpack__, MATRIX.__dlpack_device__

    for x in (
        HasArray(),
        HasDlpack(),
        MATRIX.tolist(),
        MATRIX.astype(">f4"),
        np.asfortranarray(MATRIX),
        MATRIX.astype(bfloat16),
    ):
        assert client.sum(x, dims=np.int64(1)).tolist() == [3, 7]
    assert client.gather(MATRIX, []).shape == (0, 2)
    assert client.scatter_nd_add(MATRIX, [[0, 0]], [1]).dtype == np.float32
    assert client.argmax(MATRIX, output_dtype=np.int32).dtype == np.int32


def test_numbers(client):
    tenth = np.float32([0.1])
    assert client.equal(tenth, 0.1)
    assert not client.equal(tenth, np.float64(0.1))
    assert client.less(tenth, float("inf"))
    assert client.equal(np.complex64([1j]), 1j)


def test_keywords(client):
    assert client.less(input=1, other=2, name="ignored")
    for bad in ({"axes": 0}, {"other": 1}, {"input": 1}):
        with pytest.raises(TypeError):
            client.sum(MATRIX, **bad)


def test_in_place_and_out(client):
    x, out = np.int8([1, 2]), np.empty((), np.int64)
    assert client.bitwise_or_(x, 4) is x
    assert client.equal_(x, 5).tolist() == [True, False]
    assert x.tolist() == [5, 6]
    assert client.sum(x, out=out) is out
    assert out == 11
    with pytest.raises(opserve_client.InvalidArgumentError, match="out is float32"):
        client.sum(x, out=np.empty((), np.float32))
    with pytest.raises(opserve_client.InvalidArgumentError, match="do not fit INT8"):
        client.scatter_nd_add_(x, [[0]], [300])


def test_large_tensors_come_back_writable(client):
    x = np.random.default_rng(0).random((4096, 1024), np.float32)
    back = client.gather(x, np.arange(4096)[::-1])
    np.testing.assert_array_equal(back, x[::-1])
    assert back.flags.writeable


def test_models(client):
    assert client.infer("versioned", {"x": MATRIX[0]}, version=2)["y"].tolist() == [2, 4]
    assert list(client.infer("two", {"a": MATRIX[0], "b": MATRIX[1]}, outputs=["less"])) == ["less"]
    assert client.infer("text", {"a": ["é", b"a\0"]})["twice"].tolist() == ["éé".encode(), b"a\0a\0"]
    assert client.model_metadata("versioned")["versions"] == ["1", "2", "10"]
    client.unload_model("triple")
    assert (client.is_ready(), client.is_ready("triple")) == (True, False)
    client.load_model("triple")
    assert "READY" in [row["state"] for row in client.list_models() if row["name"] == "triple"]


@pytest.mark.parametrize(
    ("attempt", "kind", "status", "code", "words"),
    [
        (lambda c: c.sum(MATRIX, dims=[2]), "InvalidArgumentError", 400, "invalid_argument", "dim 2 is outside"),
        (lambda c: c.sum([1j], backend="ort-cpu"), "UnsupportedError", 400, "unsupported", "COMPLEX128"),
        (lambda c: c.infer("no such?model", {}), "NotFoundError", 404, "not_found", "'no such?model'"),
        (lambda c: c.segment_sum([1], [2**40]), "TooLargeError", 413, "too_large", "the limit is"),
    ],
)
def test_errors_carry_the_servers_words(client, attempt, kind, status, code, words):
    with pytest.raises(opserve_client.OpserveError) as caught:
        attempt(client)
    assert (type(caught.value).__name__, caught.value.status, caught.value.code) == (kind, status, code)
    assert words in str(caught.value)


def test_threads_share_a_client(server):
    with Client(server.address) as client, ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda n: int(client.sum(np.ones(n, np.int8))), range(400))) == list(range(400))


def test_async_calls_overlap(server):
    async def many():
        async with AsyncClient(server.url, max_connections=4) as client:
            return await asyncio.gather(*(client.sum([n, 1]) for n in range(50)))

    assert asyncio.run(many()) == list(range(1, 51))


def test_a_silent_server_times_out(make_client):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = make_client(f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(opserve_client.DeadlineError) as caught:
            client.sum(np.zeros(1 << 24), timeout=0.2)
    assert (caught.value.status, caught.value.code) == (None, "timeout")


def test_cancelling_closes_the_connection():
    closed = threading.Event()

    async def cancel(silent):
        async with AsyncClient(f"127.0.0.1:{silent.getsockname()[1]}") as client:
            call = asyncio.create_task(client.sum(1))
            connection, _ = await asyncio.to_thread(silent.accept)
            with connection:
                await asyncio.to_thread(connection.recv, 1)
                call.cancel()
                connection.settimeout(30)
                while await asyncio.to_thread(connection.recv, 4096):
                    pass
                closed.set()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(cancel(silent))
    assert closed.is_set()


@pytest.mark.thorough
def test_a_client_outlives_its_server(make_client):
    with InProcess(max_request_bytes=1000) as first:
        client = make_client(first.url, retries=0)
        with pytest.raises(opserve_client.TooLargeError):
            client.sum(np.zeros(1 << 23))
        assert client.sum([1, 2]) == 3
    with Server("--port", first.port):
        assert client.sum([1, 2]) == 3
    assert not client.is_ready()
    with pytest.raises(opserve_client.TransportError):
        client.sum([1, 2])
