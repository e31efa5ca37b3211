"""A connection that answers its requests in turn, and reads a large body straight into its final buffer."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from opserve._dataplane.refusals import Refusal, refusal_for
from opserve._http.connections import Connections
from opserve._http.parser import Parser
from opserve._http.request import STATUS_LINES, HttpRequest
from opserve._http.responses import error_reply
from opserve_client._wire.tensors import Buffer, WireError

_READ_BYTES = 1 << 18  # The loop reads up to 32 times in a row, and other requests wait meanwhile.
_TLS_PIECE = 1 << 18  # TLS copies whatever it is given.
_LONG_PART, _LEAD = 1 << 19, 1 << 12
_IDLE_SECONDS = 75  # Proxies usually keep an idle connection for 60 s, and must be the first to close it.
_A_STEP = 1 << 16  # A request's start or end, or a drained buffer, counts as this much progress.
_UNREAD_BYTES = 1 << 14  # After this much of a body, reading waits until there is a buffer for the rest.
_BYTES_ACKED = slice(120, 128)  # This is tcpi_bytes_acked, in the struct tcp_info of linux/tcp.h.
_scratch = memoryview(bytearray(1 << 15))  # All connections share this, since it is parsed as soon as it is read.


def _batches(parts: Sequence[Buffer], over_tls: bool) -> Iterable[Sequence[Buffer]]:
    """Cut a reply into what the transport is given at a time."""
    if over_tls and sum(map(len, parts)) > _TLS_PIECE:
        views = [memoryview(part) for part in parts]
        return ([view[at : at + _TLS_PIECE]] for view in views for at in range(0, len(view), _TLS_PIECE))
    if len(parts[-1]) > _LONG_PART:  # On Linux's loopback, a megabyte arrives sooner after a short first write.
        last = memoryview(parts[-1])
        return [*parts[:-1], last[:_LEAD]], [last[_LEAD:]]
    return (parts,)


def _acknowledged_bytes(transport: asyncio.Transport) -> int:
    """Return what the peer has received. A slow reader takes minutes to drain the system's buffer, unseen otherwise."""
    if sys.platform == "linux" and (link := transport.get_extra_info("socket")) is not None:
        with suppress(OSError):
            return int.from_bytes(
                link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)[_BYTES_ACKED], sys.byteorder
            )
    return 0


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


class Connection(asyncio.BufferedProtocol):
    def __init__(self, connections: Connections, serve: Callable[[HttpRequest], Awaitable[None]]) -> None:
        self._connections, self._serve = connections, serve
        self._parser = Parser(self)
        self._requests = self._parser.requests
        self._input: asyncio.Future[None] | None = None  # The task waits on this for bytes.
        self._drained: asyncio.Future[None] | None = None  # It waits on this for room to write.
        self._unfilled: memoryview | None = None
        self._is_over = self._is_paused = self._has_answered = False
        self._moved = self._unsent = self._acknowledged = 0

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._loop, self._over_tls = asyncio.get_running_loop(), transport.get_extra_info("sslcontext") is not None
        self.peer: str | None = (transport.get_extra_info("peername") or [None])[0]
        self._connections.add(self, self._loop.create_task(self._answer_requests()))

    async def _answer_requests(self) -> None:
        while not self._is_over:
            if not self._requests:
                await self.wait_for_input()
                continue
            await self._serve(request := self._requests[0])
            await request.finish(self._connections.stall_seconds)
            self._moved, self._has_answered = self._moved + _A_STEP, True
            if not (self._requests.popleft().keep_alive or self._is_over):
                self.close()
            del request

    def wait_for_input(self) -> asyncio.Future[None]:
        if self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()
        self._input = self._loop.create_future()
        return self._input

    def read_into(self, rest: memoryview) -> None:
        self._unfilled = rest

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch if self._unfilled is None else self._unfilled[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_over:
            return
        self._moved += nbytes if self._parser.in_message else nbytes + _A_STEP
        if self._unfilled is None:
            self._parse(nbytes)
        elif nbytes < len(self._unfilled):
            self._unfilled = self._unfilled[nbytes:]
            return
        else:
            self._unfilled = None
            self._parser.skip_body()
        _wake(self._input)

    def _parse(self, nbytes: int) -> None:
        try:
            self._parser.feed(_scratch[:nbytes])
        except WireError as error:
            self._refuse(refusal_for(error))
            return
        requests = self._requests
        # Reading goes on during a request's work where it can, since that is how a caller's leaving shows.
        if len(requests) > 1 or (requests and requests[0].more_body and len(requests[0].unread) >= _UNREAD_BYTES):
            self._is_paused = True
            self._transport.pause_reading()

    async def write(self, parts: Sequence[Buffer]) -> None:
        """Return once the system has taken nearly all of the parts, or the client has gone."""
        for batch in _batches(parts, self._over_tls):
            if self._is_over or self._transport.is_closing():
                return
            self._transport.writelines(batch)
            if self._drained is not None:
                await self._drained

    def pause_writing(self) -> None:
        self._drained = self._loop.create_future()

    def resume_writing(self) -> None:
        _wake(self._drained)
        self._drained, self._moved = None, self._moved + _A_STEP

    def _end(self) -> None:
        self._is_over, self._unfilled = True, None
        for request in self._requests:
            request.lose()
        _wake(self._input)
        _wake(self._drained)

    def _refuse(self, refusal: Refusal) -> None:
        """Answer past the data plane, and end the connection. What the peer still sends is dropped unread."""
        requests, transport = self._requests, self._transport
        is_ambiguous = bool(requests) and (requests[0].has_replied or not requests[0].more_body)
        self._end()
        if is_ambiguous:  # The reply would be taken for another request's.
            transport.abort()
            return
        [body] = error_reply(refusal).parts
        head = f"content-type: application/json\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
        transport.write((STATUS_LINES[refusal.status] + head).encode() + body)
        if self._is_paused:
            transport.resume_reading()
        if transport.can_write_eof():
            transport.write_eof()

    def close(self) -> None:
        self._end()
        self._transport.close()

    def close_when_idle(self) -> None:
        if self._requests:
            self._requests[0].keep_alive = False
        else:
            self.close()

    def abort(self) -> None:
        self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._end()
        self._connections.remove(self)
        self._parser.close()

    def bytes_moved(self) -> int:
        """Return a measure of the progress in either direction."""
        unsent = self._transport.get_write_buffer_size()
        self._moved, self._unsent = self._moved + max(self._unsent - unsent, 0), unsent
        if unsent or self._drained:
            self._acknowledged = _acknowledged_bytes(self._transport)
        return self._moved + self._acknowledged

    def timeout_seconds(self, stall_seconds: float) -> float | None:
        """Return how long the peer may now do nothing, or None while it is the server's turn."""
        if self._unsent or self._drained or self._is_over:
            return stall_seconds
        if self._requests:
            return stall_seconds if self._requests[0].more_body else None
        return _IDLE_SECONDS if self._has_answered and not self._parser.in_message else stall_seconds

    def give_up(self, seconds: float) -> None:
        if self._parser.in_message and not (self._is_over or self._unsent):
            self._refuse(Refusal(408, "timeout", f"the request stalled for {seconds:g} s before its end"))
        elif self._unsent or self._drained or self._transport.is_closing():
            self.abort()
        else:
            self.close()
