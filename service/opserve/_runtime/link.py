"""HTTP connections to another opserve process: a shard or a worker. Only what opserve sends is understood."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opserve._runtime.record import RequestRecord
from opserve_client._wire.messages import HEADER_LENGTH
from opserve_client._wire.tensors import Buffer

_CONNECT_SECONDS = 2
_MAX_IDLE = 256
_READ_BYTES = 1 << 18
# With these, the system ends a connection to a silent machine within about ten seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}


class Message(NamedTuple):
    method: str
    path: str
    parts: Sequence[Buffer] = ()
    headers: Mapping[str, object] = {}
    is_monitoring: bool = False  # The metrics of traffic leave it out, so that reading them does not change them.


class Head(NamedTuple):
    status: int
    headers: dict[str, str]

    @property
    def length(self) -> int:
        return int(self.headers["content-length"])

    @property
    def header_length(self) -> int | None:
        return int(self.headers[HEADER_LENGTH]) if HEADER_LENGTH in self.headers else None


class Link:
    """One connection. Every failure is an OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._is_last = False

    @property
    def is_open(self) -> bool:
        return not (self._is_last or self._reader.at_eof() or self._writer.is_closing())

    def _put(self, parts: Sequence[Buffer]) -> None:
        if self._writer.is_closing():
            raise ConnectionError("the connection was closed")
        self._writer.writelines(parts)

    async def send(self, parts: Sequence[Buffer]) -> Head:
        self._put(parts)
        return await self.read_head()

    async def write(self, parts: Sequence[Buffer]) -> None:
        """Send more of a body, and wait until the peer has taken most of it."""
        self._put(parts)
        await self._writer.drain()

    async def read_head(self) -> Head:
        try:
            text = await self._reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise ConnectionError("the connection ended before a reply") from None
        start, *lines = text[:-4].decode("latin-1").split("\r\n")
        headers = {name: value for name, _, value in (line.partition(": ") for line in lines)}
        if start != "HTTP/1.1 100 Continue" and not (start[9:12].isdecimal() and "content-length" in headers):
            raise ConnectionError("the reply is not one of opserve's")
        self._is_last = headers.get("connection") == "close"
        return Head(int(start[9:12]), headers)

    async def read_some(self, most: int) -> bytes:
        piece = await self._reader.read(min(most, _READ_BYTES))
        if not piece:
            raise ConnectionError("the connection ended within a reply")
        return piece

    async def fill(self, buffer: memoryview) -> memoryview:
        at = 0
        while at < len(buffer):
            piece = await self.read_some(len(buffer) - at)
            buffer[at : at + len(piece)] = piece
            at += len(piece)
        return buffer

    def abort(self) -> None:
        self._writer.transport.abort()


class Links:
    """A pool of connections to one process. Each request gets the `headers`."""

    def __init__(self, host: str, port: int, headers: Mapping[str, object]) -> None:
        self._address = host, port
        self._headers = {"host": "localhost", **headers}
        self._idle: list[Link] = []
        self._open: set[Link] = set()
        self._is_closed = False

    def head_of(self, message: Message, record: RequestRecord) -> bytes:
        headers = {**self._headers, "x-request-id": record.id, **record.trace_headers, **message.headers}
        if "transfer-encoding" not in headers:
            headers.setdefault("content-length", sum(map(len, message.parts)))
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        return f"{message.method} {message.path} HTTP/1.1\r\n{lines}\r\n".encode("latin-1", "replace")

    async def take(self) -> Link:
        while self._idle:
            link = self._idle.pop()
            if link.is_open:
                return link
            self.discard(link)
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(*self._address, limit=_READ_BYTES)
        link = Link(reader, writer)
        self._open.add(link)
        if self._is_closed or not link.is_open:
            self.discard(link)
            raise ConnectionError("the process has ended")
        peer = writer.get_extra_info("socket")
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(lambda name: hasattr(socket, name), _KEEPALIVE):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
        return link

    def give_back(self, link: Link) -> None:
        if link.is_open and len(self._idle) < _MAX_IDLE:
            self._idle.append(link)
        else:
            self.discard(link)

    def discard(self, link: Link) -> None:
        self._open.discard(link)
        link.abort()

    def close(self) -> None:
        """End every connection, and so the wait of each request that has one."""
        self._is_closed = True
        for link in list(self._open):
            self.discard(link)
