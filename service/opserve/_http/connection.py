"""A connection that reads a large body from the socket straight into its final buffer, and knows when it has stalled.

uvicorn's own protocol copies each chunk four times on the way. This wraps it, and leans on its `cycle` and `flow`.
"""

import asyncio
import socket
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from opserve._http.connections import Connections
from opserve._http.parser import Parser
from opserve_client._wire.tensors import Buffer

_READ_BYTES = 1 << 18  # The loop reads up to 32 times in a row, and other requests wait meanwhile.
_TLS_PIECE = 1 << 18  # TLS copies whatever it is given.
_LONG_PART, _LEAD = 1 << 19, 1 << 12
_IDLE_SECONDS = 75  # Longer than the 60 s for which proxies usually keep an idle connection.
_A_STEP = 1 << 16  # The progress that a request's start or end, or a drained buffer, stands for.
_BYTES_ACKED = slice(120, 128)  # This is tcpi_bytes_acked, in the struct tcp_info of linux/tcp.h.
_scratch = memoryview(bytearray(1 << 15))  # For all connections of the one loop: it is parsed as soon as it is read.


def _batches(parts: Sequence[Buffer], over_tls: bool) -> Iterable[Sequence[Buffer]]:
    """What to give the transport at a time."""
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


class Connection(asyncio.BufferedProtocol):
    def __init__(self, connections: Connections, **options: Any) -> None:
        self.is_lost = False
        self._connections = connections
        self._http = Parser(**options)
        self._http.connection = self
        self._unfilled: memoryview | None = None
        self._filled: asyncio.Future[bool] | None = None
        self._moved = self._unsent = self._acknowledged = 0

    async def read_rest(self, rest: memoryview) -> bool:
        """Read the rest of a body, right after `receive` gave a chunk of it. False if the client has gone."""
        self._unfilled, self._filled = rest, self._http.loop.create_future()
        self._http.flow.resume_reading()
        try:
            return await self._filled
        except asyncio.CancelledError:  # The rest of the body would be taken for a request.
            self.abort()
            raise

    def _finish_body(self, whole: bool) -> None:
        if self._filled is not None and not self._filled.done():
            self._filled.set_result(whole)
        self._unfilled = self._filled = None

    def start_reply(self, cycle: Any, status: int, header_lines: bytes) -> bytes:
        """The head of a reply that goes past uvicorn, which would make a system call for each part of it."""
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        return STATUS_LINE[status] + header_lines + (b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n")

    async def write(self, parts: Sequence[Buffer]) -> None:
        """Returns once the system has taken nearly all of them, or the client has gone."""
        for batch in _batches(parts, self._http.scheme == "https"):
            if self._http.transport.is_closing() or self._http.has_refused:
                return
            self._http.transport.writelines(batch)
            if self._http.flow.write_paused:
                await self._http.flow.drain()

    def end_reply(self, cycle: Any) -> None:
        cycle.response_complete = True
        cycle.message_event.set()
        if not cycle.keep_alive:
            self._http.transport.close()
        self._http.steps += 1
        cycle.on_response()

    def bytes_moved(self) -> int:
        """A measure of progress either way."""
        unsent = self._http.transport.get_write_buffer_size()
        self._moved, self._unsent = self._moved + max(self._unsent - unsent, 0), unsent
        if unsent or self._http.flow.write_paused:
            self._acknowledged = _acknowledged_bytes(self._http.transport)
        return self._moved + self._acknowledged + self._http.steps * _A_STEP

    def timeout_seconds(self, stall_seconds: float) -> float | None:
        """How long the peer may now do nothing. None while it is the server's turn."""
        http, cycle = self._http, self._http.cycle
        if self._unsent or http.flow.write_paused or http.has_refused or cycle is None:
            return stall_seconds
        if cycle.response_complete:
            return stall_seconds if http.in_message else _IDLE_SECONDS
        return stall_seconds if cycle.more_body and not http.pipeline else None

    def give_up(self, seconds: float) -> None:
        if self._http.in_message and not (self._http.has_refused or self._unsent):
            self._http.refuse(408, "timeout", f"the request stalled for {seconds:g} s before its end")
            self._finish_body(False)
        elif self._unsent or self._http.flow.write_paused or self._http.transport.is_closing():
            self.abort()
        else:
            self._http.transport.close()

    def abort(self) -> None:
        self._http.transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch if self._unfilled is None else self._unfilled[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._http.has_refused:
            return
        self._moved += nbytes
        if self._unfilled is None:
            self._http.data_received(bytes(_scratch[:nbytes]))
            cycle = self._http.cycle
            if nbytes == len(_scratch) and cycle and cycle.body and cycle.more_body and not cycle.response_started:
                self._http.flow.pause_reading()  # Until the application has a buffer for the rest.
        elif nbytes < len(self._unfilled):
            self._unfilled = self._unfilled[nbytes:]
        else:
            self._http.skip_body()
            self._finish_body(True)

    def connection_made(self, transport: Any) -> None:
        self._http.connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        self._connections.remove(self)
        self._finish_body(False)
        self._http.connection_lost(error)
        del self._http.connection  # Ends the cycle of references.

    def eof_received(self) -> None:
        self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._moved += _A_STEP
        self._http.resume_writing()
