"""uvicorn's HTTP/1.1 protocol, with a limit on headers, errors in opserve's form, and no upgrades."""

import json
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_HEAD_BYTES = 1 << 16
LINK = "opserve.link"  # in the scope: the connection, and uvicorn's state of this request


class Parser(HttpToolsProtocol):
    connection: Any
    in_message = False
    steps = 0  # requests begun, read and answered
    has_refused = False
    _head_bytes = 0  # read since the last byte of a body, so trailers count too

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data and not self.has_refused:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                self.refuse(400, "invalid_argument", f"the request is not valid HTTP/1.1: {error}")
        if self._head_bytes > MAX_HEAD_BYTES:
            self.refuse(413, "too_large", f"the request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes")

    def _should_upgrade(self) -> bool:
        return True  # uvicorn then leaves a request that offers one alone.

    def _head_without_upgrade(self) -> bytes:
        """The parser skips the body of a request that offers an upgrade, as Java's do. So it is read again without."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.refuse(400, "invalid_argument", "this server is no proxy")
        lines = (b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        self._restart()
        return b"".join([b"%s %s HTTP/%s\r\n" % (method, self.url, version), *lines, b"\r\n"])

    def _restart(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def skip_body(self) -> None:
        """The parser has not seen the body's end, so a new one takes the next request."""
        self._restart()
        self.on_message_complete()

    def refuse(self, status: int, code: str, message: str) -> None:
        """Answer past the application, and end the connection. What the peer still sends is dropped unread."""
        if self.has_refused:
            return
        self.has_refused, cycle = True, self.cycle
        under_way = cycle is not None and not cycle.response_complete
        if under_way and (cycle.response_started or not cycle.more_body or self.pipeline):
            self.transport.abort()  # The reply would be taken for another request's.
            return
        if under_way:
            cycle.disconnected, cycle.body = True, bytearray()
            cycle.message_event.set()
        body = json.dumps({"error": message, "code": code}).encode()
        head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + head + body)
        self.flow.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def on_response_complete(self) -> None:
        """Unlike uvicorn's, it sets no timer for each reply: `Connections` ends idle connections."""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())

    def on_message_begin(self) -> None:
        self.in_message, self.steps = True, self.steps + 1
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()
        self.scope[LINK] = self.connection, self.cycle  # type: ignore[literal-required]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.in_message, self.steps = False, self.steps + 1
        super().on_message_complete()
