"""The `client` of a Python model. It is the SDK's, on a transport that hands its requests straight to the routes."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from starlette.routing import Match
from starlette.types import Message

from opserve._api.call import GRANT, NESTING
from opserve._api.route import refuse_unmatched
from opserve._api.routes import ROUTES
from opserve._runtime.context import RequestContext
from opserve._server.workers.peers import Grant
from opserve_client import Client, DeadlineError, TransportError
from opserve_client._transport import CallContext, Request, Response, Transport
from opserve_client._wire.messages import HEADER_LENGTH
from opserve_client._wire.tensors import aligned_buffer

_ENDED = "the call of the model that this client was given to has ended"


class _Exchange:
    """The two ends of one ASGI request."""

    def __init__(self, body: bytes, ended: asyncio.Event) -> None:
        self._body: bytes | None = body
        self._ended = ended
        self.response: Response | None = None
        self.filled = 0

    async def receive(self) -> Message:
        body = self._body
        self._body = None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self._ended.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = dict(message["headers"])
            declared = headers.get(HEADER_LENGTH.encode())
            header_length = None if declared is None else int(declared)
            body = aligned_buffer(int(headers[b"content-length"]), header_length or 0)
            self.response = Response(message["status"], body, header_length, 0.0)
            return
        assert self.response is not None
        piece = message["body"]
        self.response.body[self.filled : self.filled + len(piece)] = piece
        self.filled += len(piece)


class _NestedTransport(Transport):
    def __init__(self, app: Any, context: RequestContext, model: object) -> None:
        super().__init__("http://this-server.invalid", {}, None)
        self.ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._own_headers = {"x-request-id": context.record.id, **context.record.trace_headers}
        grant = Grant(context.may_write, context.record.client)
        self._scope = {"type": "http", "app": app, GRANT: grant, NESTING: (model, context.deadline)}

    def _scope_of(self, request: Request, size: int) -> dict[str, Any]:
        path, _, query = request.path.partition("?")
        headers = {**request.headers, "content-length": str(size), **self._own_headers}
        return self._scope | {
            "method": request.method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }

    async def _serve(self, scope: dict[str, Any], exchange: _Exchange) -> None:
        for route in ROUTES:
            match, found = route.matches(scope)
            if match is Match.FULL:
                await route.handle(scope | found, exchange.receive, exchange.send)
                return
        await refuse_unmatched(scope, exchange.receive, exchange.send)

    def _send_once(self, request: Request, context: CallContext) -> Response:
        if self.ended.is_set():
            raise DeadlineError(_ENDED)
        body = b"".join(request.parts)
        exchange = _Exchange(body, self.ended)
        done = asyncio.run_coroutine_threadsafe(self._serve(self._scope_of(request, len(body)), exchange), self._loop)
        try:
            done.result(context.seconds_left())
        except (TimeoutError, CancelledError):
            done.cancel()
            raise DeadlineError(f"no reply within {context.timeout} s") from None
        response = exchange.response
        if response is None:
            raise DeadlineError(_ENDED)
        if exchange.filled < len(response.body):
            raise TransportError("the reply ended early")
        return response


@contextmanager
def open_client(app: Any, context: RequestContext, model: object) -> Iterator[Client]:
    """Give a client with a request's rights and deadline. What it has under way is cancelled when the block ends."""
    client = Client(timeout=None)
    transport = _NestedTransport(app, context, model)
    client._transport = transport
    try:
        yield client
    finally:
        transport.ended.set()
