"""One request, from its headers to the end of its reply."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.types import Message, Receive, Scope

from opserve._errors import ForbiddenError
from opserve._http.connection import Connection
from opserve._http.parser import LINK
from opserve._observe.record import RequestRecord
from opserve._store.budget import MemoryAccount
from opserve_client._wire.tensors import Buffer

_VISIT = "opserve.visit"


class HttpRequest:
    def __init__(self, scope: Scope, receive: Receive, account: MemoryAccount) -> None:
        scope[_VISIT] = self
        self.scope, self.receive, self.account = scope, receive, account
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.record = RequestRecord(self.headers.get("x-request-id"))
        self.may_write = False
        self.connection: Connection
        self._cycle: Any
        self.connection, self._cycle = scope.pop(LINK)
        self._unwritten_head = b""
        self._unwritten_bytes = -1  # of the reply's body, once it has a head

    @staticmethod
    def of(scope: Scope) -> "HttpRequest":
        visit: HttpRequest = scope[_VISIT]
        return visit

    @property
    def has_replied(self) -> bool:
        return self._unwritten_bytes >= 0

    def is_cancelled(self) -> bool:
        return self.connection.is_lost

    def check_may_write(self) -> None:
        if not self.may_write:
            raise ForbiddenError("a read key may not write a tensor, or load or unload a model")

    def close_afterwards(self) -> None:
        self._cycle.keep_alive = False

    def start_reply(self, status: int, headers: Mapping[str, str]) -> None:
        """`headers` has a content-length."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if lines.count("\n") != len(headers):
            raise RuntimeError("a header of the reply has a line break")
        if self._cycle.waiting_for_100_continue and self._cycle.more_body:
            self.close_afterwards()  # The body may or may not follow.
        if not (self.connection.is_lost or self._cycle.disconnected):
            self.record.status = status
        head = f"{lines}x-request-id: {self.record.id}\r\n".encode()
        self._unwritten_head = self.connection.start_reply(self._cycle, status, head)
        self._unwritten_bytes = 0 if self.scope["method"] == "HEAD" else int(headers["content-length"])

    async def write(self, parts: Sequence[Buffer]) -> None:
        size = sum(map(len, parts)) if self._unwritten_bytes else 0
        self._unwritten_bytes -= size
        self.record.sent += size
        head, self._unwritten_head = self._unwritten_head, b""
        await self.connection.write([head, *parts] if size else [head])

    async def send(self, message: Message) -> None:
        """The two above, as an ASGI application calls them."""
        if message["type"] == "http.response.start":
            self.start_reply(message["status"], {name.decode(): value.decode() for name, value in message["headers"]})
        else:
            await self.write([message.get("body", b"")])

    async def end(self, timeout_seconds: float) -> None:
        """A client that is still sending would lose its reply if the connection closed, so its body is read off."""
        try:
            if self._cycle.more_body and not self._unwritten_bytes:
                async with asyncio.timeout(timeout_seconds):
                    while (await self.receive()).get("more_body"):
                        pass
        except TimeoutError:
            self.close_afterwards()
        if self._unwritten_bytes:  # So the client sees a short body, and not a torn one.
            self.close_afterwards()
        self.connection.end_reply(self._cycle)
        del self.scope[_VISIT]  # Ends the cycle of references.
