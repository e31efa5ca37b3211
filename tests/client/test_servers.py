"""A handle belongs to one server."""

import asyncio
import contextlib
import select
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest

from opserve_client import AsyncClient, Client, DeadlineError, InvalidArgumentError, TransportError, save_pipeline
from opserve_client._transport import Transport
from tests.support.server import Server

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MISUSES = {
    "written": lambda client, a, b: client.scatter_nd_add_(b, [[0]], [1]),
    "alias": lambda client, a, b: client.add(a, other=b),
    "parameter": lambda client, a, b: client.top_k(a, k=b),
    "out": lambda client, a, b: client.add(a, 1, out=b),
    "fetch": lambda client, a, b: client.fetch(a, b),
    "infer": lambda client, a, b: client.infer("double", {"x": b}),
    "infer an expression": lambda client, a, b: client.infer("double", {"x": b * 2}),
    "lazy_infer": lambda client, a, b: client.lazy_infer("double", {"x": b})["y"].numpy(),
    "model's output": lambda client, a, b: (client.lazy_infer("double", {"x": [1.0]})["y"] + b).numpy(),
    "operator": lambda client, a, b: (a + b).numpy(),
    "method's parameter": lambda client, a, b: a.top_k(k=b.sum())["values"].numpy(),
    "method's out": lambda client, a, b: a.add(1, out=b),
    "their model": lambda client, a, b: client.sum(a + b._client.lazy_infer("double", {"x": a})["y"]),
    "deep": lambda client, a, b: client.sum(-(client.lazy([1]) + (b * 2).sum())),
}


@contextlib.contextmanager
def listening(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as listener:
        listener.daemon_threads, listener.url = True, f"127.0.0.1:{listener.server_address[1]}"
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield listener
        finally:
            listener.shutdown()


class Relay(socketserver.BaseRequestHandler):
    """Copies bytes both ways between a client and the port `self.server.target`."""

    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            peers = {self.request: upstream, upstream: self.request}
            while data := (source := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)


class Metadata(BaseHTTPRequestHandler):
    """Answers each GET with the next of `self.server.bodies`."""

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + self.server.bodies.pop(0))


def model_output(url):
    """Return a handle that belongs to the server at `url`, without sending anything."""
    return Client(url).lazy_infer("double", {"x": np.float32([1])})["y"]


@pytest.fixture
def relay(server):
    with listening(Relay) as listener:
        listener.target = server.port
        yield listener


@pytest.fixture
def sent(monkeypatch):
    """The paths of the requests that any client sends."""
    paths, send = [], Transport.send
    monkeypatch.setattr(Transport, "send", lambda *arguments: paths.append(arguments[1].path) or send(*arguments))
    return paths


@pytest.fixture(scope="module")
def other():
    with Server() as running:
        yield running


@pytest.fixture
def pair(client, make_client, other, name):
    return client.put(name, np.float32([1])), make_client(other.url).put(name, np.float32([2]))


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_another_servers_handle_is_refused(client, server, other, name, pair, done, misuse):
    with pytest.raises(InvalidArgumentError, match=f"another server, {other.url}"):
        done(misuse(client, *pair))
    assert (server.fetch(name), other.fetch(name)) == (1, 2)


def test_a_saved_pipeline_is_for_one_server(pair, tmp_path):
    with pytest.raises(InvalidArgumentError, match="another server"):
        save_pipeline(tmp_path / "p.json", {"a": pair[0] + 1, "b": pair[1] + 1})


