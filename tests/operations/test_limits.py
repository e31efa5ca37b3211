"""Each stated limit, and peers that are slow, gone or odd."""

import json
import os
import socket
import sys
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tests.support.server import HEADER_LENGTH, Server, head, json_tensor, npy, read_reply, wait_until

X = npy(np.float32([1, 2, 3]))


@pytest.fixture(scope="module")
def impatient():
    with Server("--stall-seconds", 1, "--max-request-bytes", 20_000_000) as server:
        yield server


def test_a_long_json_header_is_refused_before_the_body(server):
    with server.socket(head("POST", "/v2/ops/sum", content_length=2**29, **{HEADER_LENGTH: 2**28 + 1})) as link:
        assert read_reply(link).is_error(413, "too_large", "268435456")


@pytest.mark.parametrize("depth", [70, 900, 100_000])
def test_deep_json(server, depth):
    body = '{"parameters": {"headers": %s}}' % ("[" * depth + "]" * depth)
    assert server.post("/v2/ops/sum", body).is_invalid("64 levels")


def test_the_highest_rank_may_be_nested(server):
    x = np.ones((1,) * 32)
    assert server.post("/v2/ops/sum", {"inputs": [json_tensor("x", x.tolist())]}).out == 1


def test_too_many_tensors(server):
    inputs = [json_tensor(f"x{n}", 1) for n in range(4097)]
    assert server.post("/v2/ops/sum", {"inputs": inputs}).is_error(413, "too_large", "4096")
    part = b'--b\r\nContent-Disposition: form-data; name="dims"\r\n\r\n0\r\n'
    assert server.post("/v2/ops/sum", part * 4097 + b"--b--").is_error(413, "too_large", "4096")


def test_long_headers_and_trailers(server):
    assert server.post("/v2/ops/sum", X, {"Cookie": "c" * 60_000}).out == 6
    assert server.post("/v2/ops/sum", X, {"Cookie": "c" * 5_000_000}).is_error(413, "too_large", "65536")
    with server.socket(
        head("POST", "/v2/ops/sum", transfer_encoding="chunked") + b"0\r\n" + b"a: b\r\n" * 99_999
    ) as link:
        assert read_reply(link).is_error(413, "too_large", "65536")


@pytest.mark.parametrize(
    "sent",
    [
        b"hello\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        head("CONNECT", "localhost:1"),
        head("GET", "/v2/é"),
        head("POST", "/v2/ops/sum", content_length=-1),
        head("POST", "/v2/ops/sum", content_length=1, transfer_encoding="chunked"),
        head("POST", "/v2/ops/sum", transfer_encoding="chunked") + b"zz\r\n",
    ],
)
def test_what_is_not_http(server, sent):
    with server.socket(sent) as link:
        assert read_reply(link).is_invalid()


@pytest.mark.parametrize("count", [3, 1_000_000])
def test_an_offer_to_upgrade_is_ignored(server, count):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert server.post("/v2/ops/sum", npy(np.ones(count, np.float32)), headers).out == count


def test_a_head_request_gets_no_body(server):
    with server.socket(head("HEAD", "/v2/pipeline") + head("GET", "/v2", connection="close")) as link:
        first, second, _ = b"".join(iter(lambda: link.recv(9999), b"")).split(b"\r\n\r\n")
    assert (first[:12], second[:12]) == (b"HTTP/1.1 405", b"HTTP/1.1 200")


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_client_that_sends_everything_first_still_reads_its_refusal(server, connection):
    reply = server.post("/v2/ops/nothing", bytes(40_000_000), {"Connection": connection})
    assert reply.is_error(404, "not_found")


def test_a_refusal_instead_of_100_continue_ends_the_connection(impatient):
    with impatient.socket(head("POST", "/v2/ops/sum", content_length=10**9, expect="100-continue")) as link:
        reply = read_reply(link)
    assert (reply.status, reply.headers["connection"]) == (413, "close")


@pytest.mark.parametrize(
    "sent",
    [
        b"POST /v2/ops/sum HTTP/1.1\r\nhost: local",
        head("POST", "/v2/ops/sum", content_length=10**7),
        head("PUT", "/v2/tensors/t", content_length=10**7) + bytes(10**6),
        head("POST", "/v2/ops/sum", transfer_encoding="chunked") + b"5\r\nab",
    ],
    ids=["headers", "no body", "some body", "chunks"],
)
@pytest.mark.thorough
def test_a_stalled_upload_times_out(impatient, sent):
    with impatient.socket(sent) as link:
        assert read_reply(link).is_error(408, "timeout", "stalled")
        impatient.wait_for("memory_request_bytes", 0)
        impatient.wait_for("connections", 1)


def test_a_silent_connection_and_a_trickle_time_out(impatient):
    with impatient.socket() as silent, impatient.socket(head("POST", "/v2/ops/sum", content_length=10**7)) as slow:
        slow.settimeout(0.1)
        for _ in range(600):
            with suppress(TimeoutError):
                slow.sendall(b"x")
                if slow.recv(1, socket.MSG_PEEK):
                    break
        assert read_reply(slow).status == 408
        with suppress(ConnectionResetError):
            assert silent.recv(1) == b""


