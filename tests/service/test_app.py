"""The app within somebody else's program: mounted, wrapped, under a stock uvicorn and under TestClient."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.testclient import TestClient

import opserve
from examples.local_server import free_port
from opserve_client import Client, NotFoundError
from tests.support import models
from tests.support.server import Caller, InProcess, binary_request, head, npy, read_reply, wait_until
from tests.support.triton import Triton

X = npy(np.float32([1, 2, 3]))
SUM = "/v2/ops/sum"
AS_JSON = {"Accept": "application/json"}


@pytest.fixture
def folder(tmp_path):
    models.scale(tmp_path / "models" / "double.onnx", 2)
    models.counter(tmp_path / "models" / "counter.onnx")
    return tmp_path / "models"


def total(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"]


@contextmanager
def stock_uvicorn(app, **options):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        caller = Caller()
        caller.port = server.servers[0].sockets[0].getsockname()[1]
        yield caller
    finally:
        server.should_exit = True
        thread.join()


def test_the_test_server_gives_a_client(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("OPSERVE_DATA", str(tmp_path / "real"))
    with opserve.testing.serve(models=folder, api_key="k") as client:
        assert client.sum([1, 2]) == 3
        assert client.infer("double", {"x": client.put("t", np.float32([4]))})["y"] == 8
    assert not (tmp_path / "real").exists()
    with pytest.raises(Exception, match="--model-name"), opserve.testing.serve(models=folder, model_name="one"):
        pass


@pytest.mark.parametrize("options", [{"http": "httptools"}, {"http": "h11", "loop": "asyncio"}], ids=str)
def test_mounted_behind_middleware_on_a_stock_uvicorn(folder, tmp_path, options):
    ml = opserve.create_app(models=folder, data=tmp_path / "data")
    app = FastAPI(lifespan=ml.router.lifespan_context)
    app.mount("/ml", ml)
    app.add_middleware(GZipMiddleware)

    @app.middleware("http")
    async def stamp(request, call_next):
        reply = await call_next(request)
        reply.headers["x-seen"] = "yes"
        return reply

    large = np.arange(2_000_000)
    with stock_uvicorn(app, **options) as server, Client(f"{server.url}/ml") as client:
        assert client.infer("double", {"x": np.float32([1, 2])})["y"].tolist() == [2, 4]
        np.testing.assert_array_equal(client.add(large, 1), large + 1)
        np.testing.assert_array_equal(client.put("t", large).numpy(), large)
        with pytest.raises(NotFoundError):
            client.infer("absent", {"x": large})
        assert server.post(f"/ml{SUM}/", iter([X[:9], X[9:]])).out == 6
        assert server.get("/ml/v2").headers["x-seen"] == "yes"
        assert server.get("/ml/v2/nothing").is_error(404, "not_found", "'/v2/nothing'")
        assert server.get("/ml/openapi.json").json["servers"] == [{"url": "/ml"}]
    with stock_uvicorn(app, **options) as server, Client(f"{server.url}/ml") as client:
        assert client.tensor("t").sum().numpy() == large.sum()


def test_on_a_stock_uvicorn_work_stops_with_its_caller_and_a_stall_times_out(folder):
    body, headers = binary_request({"x": np.float32([0]), "steps": np.array([2**60])})
    with stock_uvicorn(opserve.create_app(models=folder, stall_seconds=0.5)) as server:
        with server.socket(head("POST", "/v2/models/counter/infer", content_length=len(body), **headers) + body):
            server.wait_for("requests_in_flight", 1)
        server.wait_for("requests_in_flight", 0)
        with server.socket(head("POST", SUM, content_length=10**7)) as link:
            assert read_reply(link).is_error(408, "timeout", "stalled")
        assert server.metrics()["memory_request_bytes",] == 0


def test_without_data_it_refuses_writes_unless_it_is_ephemeral(folder):
    with TestClient(opserve.create_app(models=folder, no_auth=True)) as client:
        assert total(client.post(SUM, content=X, headers=AS_JSON)) == [6]
        assert client.post("/v2/repository/models/double/load").status_code == 200
        for refused in (
            client.put("/v2/tensors/t", content=X),
            client.post(f"{SUM}?out=@t", content=X),
            client.put("/v2/tables/t", json={"columns": {}}),
        ):
            assert (refused.status_code, "ephemeral=True" in refused.text) == (403, True)
        assert client.get("/v2/tensors").json() == {"tensors": []}


def test_two_apps_share_nothing():
    one, other = (opserve.create_app(no_auth=True, ephemeral=True, threads=count) for count in (1, 2))
    with TestClient(one) as first, TestClient(other) as second:
        assert first.put("/v2/tensors/t", content=X).status_code == 200
        assert total(first.post(f"{SUM}?x=@t")) == [6]
        assert second.post(f"{SUM}?x=@t").status_code == 404
        assert first.get("/v2").json()["instance"] != second.get("/v2").json()["instance"]
        assert 'name="put"' not in second.get("/metrics").text


def test_an_app_that_was_not_started_says_so():
    reply = TestClient(opserve.create_app(no_auth=True)).get("/v2")
    assert (reply.status_code, "lifespan" in reply.json()["error"]) == (503, True)


def test_an_app_changes_nothing_of_the_process(folder, tmp_path):
    code = """
