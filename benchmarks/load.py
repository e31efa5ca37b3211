"""A minimal HTTP client, so that what is timed is the server."""

import re
import selectors
import socket
import time
from collections.abc import Mapping, Sequence

import numpy as np

from opserve_client._wire.tensors import Buffer

_LENGTH = re.compile(rb"\ncontent-length: (\d+)\r\n")


def request(path: str, parts: Sequence[Buffer] = (), headers: Mapping[str, object] = {}) -> bytes:
    lines = "".join(
        f"{name}: {value}\r\n" for name, value in {**headers, "content-length": sum(map(len, parts))}.items()
    )
    return b"".join([f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{lines}\r\n".encode(), *parts])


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

    def exchange(self, message: bytes) -> memoryview:
        self.socket.sendall(message)
        return self.read_reply()


def requests_per_second(port: int, message: bytes, connections: int, seconds: float) -> float:
    """Each connection sends its next request as soon as it has the last one's reply."""
    with selectors.DefaultSelector() as selector:
        opened = [Connection(port, 1 << 12) for _ in range(connections)]
        for connection in opened:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            connection.socket.sendall(message)
        done, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for key, _ in selector.select(1):
                key.data.read_reply()
                key.data.socket.sendall(message)
                done += 1
    for connection in opened:
        connection.socket.close()
    return done / elapsed