@pytest.mark.thorough
def test_a_slow_upload_and_an_idle_connection_do_not(impatient):
    body = npy(np.ones(200_000, np.float32))
    with impatient.socket(head("POST", "/v2/ops/sum", content_length=len(body))) as link:
        for at in range(0, len(body), 20_000):
            link.sendall(body[at : at + 20_000])
            time.sleep(0.06)
        assert read_reply(link).out == 200_000
        time.sleep(2)
        link.sendall(head("GET", "/v2"))
        assert read_reply(link).status == 200


@pytest.mark.parametrize("path", ["/v2/ops/add?x=@wide&y=1&binary_data_output=true", "/v2/tensors/wide"])
@pytest.mark.thorough
def test_a_stalled_reader_times_out(impatient, path):
    assert impatient.op("full", shape=[10**7], value=1, out="@wide").status == 200
    with impatient.socket(head("POST" if "ops" in path else "GET", path)) as link:
        assert link.recv(12) == b"HTTP/1.1 200"
        impatient.wait_for("connections", 1)
        impatient.wait_for("memory_request_bytes", 0)


@pytest.mark.thorough
def test_a_slow_and_steady_reader_does_not(impatient):
    """It takes longer to drain the system's send buffer than a stall may last."""
    assert impatient.op("full", shape=[10**7], value=1, datatype="UINT8", out="@steady").status == 200
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        link.connect(("127.0.0.1", impatient.port))
        link.sendall(head("GET", "/v2/tensors/steady", connection="close"))
        received = 0
        while piece := link.recv(1 << 14):
            received += len(piece)
            time.sleep(0.04 * (received < 1_500_000))
    assert received > 10**7


def test_more_threads_than_cores_do_not_reach_blas(tmp_path):
    report = """
import atexit, pathlib, threadpoolctl, opserve._cli
threads = lambda: max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
atexit.register(lambda: pathlib.Path("blas").write_text(str(threads())))
opserve._cli.main()
"""
    with Server("--threads", 500, command=[sys.executable, "-c", report], cwd=tmp_path) as server:
        assert server.op("matmul", x=np.ones(9), y=np.ones(9)).out == 9
    assert int((tmp_path / "blas").read_text()) <= os.cpu_count()


def test_connections_past_the_limit():
    with Server("--max-connections", 3) as server, ExitStack() as stack:
        first, *_ = [stack.enter_context(server.socket()) for _ in range(3)]
        reply = server.post("/v2/ops/sum", X)
        assert reply.is_error(503, "overloaded", "--max-connections")
        assert (reply.headers["retry-after"], reply.headers["connection"]) == ("1", "close")
        with ExitStack() as flood:
            for _ in range(300):
                flood.enter_context(server.socket())
            assert server.get("/v2/health/ready").status == 200
            assert server.metrics()["connections",] <= 3 + 128
        first.sendall(head("GET", "/v2"))
        assert read_reply(first).status == 200
        first.close()
        wait_until(lambda: server.post("/v2/ops/sum", X).status == 200)


def test_a_full_queue(busy_server):
    with busy_server("--max-queued", 2) as server:
        links = server.occupy(server.workers + 2)
        server.wait_for("requests_queued", 2)
        reply = server.op("is_empty", x=np.zeros(1))
        assert reply.is_error(503, "overloaded", "--max-queued")
        assert reply.headers["retry-after"] == "1"
        with server.socket(head("POST", "/v2/ops/sum", content_length=10**8)) as unsent:
            assert read_reply(unsent).status == 503
        assert [server.get(f"/v2/health/{probe}").status for probe in ("live", "ready")] == [200, 200]
        server.release()
        assert {read_reply(link).status for link in links} == {200}
        assert server.metrics()["phase_seconds_total", "op", "is_empty", "queued"] > 0


@pytest.mark.parametrize("waits_for", ["a worker", "a lock"])
def test_work_that_nobody_wants_any_more_is_dropped(busy_server, waits_for):
    def write(**controls):
        return json.dumps({"parameters": {"shape": [10**6], "value": 1, "out": "@t", **controls}}).encode()

    with busy_server() as server:
        version = server.put("t", np.zeros(7)).version
        held = server.occupy() if waits_for == "a worker" else server.occupy(1, "/v2/ops/is_empty?x=@t")
        time.sleep(0.5)
        gone = server.begin("/v2/ops/full", write())
        server.wait_for("requests_in_flight", len(held) + 1)
        assert read_reply(server.begin("/v2/ops/full", write(timeout=300_000))).is_error(504, "timeout")
        gone.close()
        server.wait_for("requests_in_flight", len(held))
        server.release()
        server.wait_for("requests_in_flight", 0)
        assert server.get("/v2/tensors/t/metadata").json["version"] == version
        assert server.metrics()["errors_total", "op", "full", "disconnected"] == 1
