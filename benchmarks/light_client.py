"""A minimal HTTP client, so that what is timed is the server."""

import itertools
import re
import selectors
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_client._calls import inference
from opserve_client._wire.tensors import Array, Buffer

_LENGTH = re.compile(rb"\ncontent-length: (\d+)\r\n")
_BLANK_ID = "?" * 16
_ids = itertools.count()


class Message:
    """A request's bytes. If it has a protocol `id`, that is new each time that it is sent."""

    def __init__(self, path: str, parts: Sequence[Buffer] = (), headers: Mapping[str, object] = {}) -> None:
        headers = {**headers, "content-length": sum(map(len, parts))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._bytes = bytearray().join([f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{lines}\r\n".encode(), *parts])
        self._id_at = self._bytes.find(_BLANK_ID.encode(), 0, 1 << 12)

    def fresh(self) -> bytearray:
        if self._id_at >= 0:
            self._bytes[self._id_at : self._id_at + len(_BLANK_ID)] = b"%016x" % next(_ids)
        return self._bytes


def infer_message(path: str, inputs: Mapping[str, Array], **parameters: Any) -> Message:
    built = inference(path, inputs, parameters, id=_BLANK_ID)
    return Message(built.path, built.parts, built.headers)


def op_message(op: str, inputs: Mapping[str, Array], **parameters: Any) -> Message:
    return infer_message(f"/v2/ops/{op}", inputs, **parameters)


class Connection:
    def __init__(self, port: int, reply_bytes: int = 1 << 25) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = np.empty(reply_bytes, np.uint8).data

    def read_reply(self) -> memoryview:
        got = self.socket.recv_into(self._buffer, 1 << 12)
        head = bytes(self._buffer[:got]).partition(b"\r\n\r\n")[0] + b"\r\n\r\n"
        length = _LENGTH.search(head)
        assert head.startswith(b"HTTP/1.1 200"), head
        assert length
        end = len(head) + int(length[1])
        while got < end:
            got += self.socket.recv_into(self._buffer[got:end])
        return self._buffer[len(head) : end]

    def exchange(self, message: Message) -> memoryview:
        self.socket.sendall(message.fresh())
        return self.read_reply()


def requests_per_second(port: int, message: Message, connections: int, seconds: float) -> float:
    """Each connection sends its next request as soon as it has the last one's reply."""
    with selectors.DefaultSelector() as selector:
        opened = [Connection(port, 1 << 12) for _ in range(connections)]
        for connection in opened:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            connection.socket.sendall(message.fresh())
        done, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for key, _ in selector.select(1):
                key.data.read_reply()
                key.data.socket.sendall(message.fresh())
                done += 1
    for connection in opened:
        connection.socket.close()
    return done / elapsed
