"""`timeout` bounds a whole call, also when no single wait is long."""

import contextlib
import socket
import threading
import time

import numpy as np
import pytest

from opserve_client import DeadlineError

OK = b"HTTP/1.1 200 OK\r\n"
STEPS, PAUSE = 1500, 0.02


@contextlib.contextmanager
def slow_server(start, step):
    """It sends `start`, and then takes small steps for 30 s. Its event says that the client hung up before the end."""
    cut_short = threading.Event()

    def serve():
        with listener.accept()[0] as link:
            link.recv(1 << 16)
            link.sendall(start)
            try:
                for _ in range(STEPS):
                    time.sleep(PAUSE)
                    if not step(link):
                        raise ConnectionError
            except ConnectionError:
                cut_short.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", cut_short
        thread.join()


@pytest.mark.parametrize(
    ("start", "drop"),
    [
        (OK + b"content-length: 1000000\r\n\r\n", b"x"),
        (OK + b"x-long: ", b"x"),
        (OK + b"transfer-encoding: chunked\r\n\r\n", b"1\r\nx\r\n"),
        (OK + b"connection: close\r\n\r\n", b"x"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ],
    ids=["body", "headers", "chunked", "until closed", "interim replies"],
)
@pytest.mark.thorough
def test_a_slow_reply(make_client, start, drop):
    with slow_server(start, lambda link: link.send(drop)) as (url, cut_short), pytest.raises(DeadlineError):
        make_client(url, timeout=1).sum(1)
    assert cut_short.is_set()


@pytest.mark.thorough
def test_a_slow_upload(make_client):
    with slow_server(b"", lambda link: link.recv(1 << 16)) as (url, cut_short), pytest.raises(DeadlineError):
        make_client(url, timeout=1).put("x", np.zeros(1 << 24))
    assert cut_short.is_set()


def test_the_two_requests_of_an_inference_share_a_deadline(client, monkeypatch):
    expression, deadlines = client.lazy(np.float32([1])) * 2, []
    transport = expression._client._transport
    send = transport.send

    def slow_send(request, attempt):
        deadlines.append(attempt._deadline)
        time.sleep(0.1)
        return send(request, attempt)

    monkeypatch.setattr(transport, "send", slow_send)
    assert client.infer("double", {"x": expression})["y"] == 4
    assert deadlines[1] <= deadlines[0]