import gc, logging, os, resource, signal, sys, threading, time, threadpoolctl, opserve
from fastapi.testclient import TestClient
import opserve_kernels._ort.runtime, scipy.linalg  # Loading these adds a variable and a BLAS of their own.

def state():
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)]
    blas = sorted(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    logs = [(log.level, list(log.handlers)) for log in (logging.getLogger(), logging.getLogger("opserve"))]
    return handlers, blas, logs, dict(os.environ), resource.getrlimit(resource.RLIMIT_NOFILE), gc.get_freeze_count()

before = state()
with TestClient(opserve.create_app(models=sys.argv[1], data=sys.argv[2], threads=1, no_auth=True)) as client:
    assert client.post("/v2/ops/sum?x=1&out=@t").status_code == 200
    assert state() == before
shared = ("MainThread", "opserve-kernel")
while [thread for thread in threading.enumerate() if thread.name not in shared]:
    time.sleep(0.05)
"""
    subprocess.run([sys.executable, "-c", code, folder, tmp_path / "data"], check=True, timeout=120)


def test_flags_come_from_keywords_and_then_from_variables(monkeypatch):
    monkeypatch.setenv("OPSERVE_MAX_MEMORY_BYTES", "5000000")
    monkeypatch.setenv("OPSERVE_NO_AUTH", "1")
    monkeypatch.setenv("OPSERVE_HTTP_PORT", "not for an app")
    with TestClient(opserve.create_app()) as client:
        assert "opserve_memory_budget_bytes 5e+06" in client.get("/metrics").text
    with TestClient(opserve.create_app(no_auth=False)) as client:
        assert client.get("/v2").status_code == 403


@pytest.mark.parametrize(
    ("flags", "error", "words"),
    [
        ({"modles": "x"}, TypeError, "models"),
        ({"port": 1}, TypeError, "HTTP server"),
        ({"max_connections": 1}, TypeError, "HTTP server"),
        ({"workers": 2}, TypeError, "opserve serve"),
        ({"no_auth": "false"}, TypeError, "True or False"),
        ({"api_key": "k", "authorize": print}, TypeError, "place of the keys"),
        ({"threads": 0}, ValueError, "--threads"),
        ({"models": "/nowhere"}, ValueError, "does not exist"),
        ({"cors_origin": "*"}, ValueError, "needs a key"),
        ({"cors_origin": "*", "authorize": print}, ValueError, "needs a key"),
        ({"cors_origin": ["app.example"]}, ValueError, "no origin"),
        ({"cors_origin": "https://app.example/page"}, ValueError, "no origin"),
        ({"root_path": "/a'b"}, ValueError, "plain path"),
    ],
)
def test_a_flag_that_cannot_be_honoured(flags, error, words):
    with pytest.raises(error, match=words):
        opserve.create_app(**flags)


@pytest.mark.parametrize(
    ("peer", "host", "status"),
    [
        ("127.0.0.1", "localhost", 200),
        ("::ffff:127.0.0.1", "localhost", 200),
        ("192.0.2.7", "localhost", 403),
        ("127.0.0.1", "site.example", 403),
    ],
)
def test_with_no_key_the_peer_and_the_host_must_be_loopback(peer, host, status):
    with TestClient(opserve.create_app(), f"http://{host}", client=(peer, 1)) as client:
        assert client.get("/v2").status_code == status


def by_cookie(request):
    with pytest.raises(RuntimeError):  # A function that blocks must not hold up the event loop.
        asyncio.get_running_loop()
    if request.cookies.get("role") == "banned":
        raise HTTPException(429, "slow down", {"Retry-After": "9"})
    return {"admin": "write", "guest": "read", "odd": True}.get(request.cookies.get("role"))


async def by_cookie_async(request):
    return await asyncio.to_thread(by_cookie, request)


@pytest.mark.parametrize("authorize", [by_cookie, by_cookie_async])
def test_authorize(authorize):
    def put(role, **headers):
        return client.put("/v2/tensors/t", content=X, headers={"Cookie": f"role={role}", **headers})

    app = opserve.create_app(authorize=authorize, ephemeral=True, cors_origin="https://app.example")
    with TestClient(app, "http://any.example") as client:
        assert [put(role).status_code for role in ("nobody", "guest", "odd", "banned")] == [401, 403, 500, 429]
        assert put("banned").headers["retry-after"] == "9"
        assert put("admin", Origin="https://other.example").status_code == 403
        assert client.get("/v2/tensors", headers={"Cookie": "role=guest"}).json() == {"tensors": []}
        assert put("admin", Origin="https://app.example").headers["access-control-allow-credentials"] == "true"
        assert total(client.post(f"{SUM}?x=@t", headers={"Cookie": "role=guest"})) == [6]
        assert client.get("/v2/health/ready").status_code == 200
        assert client.get("/v2/nothing").status_code == 401


def test_authorize_sees_grpc_calls_too():
    caller = Caller()
    caller.port = port = free_port()
    caller.grpc_address = caller.address
    app = opserve.create_app(authorize=lambda request: request.headers.get("x-role"), grpc_port=port)
    with TestClient(app), Triton(caller, "grpc") as client:
        assert client.run("ops.sum", {"x": [1, 2]}, headers={"x-role": "read"}).as_numpy("out") == 3
        with pytest.raises(Exception, match="UNAUTHENTICATED"):
            client.run("ops.sum", {"x": [1, 2]})


def test_a_listed_origin():
    page = {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "empty"}
    asking = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "authorization"}
    body, headers = binary_request({"x": np.ones(2)})
    with InProcess(cors_origin=["HTTPS://App.Example:443/"]) as server:
        reply = server.post(SUM, body, headers | page)
        assert (reply.out, reply.headers["access-control-allow-origin"]) == (2, "https://app.example")
        exposed = reply.headers["access-control-expose-headers"].split(", ")
        assert {"inference-header-content-length", "opserve-backend", "x-request-id"} <= set(exposed)
        assert "access-control-allow-credentials" not in reply.headers
        assert server.get("/v2/nothing", page).headers["access-control-allow-origin"] == "https://app.example"
        assert server.get("/v2", page | {"Host": "site.example"}).is_error(403, "forbidden", "Host")
        assert server.get("/v2", page | {"Origin": "https://other.example"}).is_error(403, "forbidden", "Origin")
    with InProcess(cors_origin="*", api_key="k") as server:
        assert server.send("OPTIONS", "/v2/tensors/t", None, page | asking).status == 200
        assert server.get("/v2", page).status == 401
        assert server.get("/v2", page | {"Authorization": "Bearer k"}).headers["access-control-allow-origin"] == "*"


def test_head_works_wherever_get_does(server, name):
    server.put(name, np.arange(10**6))
    server.send("PUT", f"/v2/tables/{name}", {"columns": {}})
    documented = [path for path, methods in server.get("/openapi.json").json["paths"].items() if "get" in methods]
    for path in [*documented, "/docs", "/openapi.json"]:
        path = path.format(name="double" if "/models/" in path else name, version=1, op="sum")
        with server.socket(head("HEAD", path) + head("GET", path, connection="close")) as link:
            received = b"".join(iter(lambda link=link: link.recv(1 << 20), b""))
        first, second, body = received.split(b"\r\n\r\n", 2)
        assert first[:12] == second[:12], path
        assert b"\r\ndate: " in first
        assert b"content-length: %d\r\n" % len(body) in first + b"\r\n" or path == "/metrics"
    assert server.send("PATCH", f"/v2/tensors/{name}").headers["allow"] == "DELETE, GET, HEAD, PUT"


def test_a_root_path_holds_whether_or_not_the_proxy_strips_it():
    with InProcess(root_path="ml/") as server:
        assert [server.post(prefix + SUM, X).out for prefix in ("", "/ml")] == [6, 6]
        assert server.get("/openapi.json").json["servers"] == [{"url": "/ml"}]


def test_the_docs_open_on_a_server_with_keys():
    with InProcess(api_key="k") as server:
        assert server.get("/docs").status == 200
        document = server.get("/openapi.json").json
    assert document["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    for path, methods in document["paths"].items():
        for operation in methods.values():
            assert ("security" in operation) != path.startswith("/v2/health/"), path


def test_no_two_operations_share_a_name_once_underscores_are_dropped(server):
    paths = server.get("/openapi.json").json["paths"]
    names = [each["operationId"].replace("_", "").lower() for methods in paths.values() for each in methods.values()]
    assert len(names) == len(set(names)) > 100


def test_replies_fit_their_documented_types(server, name):
    routes = {route.path: route for route in opserve.create_app().routes if "GET" in route.methods}
    server.put(name, np.arange(3))
    server.send("PUT", f"/v2/tables/{name}", {"columns": {"v": {"datatype": "FP32", "shape": [2]}}})
    server.infer("double", x=np.float32([1]))
    checked = 0
    for path, route in routes.items():
        filled = path.format(name="double" if "/models/" in path else name, version=1, op="top_k")
        reply = server.get(filled, AS_JSON)
        if route.response_model is not None and reply.status == 200:
            extra = None if path.endswith("/config") else "forbid"
            route.response_model.model_validate(json.loads(reply.body), strict=True, extra=extra)
            checked += 1
    assert checked > 20


def test_a_connection_idles_for_as_long_as_it_was_told():
    with InProcess(keep_alive_seconds=1, stall_seconds=0.1) as server, server.socket(head("GET", "/v2")) as link:
        assert read_reply(link).status == 200
        time.sleep(0.4)
        link.sendall(head("GET", "/v2"))
        assert read_reply(link).status == 200
        assert link.recv(1) == b""
