"""Turns a connection's bytes into requests, with httptools. It bounds their heads, and ignores offers to upgrade."""

from collections import deque
from typing import TYPE_CHECKING

import httptools

from opserve._http.request import HttpRequest
from opserve_client._wire.tensors import LimitError, WireError

if TYPE_CHECKING:
    from opserve._http.connection import Connection

MAX_HEAD_BYTES = 1 << 16


class Parser:
    """httptools calls the methods that start with `on_`."""

    def __init__(self, connection: "Connection") -> None:
        self.requests: deque[HttpRequest] = deque()  # The first is being answered, and the last may still be arriving.
        self.in_message = False
        self._connection = connection
        self._head_bytes = 0  # This counts from the last byte of a body, so it covers trailers too.
        self._restart()

    def _restart(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def close(self) -> None:
        """End the cycles of references."""
        del self._parser, self._connection

    def feed(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                raise WireError(f"the request is not valid HTTP/1.1: {error.__context__ or error}") from None
        if self._head_bytes > MAX_HEAD_BYTES:
            raise LimitError(f"the request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes")

    def _head_without_upgrade(self) -> bytes:
        """Return the head for a second parse. httptools skips the body after an offer to upgrade, as Java makes."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            raise WireError("this server is no proxy")
        lines = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items() if name != "upgrade")
        self._restart()
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self._url, version, lines.encode("latin-1"))

    def skip_body(self) -> None:
        """Note that a body has been read past the parser. It has not seen the end, so a new one takes over."""
        self._restart()
        self.on_message_complete()

    def on_message_begin(self) -> None:
        self.in_message, self._url = True, b""
        self._headers: dict[str, str] = {}

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._head_bytes, parser = 0, self._parser
        if not parser.should_upgrade():
            method, keep_alive = parser.get_method().decode(), parser.should_keep_alive()
            keep_alive &= parser.get_http_version() != "1.0"
            self.requests.append(HttpRequest(self._connection, method, self._url, self._headers, keep_alive))
            self._headers = {}  # Trailers must not change the headers.

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self.requests[-1].unread += body

    def on_message_complete(self) -> None:
        self.in_message = False
        if self.requests:
            self.requests[-1].more_body = False
