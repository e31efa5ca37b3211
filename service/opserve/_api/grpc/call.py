"""Presents a gRPC call, or one message of a stream, to the data plane."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import grpc
from starlette.requests import Request

from opserve._runtime.context import RequestContext
from opserve._runtime.record import DISCONNECTED, RequestRecord
from opserve._server.plane import DataPlane
from opserve._server.refusals import Refusal

Work: TypeAlias = Callable[["GrpcCall"], Awaitable[bytes]]
_STATUSES = {
    "invalid_argument": grpc.StatusCode.INVALID_ARGUMENT,
    "unsupported": grpc.StatusCode.UNIMPLEMENTED,
    "unauthenticated": grpc.StatusCode.UNAUTHENTICATED,
    "forbidden": grpc.StatusCode.PERMISSION_DENIED,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "conflict": grpc.StatusCode.ABORTED,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "storage_full": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "disconnected": grpc.StatusCode.CANCELLED,
    "incomplete": grpc.StatusCode.UNKNOWN,
    "overloaded": grpc.StatusCode.UNAVAILABLE,
    "timeout": grpc.StatusCode.DEADLINE_EXCEEDED,
    "internal": grpc.StatusCode.INTERNAL,
}
_MAX_DETAILS_BYTES = 2000  # Escaping may triple them, and clients take 8 KiB of metadata.
_tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only a weak reference.


def details_of(refusal: Refusal) -> str:
    return refusal.message.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")


class GrpcCall:
    """It runs in a task of its own, since gRPC cancels a handler's, and the data plane's work must end in order."""

    context: RequestContext  # This is set once the call has been admitted.
    grant = None

    def __init__(self, plane: DataPlane, rpc: Any, path: str, labels: tuple[str, str], work: Work) -> None:
        self.plane = plane
        self.rpc = rpc
        self.headers: Mapping[str, str] = dict(rpc.invocation_metadata() or ())
        client = rpc.peer().partition(":")[2].rpartition(":")[0].replace("%5B", "").replace("%5D", "")
        self.record = RequestRecord(self.headers.get("x-request-id"), client, "GRPC", path)
        self.record.kind, self.record.name = labels
        self.needs_key = self.record.kind != "probe"
        self.message_ids: list[str] = []  # This has the id of a stream's message, once that has been parsed.
        loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[bytes | Refusal] = loop.create_future()
        self._work = work
        self._ended: asyncio.Future[None] = loop.create_future()
        self._is_admitted = False
        task = loop.create_task(plane.serve(self))
        _tasks.add(task)
        task.add_done_callback(_tasks.remove)

    def as_request(self) -> Request:
        """Present the call to an `authorize` function, with its metadata as the headers."""
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items() if isinstance(value, str)]
        client = self.record.client, 0
        scope = {"type": "http", "method": "POST", "path": self.record.path, "headers": headers, "client": client}
        return Request(scope | {"query_string": b""})

    def end(self, *_: object) -> None:
        """Note that the outcome has been sent, or else that the caller has left or its deadline has passed."""
        if not self._ended.done():
            self._ended.set_result(None)
            if self._is_admitted:
                self.context.cancel()

    async def answer(self, context: RequestContext) -> None:
        self.context = context
        self._is_admitted = True
        if self._ended.done():
            context.cancel()
        try:
            reply = await self._work(self)
        finally:
            del self._work
        context.account.shrink_to(2 * len(reply))
        self.record.sent = len(reply)
        self._settle(200, reply)
        del reply
        await self._ended  # The reply counts against the budget, and as in flight, until it has gone.

    async def refuse(self, refusal: Refusal) -> None:
        self._settle(refusal.status, refusal)

    def _settle(self, status: int, outcome: bytes | Refusal) -> None:
        self.record.status = DISCONNECTED if self._ended.done() else status
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    async def abort(self, refusal: Refusal) -> None:
        trailers = ("opserve-code", refusal.code), ("x-request-id", self.record.id)
        await self.rpc.abort(_STATUSES.get(refusal.code, grpc.StatusCode.UNKNOWN), details_of(refusal), trailers)

    async def reply_or_abort(self) -> bytes:
        self.rpc.add_done_callback(self.end)
        outcome = await self.outcome
        if isinstance(outcome, Refusal):
            await self.abort(outcome)
        assert isinstance(outcome, bytes)
        return outcome
