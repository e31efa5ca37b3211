"""A handle belongs to one server."""

import socket

import numpy as np
import pytest

from opserve_client import AsyncClient, Client, InvalidArgumentError, _addresses, save_pipeline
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
    "lazy_infer": lambda client, a, b: client.lazy_infer("double", {"x": b}),
    "model's output": lambda client, a, b: client.lazy_infer("double", {"x": [1.0]})["y"] + b,
    "operator": lambda client, a, b: a + b,
    "method's parameter": lambda client, a, b: a.top_k(k=b.sum()),
    "method's out": lambda client, a, b: a.add(1, out=b),
    "deep": lambda client, a, b: client.sum(-(client.lazy([1]) + (b * 2).sum())),
}


@pytest.fixture(scope="module")
def other():
    with Server() as running:
        yield running


@pytest.fixture
def pair(client, make_client, other, name):
    return client.put(name, np.float32([1])), make_client(other.url).put(name, np.float32([2]))


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_another_servers_handle_is_refused(client, server, other, name, pair, misuse):
    with pytest.raises(InvalidArgumentError, match=f"another server, {other.url}"):
        misuse(client, *pair)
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
@pytest.mark.parametrize("spelling", ["127.0.0.1:{}", "http://localhost:{}/", "HTTP://LocalHost:{}"])
def test_clients_of_one_server_share_handles(client, server, name, done, kind, spelling):
    second = kind(spelling.format(server.port))
    a, b = client.put(name, np.float32([1])), done(second.tensor(name))
    assert client.scatter_nd_add_(b, [[0]], [1]) is b
    assert done((a + b).numpy()) == done((b + a).numpy()) == 4
    done(second.close())


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ("http://a.test", "A.test:80/", "same"),
        ("https://a.test:443/x", "https://a.test/x/", "same"),
        ("a.test", "192.0.2.1", "same"),
        ("a", "a.test", "same"),
        ("0.0.0.0", "127.0.0.1", "same"),
        ("a.test", "alias.test", "unsure"),
        ("a.test", "b.test", "different"),
        ("a.test/x", "a.test/y", "different"),
        ("a.test", "a.test:81", "different"),
    ],
)
def test_which_urls_are_one_server(monkeypatch, first, second, verdict):
    hosts = {"a": "192.0.2.1", "a.test": "192.0.2.1", "alias.test": "192.0.2.1", "b.test": "192.0.2.2"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [(0, 0, 0, "", (hosts.get(host, host), 0))])
    monkeypatch.setattr(_addresses, "_is_local", lambda ip: False)
    a, b = (Client(url).lazy_infer("m", {})["y"] for url in (first, second))
    if verdict == "same":
        assert (a + b)._client is a._client
    else:
        with pytest.warns(match="same server") if verdict == "unsure" else pytest.raises(InvalidArgumentError):
            a + b
