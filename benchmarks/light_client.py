"""A minimal HTTP client, so that what is timed is the server."""

import itertools
import random
import re
import selectors
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_client._calls import inference
from opserve_client._wire.tensors import Array, Buffer

_LENGTH = re.compile(rb"\ncontent-length: (\d+)\r\n")
_BLANK_ID = "?" * 16


class Message:
    """A request's bytes. Its protocol `id` and its Idempotency-Key, if any, are new each time that it is sent."""

    def __init__(self, path: str, parts: Sequence[Buffer] = (), headers: Mapping[str, object] = {}) -> None:
        headers = {**headers, "content-length": sum(map(len, parts))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._bytes = bytearray().join([f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{lines}\r\n".encode(), *parts])
        self._blanks = [found.span() for found in re.finditer(re.escape(_BLANK_ID.encode()), self._bytes[: 1 << 12])]

    def fresh(self) -> bytearray:
        for start, stop in self._blanks:
            self._bytes[start:stop] = b"%016x" % random.getrandbits(64)
        return self._bytes


def infer_message(path: str, inputs: Mapping[str, Array], is_keyed: bool = False, **parameters: Any) -> Message:
    members = {"pipeline": parameters.pop("pipeline")} if "pipeline" in parameters else {}
    built = inference(path, inputs, parameters, id=_BLANK_ID, **members)
    return Message(built.path, built.parts, {**built.headers, **({"idempotency-key": _BLANK_ID} if is_keyed else {})})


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


def requests_per_second(
    port: int, messages: Sequence[Message], connections: int, seconds: float, stop: threading.Event | None = None
) -> float:
    """Each connection sends the next of the messages as soon as it has a reply. It waits for the last replies too."""
    done = 0
    coming = itertools.cycle(messages)
    with selectors.DefaultSelector() as selector:
        opened = [Connection(port, 1 << 21) for _ in range(connections)]
        started = time.perf_counter()
        for connection in opened:
            selector.register(connection.socket, selectors.EVENT_READ, connection)
            connection.socket.sendall(next(coming).fresh())
        while connections:
            is_over = time.perf_counter() > started + seconds or (stop is not None and stop.is_set())
            for key, _ in selector.select():
                key.data.read_reply()
                done += 1
                if is_over:
                    connections -= 1
                else:
                    key.data.socket.sendall(next(coming).fresh())
        elapsed = time.perf_counter() - started
    for connection in opened:
        connection.socket.close()
    return done / elapsed
