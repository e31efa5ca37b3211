"""Passes an HTTP request on to the worker that owns the tensors and tables, and its reply back."""

import asyncio
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from opserve._api.call import HttpCall
from opserve._runtime.link import Head, Link, Message
from opserve_client._wire.messages import HEADER_LENGTH
from opserve_client._wire.tensors import Buffer

_PASSED_ON = ("accept", "content-type", "idempotency-key", HEADER_LENGTH)
_FRAMING = ("content-encoding", "content-length")
_SET_HERE = ("connection", "content-length", "date", "x-request-id")


def _encoded_path(call: HttpCall) -> str:
    """Return the path within this app. `call.path` has lost any last slash, which a column's name may have."""
    column = call.scope["path_params"].get("column", "")
    return quote(call.path) + ("%2F" if column.endswith("/") else "")


def _message(call: HttpCall, parts: Sequence[Buffer], more_headers: Mapping[str, str]) -> Message:
    query = call.scope["query_string"].decode("latin-1")
    target = _encoded_path(call) + (f"?{query}" if query else "")
    headers = {name: call.headers[name] for name in _PASSED_ON if name in call.headers}
    return Message(call.method, target, parts, {**headers, **more_headers})


async def _relay_reply(call: HttpCall, link: Link, head: Head) -> None:
    headers = {name: value for name, value in head.headers.items() if name not in _SET_HERE}
    await call.start_reply(head.status, headers, head.length)
    left = 0 if call.method == "HEAD" else head.length
    while left and not call.is_lost:
        piece = await link.read_some(left)
        left -= len(piece)
        await call.write([piece])
    if left:
        link.abort()


async def forward_body(call: HttpCall, parts: Sequence[Buffer], headers: Mapping[str, str] = {}) -> None:
    """Forward a request whose body has been read and inflated."""
    assert call.plane.owner is not None
    async with call.plane.owner.request(_message(call, parts, headers), call.context) as (link, head):
        await _relay_reply(call, link, head)


async def _send_body(call: HttpCall, link: Link, reply: asyncio.Future[Head]) -> None:
    is_chunked = "content-length" not in call.headers
    while call.has_more_body:
        chunk = await call.next_chunk()
        if reply.done():  # The owner has refused it.
            return
        if chunk:
            await link.write([b"%x\r\n" % len(chunk), chunk, b"\r\n"] if is_chunked else [chunk])
    if is_chunked:
        await link.write([b"0\r\n\r\n"])


async def forward(call: HttpCall) -> None:
    """Forward a request whose body has not been read. That passes in pieces, so an upload may fill the budget."""
    if not call.has_more_body:
        await forward_body(call, [])
        return
    assert call.plane.owner is not None
    headers = {name: call.headers[name] for name in _FRAMING if name in call.headers}
    if "content-length" not in headers:
        headers["transfer-encoding"] = "chunked"
    headers["expect"] = "100-continue"  # The owner may then refuse it before any of the body is read.
    async with call.plane.owner.request(_message(call, [], headers), call.context) as (link, head):
        if head.status == 100:
            reply = asyncio.create_task(link.read_head())
            try:
                await _send_body(call, link, reply)
                head = await call.context.wait(reply)
            finally:
                if not reply.cancel() and not reply.cancelled():
                    reply.exception()  # If it failed, so did the sending, whose error is the one that is raised.
        is_cut_short = call.has_more_body
        await _relay_reply(call, link, head)
        if is_cut_short:
            link.abort()
