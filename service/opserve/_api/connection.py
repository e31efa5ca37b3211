"""Adds to uvicorn's HTTP protocol what a server of large tensors needs.

That is a limit on headers, a time-out for stalls, a body that survives Java's offer to upgrade, and the reading of a
large body straight into its final buffer.
"""

import asyncio
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from opserve._api.call import CONNECTION
from opserve._api.connections import Connections
from opserve._api.responses import error_reply
from opserve._server.refusals import Refusal, stalled

MAX_HEAD_BYTES = 1 << 16
_LONG_HEAD = Refusal(413, "too_large", f"the request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes")
_READ_BYTES = 1 << 18  # The loop reads up to 32 times in a row, and other requests wait meanwhile.
_MILESTONE = 1 << 16  # A request's start or end, or a drained buffer, counts as this many bytes of progress.
_BYTES_ACKED = slice(120, 128)  # This is tcpi_bytes_acked, in the struct tcp_info of linux/tcp.h.


class _LongHeadError(Exception):
    pass


def _acknowledged_bytes(transport: asyncio.Transport) -> int:
    """Return what the peer has received. A slow reader takes minutes to drain the system's buffer, unseen otherwise."""
    link = transport.get_extra_info("socket")
    if sys.platform == "linux" and link is not None:
        with suppress(OSError):
            info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
            return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)
    return 0


class _BodyReader(asyncio.BufferedProtocol):
    """Stands in for a connection while the rest of a body arrives."""

    def __init__(self, connection: "Connection", rest: memoryview) -> None:
        self._connection = connection
        self.rest = rest

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.rest[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._connection.progress += nbytes
        self.rest = self.rest[nbytes:]
        if not self.rest:
            self.release_body()
            self._connection.end_body()

    def release_body(self) -> None:
        """uvloop keeps this object while the connection lasts, and even an empty view would keep the body alive."""
        self.rest = memoryview(bytearray(1))

    def connection_lost(self, error: Exception | None) -> None:
        self._connection.connection_lost(error)

    def resume_writing(self) -> None:
        self._connection.resume_writing()


class _HeadHolder:
    """Stands in for a transport, and sends a reply's head together with the body that follows it."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.close = transport.close
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""


class Connection(HttpToolsProtocol):
    def __init__(self, connections: Connections, **options: Any) -> None:
        super().__init__(**options)
        self.access_log = False  # The data plane has its own.
        self.on_lost: Callable[[], None] | None = None  # The request that is being answered sets this.
        self.progress = 0
        self._all = connections
        self._cycles: deque[RequestResponseCycle] = deque()  # The first is being answered.
        self._reader: _BodyReader | None = None
        self._is_in_message = False
        self._is_over = False
        self._head_bytes = 0  # This counts from the last byte of a body, so it covers trailers too.
        self._unsent = 0
        self._acknowledged = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._all.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._end()
        self._all.remove(self)
        self._unset_keepalive_if_required()
        super().connection_lost(error)

    def has_place(self) -> bool:
        return self._all.has_place(self)

    def close(self) -> None:
        self._end()
        self.transport.close()

    def _end(self) -> None:
        self._is_over = True
        if self._reader is not None:
            self._reader.release_body()  # The request's memory is no longer counted.
        for cycle in self._cycles:
            cycle.disconnected = True
            cycle.message_event.set()
        self.pipeline.clear()
        if self.on_lost is not None:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        if self._is_over:
            return
        self._unset_keepalive_if_required()
        self.progress += len(data)
        self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__ or error
                invalid = Refusal(400, "invalid_argument", f"the request is not valid HTTP/1.1: {cause}")
                self._refuse(_LONG_HEAD if isinstance(cause, _LongHeadError) else invalid)
                return
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(_LONG_HEAD)

    def _restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        """Return the head for a second parse. httptools skips the body after an offer to upgrade, as Java makes."""
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        lines = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._restart_parser()
        return b"\r\n".join([start, *lines, b"", b""])

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {CONNECTION: self}  # type: ignore[dict-item]
        self._is_in_message = True
        self.progress += _MILESTONE

    def on_headers_complete(self) -> None:
        may_be_long = self._head_bytes > MAX_HEAD_BYTES  # That count may include some of the body.
        if may_be_long and len(self.url) + sum(len(name) + len(text) for name, text in self.headers) > MAX_HEAD_BYTES:
            raise _LongHeadError
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._cycles.append(self.cycle)
            self.headers = []  # Trailers must not join the request's headers.
        elif self.parser.get_method() == b"CONNECT":
            raise ValueError("this server is no proxy")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_message = False
        if self._cycles:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._cycles.popleft()
        self.progress += _MILESTONE
        super().on_response_complete()

    def resume_writing(self) -> None:
        self.progress += _MILESTONE
        super().resume_writing()

    def _hand_reading_to(self, protocol: asyncio.BaseProtocol) -> None:
        self.flow.pause_reading()  # uvloop looks at a protocol's kind only when it starts to read.
        self.transport.set_protocol(protocol)
        self.flow.resume_reading()

    def read_rest_into(self, rest: memoryview) -> None:
        """Have the socket fill `rest`. Call this right after a `receive`; the next one returns when that is done."""
        assert not self.cycle.body
        self._reader = _BodyReader(self, rest)
        self._hand_reading_to(self._reader)

    def end_body(self) -> None:
        """Go back to parsing. The parser has not seen the body's end, so a new one takes over."""
        self._reader = None
        self._hand_reading_to(self)
        self._restart_parser()
        self.on_message_complete()

    def hold_head(self) -> None:
        """Send the next reply's head only with its body, which saves a system call and a packet."""
        cycle: Any = self._cycles[0]
        cycle.transport = _HeadHolder(self.transport)

    def _refuse(self, refusal: Refusal) -> None:
        """Answer past the app, and end the connection. What the peer still sends is dropped unread."""
        first = self._cycles[0] if self._cycles else None
        is_ambiguous = first is not None and (first.response_started or not first.more_body)
        self._end()
        if is_ambiguous:  # The reply would be taken for another request's.
            self.transport.abort()
            return
        [body] = error_reply(refusal).parts
        headers = [*self.server_state.default_headers, (b"content-type", b"application/json")]
        headers += [(b"connection", b"close"), (b"content-length", b"%d" % len(body))]
        lines = [b"%s: %s\r\n" % header for header in headers]
        self.transport.write(b"".join([STATUS_LINE[refusal.status], *lines, b"\r\n", body]))
        self._hand_reading_to(self)
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def bytes_moved(self) -> int:
        """Return a measure of the progress in either direction."""
        unsent = self.transport.get_write_buffer_size()
        self.progress += max(self._unsent - unsent, 0)
        self._unsent = unsent
        if unsent or self.flow.write_paused:
            self._acknowledged = _acknowledged_bytes(self.transport)
        return self.progress + self._acknowledged

    def waits_for_peer(self) -> bool:
        """Return whether it is the peer's turn to send or to read. An idle connection has uvicorn's own time-out."""
        if self._unsent or self.flow.write_paused or self._is_over:
            return True
        if self._cycles:
            return self._cycles[0].more_body
        return self.timeout_keep_alive_task is None

    def give_up(self, seconds: float) -> None:
        if self._is_in_message and not (self._is_over or self._unsent):
            self._refuse(stalled(seconds))
        elif self._unsent or self.flow.write_paused or self.transport.is_closing():
            self.transport.abort()
        else:
            self.close()
