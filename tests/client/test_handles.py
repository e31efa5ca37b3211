"""Resident tensors through the SDK."""

import socket
import threading

import numpy as np
import pytest

from opserve_client import ConflictError, NotFoundError, is_tensor

MATRIX = np.float32([[1, 2], [3, 4]])


def test_a_handles_life(client, done, name):
    table = client.put(name, MATRIX)
    first = table.version
    assert (is_tensor(table), is_tensor(MATRIX), table.shape, table.datatype) == (True, False, (2, 2), "FP32")
    assert client.scatter_nd_add_(table, [[0]], [[10, 10]], if_version=first) is table
    assert client.gather(table, [0]).tolist() == [[11, 12]]
    with pytest.raises(ConflictError):
        client.put(name, MATRIX, if_version=first)
    other = client.tensor(name)
    assert (other.version, table.version) == (first + 1, first + 1)
    client.less_(table, 4)
    assert (table.datatype, other.datatype) == ("BOOL", "FP32")
    assert done(other.numpy()).tolist() == [[False, False], [True, False]]
    assert (other.datatype, other.version) == ("BOOL", first + 2)
    assert name in [tensor["name"] for tensor in client.list_tensors()]
    done(table.delete())
    with pytest.raises(NotFoundError):
        client.tensor(name)


def test_out_and_models(client, name):
    table = client.full(shape=[2, 3], value=1, datatype="FP32", out=name)
    assert client.sum(table, dims=[1], out=table).shape == (2,)
    assert client.infer("double", {"x": table})["y"].tolist() == [6, 6]
    assert client.sum(table, out=table).shape == ()


def test_a_handle_is_never_fetched_by_accident(client, name):
    table = client.put(name, MATRIX)
    for accident in (np.asarray, np.sin, lambda handle: np.stack([handle, handle])):
        with pytest.raises(TypeError):
            accident(table)


def test_a_write_whose_reply_is_lost_is_applied_once(make_client, server, name):
    server.put(name, np.zeros(1))
    replies_lost = []

    def relay(listener):
        """Pass requests on, but drop the first two replies to a write."""
        for _ in range(4):
            caller, _ = listener.accept()
            with caller, caller.makefile("rb") as stream:
                method, path, _ = stream.readline().decode().split()
                headers = dict(line.decode().strip().split(": ") for line in iter(stream.readline, b"\r\n"))
                reply = server.send(method, path, stream.read(int(headers["content-length"])), headers)
                if method == "POST" and len(replies_lost) < 2:
                    replies_lost.append(reply.version)
                else:
                    caller.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + reply.body)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        client = make_client(f"127.0.0.1:{listener.getsockname()[1]}")
        table = client.scatter_nd_add_(client.tensor(name), [[0]], [1])
    assert replies_lost == [table.version] * 2
    assert server.fetch(name).tolist() == [1]