def test_local_values_belong_to_no_server(client, make_client, other, name, pair, done, tmp_path):
    local, theirs = client.lazy(np.float32([10])), pair[1]
    assert done((local + theirs).numpy()) == done((theirs + local).numpy()) == 12
    assert make_client(other.url).sum(local * 2) == 20
    assert done(local.add(1, out=theirs)) is theirs
    assert other.fetch(name) == 11
    save_pipeline(tmp_path / "p.json", {"out": client.placeholder("p", "FP32", [1]) + theirs})
    assert f"@{name}" in (tmp_path / "p.json").read_text()


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize("spelling", ["127.0.0.1:{}", "http://localhost:{}/", "HTTP://LocalHost:{}", "127.0.0.1:{1}"])
def test_clients_of_one_server_share_handles(client, server, relay, name, done, tmp_path, kind, spelling):
    second = kind(spelling.format(server.port, relay.server_address[1]))
    a, b = client.put(name, np.float32([1])), done(second.tensor(name))
    assert client.scatter_nd_add_(b, [[0]], [1]) is b
    assert done((a + b).numpy()) == done((b + a).numpy()) == 4
    local = client.lazy(np.float32([1]))
    assert type(local + b) is type(local)
    assert done((local + b).numpy()) == 3
    save_pipeline(tmp_path / "p.json", {"out": a + b})
    done(second.close())


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ("http://a.test", "A.test:80/", True),
        ("https://a.test:443/x", "https://a.test/x/", True),
        ("a.test", "b.test", False),
        ("a.test/x", "a.test/y", False),
        ("a.test", "a.test:81", False),
        ("http://a.test", "https://a.test", False),
    ],
)
def test_which_urls_are_equal(sent, first, second, equal):
    a, b = model_output(first), model_output(second)
    assert (a + b)._client is a._client
    assert (a._client._transport.address == b._client._transport.address) == equal
    assert not sent


def test_only_a_second_url_costs_requests(client, server, relay, sent):
    assert client.sum(model_output(f"{server.url}/") + model_output(server.address)) == 4
    assert sent == ["/v2/pipeline"]
    assert client.sum(model_output(relay.url) + model_output(relay.url)) == 4
    assert sent[1:] == ["/v2", "/v2", "/v2/pipeline"]


@pytest.mark.thorough
def test_no_verdict_outlives_a_restart(client, make_client, server, relay, name):
    with Server() as first:
        relay.target, direct = first.port, make_client(first.url)
        handle = make_client(relay.url).put(name, np.float32([1]))
        assert direct.sum(handle) == 1
        with pytest.raises(InvalidArgumentError, match="another server"):
            client.sum(handle)
    with Server("--port", first.port) as second:
        second.put(name, np.float32([2]))
        assert direct.sum(handle) == 2
        relay.target = server.port
        handle._client._transport.close()
        server.put(name, np.float32([3]))
        assert client.sum(handle) == 3
        with pytest.raises(InvalidArgumentError, match="another server"):
            direct.sum(handle)


def test_a_restart_between_the_two_requests(tmp_path):
    with listening(Metadata) as ours, listening(Metadata) as theirs:
        ours.bodies = theirs.bodies = [b'{"instance": "old"}', b'{"instance": "new"}', b'{"instance": "new"}']
        save_pipeline(tmp_path / "p.json", {"out": model_output(ours.url) + model_output(theirs.url)})
        assert not ours.bodies


@pytest.mark.parametrize("body", [b"{}", b"<html>"])
def test_a_reply_that_is_not_opserves_is_a_transport_error(client, body):
    with listening(Metadata) as foreign:
        foreign.bodies = [body]
        with pytest.raises(TransportError, match="not one of opserve's"):
            client.sum(model_output(foreign.url))


def test_nothing_runs_if_a_server_cannot_be_asked(make_client, server, sent):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(TransportError, match=url):
            make_client(server.url, retries=0).sum(model_output(url))
    assert set(sent) == {"/v2"}


def test_asking_keeps_the_calls_timeout(client):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(DeadlineError, match=r"within 0\.3 s"):
        client.sum(model_output(f"127.0.0.1:{silent.getsockname()[1]}"), timeout=0.3)


def test_asking_leaves_the_loop_free(server):
    async def answer_from_the_loop(silent):
        async with AsyncClient(server.url, timeout=30) as client:
            call = asyncio.create_task(client.sum(model_output(f"127.0.0.1:{silent.getsockname()[1]}")))
            with (await asyncio.to_thread(silent.accept))[0] as link:
                await asyncio.to_thread(link.recv, 1 << 16)
                link.sendall(b'HTTP/1.0 200 OK\r\ncontent-length: 21\r\n\r\n{"instance": "other"}')
                await call

    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InvalidArgumentError, match="another server"):
        asyncio.run(answer_from_the_loop(silent))
