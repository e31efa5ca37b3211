"""A connection that reads a large body from the socket straight into its final buffer.

uvicorn's own protocol copies each chunk four times on the way. This wraps it, and leans on its `cycle`, `flow` and
`parser`. The application works without it, and so on any ASGI server.
"""

import asyncio
import weakref
from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

READ_REST = "opserve.read_rest"  # In the scope: `await read_rest(view)` fills `view` with the rest of the body.
CORK = "opserve.cork"  # In the scope: after `cork()`, the reply's writes go out as one, at `flush()` on its result.
_READ_BYTES = 1 << 18  # The loop reads up to 32 times in a row, and other requests wait meanwhile.
_scratch = memoryview(bytearray(1 << 15))  # For all connections of the one loop: it is parsed as soon as it is read.


class _Cork:
    """Stands in for a reply's transport. Each write is a system call, and wakes the client."""

    def __init__(self, cycle: Any) -> None:
        self._transport, cycle.transport = cycle.transport, self
        self._held: list[Any] = []
        self.write = self._held.append

    def flush(self) -> None:
        if self._held and not self._transport.is_closing():
            self._transport.writelines(self._held)
        self._held.clear()

    def close(self) -> None:
        self.flush()
        self._transport.close()


class _Parser(HttpToolsProtocol):
    connection: "Connection"

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[READ_REST] = self.connection.read_rest  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self.scope[CORK] = partial(_Cork, weakref.proxy(self.cycle))  # type: ignore[literal-required]

    def skip_body(self) -> None:
        """The parser has not seen the body's end, so a new one takes the next request."""
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.on_message_complete()


class Connection(asyncio.BufferedProtocol):
    def __init__(self, **options: Any) -> None:
        self._http = _Parser(**options)
        self._http.connection = self
        self._unfilled: memoryview | None = None
        self._filled: asyncio.Future[bool] | None = None

    async def read_rest(self, rest: memoryview) -> bool:
        """Call it right after `receive` gave a chunk with more to come. False if the client has gone."""
        self._unfilled, self._filled = rest, self._http.loop.create_future()
        self._http.flow.resume_reading()
        try:
            return await self._filled
        except asyncio.CancelledError:  # The rest of the body would be taken for a request.
            self._http.transport.abort()
            raise

    def _finish_body(self, whole: bool) -> None:
        if self._filled is not None and not self._filled.done():
            self._filled.set_result(whole)
        self._unfilled = self._filled = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch if self._unfilled is None else self._unfilled[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._unfilled is None:
            self._http.data_received(bytes(_scratch[:nbytes]))
            cycle = self._http.cycle
            if nbytes == len(_scratch) and cycle and cycle.more_body and not cycle.response_complete:
                self._http.flow.pause_reading()  # Until the application has a buffer for the rest.
        elif nbytes < len(self._unfilled):
            self._unfilled = self._unfilled[nbytes:]
        else:
            self._http.skip_body()
            self._finish_body(True)

    def connection_made(self, transport: Any) -> None:
        self._http.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._finish_body(False)
        self._http.connection_lost(error)
        del self._http.connection  # Ends the cycle of references.

    def eof_received(self) -> None:
        self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
