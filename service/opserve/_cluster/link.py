"""A front's HTTP connections to one life of a shard. The peer is opserve, so only what that sends is understood."""

import asyncio
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opserve._disk.epoch import EPOCH_HEADER
from opserve_client._wire.messages import HEADER_LENGTH
from opserve_client._wire.tensors import Buffer

_CONNECT_SECONDS = 2
_MAX_IDLE = 256
_READ_BYTES = 1 << 18
# With these, the system ends a connection to a silent machine within about ten seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
_LENGTH, _HEADER_LENGTH = (re.compile(rb"\n%s: (\d+)" % name.encode()) for name in ("content-length", HEADER_LENGTH))


class Address(NamedTuple):
    """Where one life of a shard listens, and what it asks of its callers."""

    host: str
    port: int
    epoch: int
    key: str


class Message(NamedTuple):
    method: str
    path: str
    parts: Sequence[Buffer] = ()
    headers: Mapping[str, object] = {}


class Head(NamedTuple):
    status: int
    length: int
    header_length: int | None


class Link:
    """One connection. Every failure is an OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._is_last = reader, writer, False

    @property
    def is_open(self) -> bool:
        return not (self._is_last or self._reader.at_eof() or self._writer.is_closing())

    async def send(self, parts: Sequence[Buffer]) -> Head:
        if not self.is_open:
            raise ConnectionError("the connection was closed")
        self._writer.writelines(parts)
        try:
            head = await self._reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise ConnectionError("the connection ended before a reply") from None
        if not (length := _LENGTH.search(head)):
            raise ConnectionError("the reply is not one of opserve's")
        header_length, self._is_last = _HEADER_LENGTH.search(head), b"connection: close" in head
        return Head(int(head[9:12]), int(length[1]), int(header_length[1]) if header_length else None)

    async def read_some(self, most: int) -> bytes:
        if not (piece := await self._reader.read(min(most, _READ_BYTES))):
            raise ConnectionError("the connection ended within a reply")
        return piece

    async def fill(self, buffer: memoryview) -> memoryview:
        at = 0
        while at < len(buffer):
            piece = await self.read_some(len(buffer) - at)
            buffer[at : (at := at + len(piece))] = piece
        return buffer

    def abort(self) -> None:
        self._writer.transport.abort()


class Links:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._lines = f"host: shard\r\nauthorization: Bearer {address.key}\r\n{EPOCH_HEADER}: {address.epoch}\r\n"
        self._idle: list[Link] = []
        self._open: set[Link] = set()
        self._is_closed = False

    def head_of(self, message: Message, request_id: str) -> bytes:
        lines = "".join([f"{name}: {value}\r\n" for name, value in message.headers.items()])
        lines += f"x-request-id: {request_id}\r\ncontent-length: {sum(map(len, message.parts))}\r\n"
        return f"{message.method} {message.path} HTTP/1.1\r\n{self._lines}{lines}\r\n".encode()

    async def take(self) -> Link:
        while self._idle:
            if (link := self._idle.pop()).is_open:
                return link
            self.discard(link)
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(self._address.host, self._address.port, limit=_READ_BYTES)
        self._open.add(link := Link(reader, writer))
        if self._is_closed or not link.is_open:
            self.discard(link)
            raise ConnectionError("the shard has ended")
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
