"""One HTTP request: its head, the reading of its body, and the writing of its reply."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import unquote

import httptools

from opserve._errors import RequestCancelledError
from opserve._observe.record import DISCONNECTED, RequestRecord
from opserve_client._wire.tensors import Buffer

if TYPE_CHECKING:
    from opserve._http.connection import Connection

STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}


class HttpRequest:
    def __init__(self, connection: "Connection", method: str, url: bytes, headers: dict[str, str], keep_alive: bool):
        parts = httptools.parse_url(url)
        self.connection, self.method, self.headers, self.keep_alive = connection, method, headers, keep_alive
        self.encoded_path, self.query = parts.path or b"/", parts.query or b""
        self.raw_path = unquote(self.encoded_path.decode("ascii"))
        self.path = self.raw_path.removesuffix("/") or "/"  # Stock clients would treat a redirect as a failure.
        self.record = RequestRecord(headers.get("x-request-id"), connection.peer, method, self.path)
        self.unread, self.more_body = b"", True  # The connection adds to the first, and clears the second.
        self.expects_continue = headers.get("expect", "").lower() == "100-continue"
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None
        self._unwritten_head = b""
        self._unwritten_bytes = -1  # Once the reply has a head, this counts down its body.

    def lose(self) -> None:
        """Note that no more of the request will come, and that nobody will read its reply."""
        self.is_lost, self.unread = True, b""
        if self.on_lost is not None:
            self.on_lost()

    async def next_chunk(self) -> bytes:
        """Return what has arrived of the body. It is empty only at the body's end."""
        while self.more_body and not (self.unread or self.is_lost):
            if self.expects_continue:
                self.expects_continue = False
                await self.connection.write([STATUS_LINES[100].encode() + b"\r\n"])
            else:
                await self.connection.wait_for_input()
        if self.is_lost:
            raise RequestCancelledError("the caller left, or stalled, before the request's end")
        chunk, self.unread, self.expects_continue = self.unread, b"", False
        self.record.received += len(chunk)
        return chunk

    async def read_rest(self, rest: memoryview) -> None:
        """Read the rest of a body of known length from the socket, right after `next_chunk`."""
        self.connection.read_into(rest)
        await self.next_chunk()
        self.record.received += len(rest)

    @property
    def has_replied(self) -> bool:
        return self._unwritten_bytes >= 0

    def start_reply(self, status: int, headers: Mapping[str, str], size: int) -> None:
        """Prepare the reply's head. It goes out with the first `write`, which spares a system call."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if lines.count("\n") != len(headers):
            raise RuntimeError("a header of the reply has a line break")
        if self.expects_continue and self.more_body:  # The body may or may not follow.
            self.keep_alive = self.expects_continue = False
        self.record.status = DISCONNECTED if self.is_lost else status
        lines += f"content-length: {size}\r\nx-request-id: {self.record.id}\r\n"
        ending = "\r\n" if self.keep_alive else "connection: close\r\n\r\n"
        self._unwritten_head = (STATUS_LINES.get(status, "") + lines + ending).encode()
        self._unwritten_bytes = 0 if self.method == "HEAD" else size

    async def write(self, parts: Sequence[Buffer]) -> None:
        size = sum(map(len, parts)) if self._unwritten_bytes else 0
        self._unwritten_bytes -= size
        self.record.sent += size
        head, self._unwritten_head = self._unwritten_head, b""
        if not self.is_lost:
            await self.connection.write([head, *parts] if size else [head])

    async def finish(self, timeout_seconds: float) -> None:
        """Read off the rest of the body. A client that is still sending would lose its reply if the socket closed."""
        self.on_lost = None
        if self._unwritten_bytes:  # The client must see a short body, and not a torn one.
            self.keep_alive = False
        elif self.more_body:
            try:
                async with asyncio.timeout(timeout_seconds):
                    while await self.next_chunk():
                        pass
            except (TimeoutError, RequestCancelledError):
                self.keep_alive = False
