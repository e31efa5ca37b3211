"""SIGTERM, alone and behind a proxy."""

import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from examples.local_server import free_port
from opserve_client import Client
from tests.support import models
from tests.support.server import Server, head, npy, read_reply, wait_until
from tools.generate import ROOT

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


def test_it_turns_not_ready_and_finishes_what_it_accepted(busy_server, tmp_path):
    body = npy(np.arange(10**6))
    with busy_server("--data", tmp_path / "data", "--drain-seconds", 100) as server, server.socket() as idle:
        working = server.occupy(server.workers + 1)
        with server.socket(head("PUT", "/v2/tensors/t", content_length=len(body)) + body[:99_999]) as upload:
            server.wait_for("requests_in_flight", len(working) + 1)
            server.process.terminate()
            wait_until(lambda: server.get("/v2/health/ready").status == 503)
            assert server.get("/v2/health/live").status == 200
            assert server.op("sum", x=1).is_error(503, "overloaded", "stopping")
            server.release()
            assert {read_reply(link).status for link in working} == {200}
            upload.sendall(body[99_999:])
            assert read_reply(upload).version == 1
        assert server.process.wait(60) == 0
        assert idle.recv(1) == b""
        assert "dropped" not in server.log
    with Server("--data", tmp_path / "data") as server:
        assert server.fetch("t")[-1] == 10**6 - 1


def test_a_reply_under_way_is_sent_whole():
    with (
        Server() as server,
        server.socket(head("POST", "/v2/ops/full?shape=9000000&value=1&binary_data_output=1")) as link,
    ):
        link.recv(1, socket.MSG_PEEK)
        server.process.terminate()
        wait_until(lambda: server.get("/v2/health/ready").status == 503)
        assert read_reply(link).out.sum() == 9_000_000
        assert server.process.wait(60) == 0


def test_it_waits_no_longer_than_it_was_told(busy_server):
    with busy_server("--drain-seconds", 0.5) as server:
        server.occupy(1)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "1 requests are dropped" in server.log


@contextmanager
def nginx(folder, ports):
    """It runs the shipped file. Gives its URL."""
    site, front = (ROOT / "docker/nginx.conf").read_text(), free_port()
    for shipped, port in zip((8000, 8001, 8002), (front, *ports), strict=True):
        site = site.replace(f":{shipped};", f":{port};").replace(f":{shipped} ", f":{port} ")
    paths = "".join(f"{use}_temp_path {folder};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = folder / "nginx.conf"
    config.write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths} {site} }}"
    )
    with subprocess.Popen([NGINX, "-e", folder / "errors", "-c", config]) as process:
        try:
            yield f"http://127.0.0.1:{front}"
        finally:
            process.terminate()


@pytest.mark.skipif(not NGINX, reason="needs nginx")
@pytest.mark.parametrize("how", ["terminate", "kill"])
@pytest.mark.thorough
def test_a_caller_sees_no_failure_while_one_of_two_replicas_restarts(tmp_path, how):
    models.scale(tmp_path / "models" / "double.onnx", 2)
    np.save(tmp_path / "models" / "table.npy", np.arange(100.0))
    flags, key, done = (
        ("--models", tmp_path / "models", "--read-key", "a-key"),
        {"Authorization": "Bearer a-key"},
        threading.Event(),
    )

    def load(size):
        x, calls = np.ones(size, np.float32), 0
        while not done.wait(0.005):
            assert client.sum(x) == size
            assert client.infer("double", {"x": x})["y"].sum() == 2 * size
            assert client.tensor("table").gather([calls % 100]).numpy() == calls % 100
            calls += 1

    def wait_until_it_serves(replica):
        wait_until(
            lambda: (
                any(c.done() for c in callers) or replica.metrics().get(("request_seconds_count", "op", "sum"), 0) > 10
            )
        )

    with (
        Server(*flags, headers=key) as steady,
        Server(*flags, headers=key) as restarted,
        nginx(tmp_path, (steady.port, restarted.port)) as url,
        Client(url, api_key="a-key") as client,
        ThreadPoolExecutor() as threads,
    ):
        wait_until(client.is_ready)
        callers = [threads.submit(load, size) for size in (3, 1000, 100_000, 2_000_000)]
        try:
            wait_until_it_serves(restarted)
            getattr(restarted.process, how)()
            assert restarted.process.wait(60) == (0 if how == "terminate" else -9)
            with Server(*flags, "--port", restarted.port, headers=key) as successor:
                wait_until_it_serves(successor)
        finally:
            done.set()
        for caller in callers:
            caller.result()
