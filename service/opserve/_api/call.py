"""One HTTP request, as the data plane sees it: the reading of its body and the writing of its reply, over ASGI."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request as StarletteRequest
from starlette.types import Message, Receive, Scope, Send

from opserve._api.bodies.encode import Encoded
from opserve._api.responses import error_reply, openai_error_reply
from opserve._api.unread import check_headers, check_no_query, check_path, without_timings
from opserve._runtime.context import RequestContext
from opserve._runtime.errors import OverloadedError, RequestCancelledError
from opserve._runtime.record import DISCONNECTED, RequestRecord
from opserve._runtime.timings import server_timing
from opserve._server.plane import DataPlane
from opserve._server.refusals import Refusal, RefusedError, from_http_exception, stalled
from opserve._server.workers.peers import Grant
from opserve_client._wire.tensors import Buffer

if TYPE_CHECKING:
    from opserve._api.connection import Connection
    from opserve._api.route import Endpoint, Traits

CONNECTION = "opserve.connection"  # This ASGI extension is what `Connection` adds to uvicorn.
GRANT = "opserve.grant"  # The scope has this if another worker has forwarded the request.
NESTING = "opserve.nesting"  # For a request from a Python model's `client`, this has the model and its deadline.
_JOINED_BYTES = 1 << 16  # Copying this much costs less than a further system call.
_TLS_PIECE = 1 << 18  # TLS copies whatever it is given.
_LONG_PART = 1 << 19
_LEAD = 1 << 12
_MORE: Message = {"type": "http.response.body", "body": b"", "more_body": True}


def _pieces(parts: Sequence[Buffer], over_tls: bool) -> Iterator[Buffer]:
    """Cut a reply into what the server is given at a time."""
    for part in parts:
        view = memoryview(part)
        if over_tls:
            yield from (view[at : at + _TLS_PIECE] for at in range(0, len(view), _TLS_PIECE))
        elif len(view) > _LONG_PART:  # On Linux's loopback, a megabyte arrives sooner after a short first write.
            yield view[:_LEAD]
            yield view[_LEAD:]
        elif view:
            yield part


class HttpCall:
    context: RequestContext  # This is set once the request has been admitted.

    def __init__(
        self, plane: DataPlane, endpoint: "Endpoint", traits: "Traits", scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.plane = plane
        self.endpoints = plane.endpoints
        self.scope = scope
        self.method: str = scope["method"]
        self.path = route_path(scope)
        self.query: bytes = scope["query_string"]
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.connection: Connection | None = scope.get("extensions", {}).get(CONNECTION)
        self.grant: Grant | None = scope.get(GRANT)
        self.needs_key = traits.needs_key
        self.is_lost = False
        self.has_more_body = "transfer-encoding" in self.headers or self.headers.get("content-length", "0") != "0"
        peer = scope.get("client")
        client = self.grant.client if self.grant else peer[0] if peer else None
        self.record = RequestRecord(self.headers.get("x-request-id"), client, self.method, self.path)
        self.record.kind, self.record.name = traits.labels
        self._endpoint = endpoint
        self._traits = traits
        self._receive = receive
        self._send = send
        self._has_place = self.connection is None or self.connection.has_place()
        self._is_admitted = False
        self._has_asked_for_body = False
        self._unsent_bytes: int | None = None  # Once the reply has a head, this counts down its body.
        self._is_complete = False
        self._watcher: asyncio.Task[None] | None = None

    @property
    def version(self) -> str | None:
        """Return the model's version, if the path names one."""
        version: str | None = self.scope["path_params"].get("version")
        return version

    def as_request(self) -> StarletteRequest:
        return StarletteRequest(self.scope)

    async def serve(self) -> None:
        if self.connection is not None:
            self.connection.on_lost = self._lose
            await self._serve_and_finish()
            return
        # Other servers and middleware cancel an app's task, but work that holds a lock must end in order.
        task = asyncio.create_task(self._serve_and_finish())
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            self._lose()
            raise

    async def _serve_and_finish(self) -> None:
        try:
            await self.plane.serve(self)
            if not (self._is_complete or self.is_lost):
                await self._finish()
        finally:
            if self._watcher is not None:
                self._watcher.cancel()
            if self.connection is not None and self.connection.on_lost == self._lose:
                self.connection.on_lost = None

    async def answer(self, context: RequestContext) -> None:
        self.context = context
        self._is_admitted = True
        if NESTING in self.scope:
            context.calling_model, context.deadline = self.scope[NESTING]
        if self.is_lost:
            context.cancel()
        if self.record.kind != "probe":
            if not self._has_place:
                raise OverloadedError("the server has all the connections that it takes; see --max-connections")
            check_headers(self.method, self.headers)
        raw_path = self.scope.get("raw_path") or b""
        check_path(raw_path.rpartition(b"/")[0] if self._traits.takes_any_name else raw_path)
        if b"timings" in self.query:
            self.query, self.record.wants_timings = without_timings(self.query)
        if not self._traits.reads_query:
            check_no_query(self.path, self.query)
        if self.method == "GET":
            self.watch_for_disconnect()
        reply = await self._endpoint(self)
        if reply is not None:
            await self._send_reply(reply, context)

    async def refuse(self, refusal: Refusal) -> None:
        if self._unsent_bytes is None:
            write = openai_error_reply if self._traits.has_openai_errors(self.path) else error_reply
            reply = write(refusal)
            await self._send_reply(reply._replace(headers=reply.headers | dict(refusal.headers)), None)

    def _lose(self) -> None:
        """Note that no more of the request will come, and that nobody will read its reply."""
        self.is_lost = True
        if self._is_admitted:
            self.context.cancel()

    def watch_for_disconnect(self) -> None:
        """Have the work cancelled if the caller leaves. Nothing may read the body after this."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not self._is_complete:
                self._lose()

        if self.connection is None and self._watcher is None:
            self._watcher = asyncio.create_task(watch())

    async def _next_message(self) -> Message:
        if self.connection is not None:  # It watches for stalls by itself.
            return await self._receive()
        seconds = self.plane.settings.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._receive()
        except TimeoutError:
            self.has_more_body = False
            raise RefusedError(stalled(seconds)._replace(headers=[("connection", "close")])) from None
        except HTTPException as error:  # An app around this one may limit bodies.
            self.has_more_body = False
            raise RefusedError(from_http_exception(error)) from None

    async def next_chunk(self) -> bytes:
        """Return what has arrived of the body. `has_more_body` then says whether that was all."""
        self._has_asked_for_body = True
        message = await self._next_message()
        if message["type"] == "http.disconnect":
            self._lose()
            raise RequestCancelledError("the caller left, or stalled, before the request's end")
        self.has_more_body = message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        self.record.received += len(chunk)
        return chunk

    async def _send_message(self, message: Message) -> None:
        if not self.is_lost:
            try:
                await self._send(message)
            except OSError:  # This is how newer ASGI servers say that the caller has left.
                self._lose()

    async def start_reply(self, status: int, headers: Mapping[str, str], size: int) -> None:
        lines = [(name.encode(), value.encode()) for name, value in headers.items()]
        lines.append((b"content-length", b"%d" % size))
        lines.append((b"x-request-id", self.record.id.encode()))
        if self.record.wants_timings and not self.record.is_forwarded:
            lines.append((b"server-timing", server_timing(self.record).encode()))
        # After a refusal in place of 100 Continue, the body may or may not follow.
        is_unsure = self.has_more_body and not self._has_asked_for_body and "expect" in self.headers
        if is_unsure or not self._has_place or (self.plane.is_stopping and self.grant is None):
            lines.append((b"connection", b"close"))
        self.record.status = DISCONNECTED if self.is_lost else status
        self._unsent_bytes = 0 if self.method == "HEAD" else size
        await self._send_message({"type": "http.response.start", "status": status, "headers": lines})

    async def write(self, parts: Sequence[Buffer]) -> None:
        """Send some of the reply's body. Return once the system has taken nearly all of it, or the caller has left."""
        if not self._unsent_bytes:
            return
        size = sum(map(len, parts))
        self._unsent_bytes -= size
        self.record.sent += size
        if size <= _JOINED_BYTES:
            self._is_complete = not (self._unsent_bytes or self.has_more_body)
            body = b"".join(parts)
            await self._send_message({"type": "http.response.body", "body": body, "more_body": not self._is_complete})
            return
        for piece in _pieces(parts, self.scope.get("scheme") == "https"):
            await self._send_message({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send_message(_MORE)  # The server waits for room before it sends even this.

    async def _send_reply(self, reply: Encoded, context: RequestContext | None) -> None:
        size = sum(map(len, reply.parts))
        if context is not None:
            context.account.shrink_to(size)  # A slow reader keeps nothing else alive.
        if self.connection is not None and 0 < size <= _JOINED_BYTES and self.method != "HEAD":
            self.connection.hold_head()
        await self.start_reply(reply.status, reply.headers, size)
        await self.write(reply.parts)

    async def _finish(self) -> None:
        """End the reply. First read off the request, since a caller who is still sending could otherwise lose it."""
        if not self._unsent_bytes:
            with suppress(TimeoutError, RequestCancelledError, RefusedError):
                async with asyncio.timeout(self.plane.settings.stall_seconds):
                    while self.has_more_body:
                        await self.next_chunk()
            self._is_complete = True
            await self._send_message({"type": "http.response.body", "body": b""})
        # The caller must see a short reply as such. Any ASGI server closes a connection whose reply is unfinished.
        if self.connection is not None and (self._unsent_bytes or self.has_more_body):
            self.connection.close()


def route_path(scope: Scope) -> str:
    """Return a request's path within this app, without a slash at its end."""
    path: str = scope["path"]
    root = scope.get("root_path")
    if root and f"{path}/".startswith(f"{root}/"):
        path = path.removeprefix(root)
    return path.removesuffix("/") or "/"
