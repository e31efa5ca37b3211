"""Reads request bodies, within their limits."""

from collections.abc import Callable, Mapping
from typing import Any

import fastapi
import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from opserve._bodies.compression import inflated
from opserve._bodies.decode import header_length_of
from opserve._http.connection import READ_REST
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._errors import TooLargeError
from opserve_kernels._memory import empty

_MAX_CONTROL_BYTES = 1 << 16


def headers_of(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def at_most(limit: int) -> Callable[[int], None]:
    def admit(size: int) -> None:
        if size > limit:
            raise TooLargeError(f"the body has at least {size} bytes; the limit is {limit}")

    return admit


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    """A chunk of the body, and whether more is to come."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)


async def read_body(
    scope: Scope, receive: Receive, headers: Mapping[str, str], admit: Callable[[int], None], *, kept: bool = False
) -> memoryview:
    """The body in one buffer, with its first tensor aligned.

    `admit(size)` may refuse it before it is held. A body that is to be `kept` gets memory of its own.
    """
    if "content-length" not in headers:
        chunked, more = bytearray(), True
        while more:
            chunk, more = await _next_chunk(receive)
            admit(len(chunked) + len(chunk))
            chunked += chunk
        return memoryview(chunked)
    size = int(headers["content-length"])
    admit(size)
    header_length = header_length_of(headers) or 0
    chunk, more = await _next_chunk(receive)
    if not more and not kept:  # Small: copying a tensor that turns out unaligned costs less than placing it.
        return memoryview(chunk)
    body, at = aligned_buffer(size, header_length, np.empty if kept else empty), len(chunk)
    body[:at] = chunk
    if more and at < size and READ_REST in scope:
        if not await scope[READ_REST](body[at:]):
            raise ClientDisconnect
        return body
    while more:
        chunk, more = await _next_chunk(receive)
        body[at : at + len(chunk)] = chunk
        at += len(chunk)
    return body[:at]


async def read_control_json(request: fastapi.Request) -> dict[str, Any]:
    """The small JSON body of a route that takes no tensors. It may be empty."""
    headers, admit = headers_of(request.scope), at_most(_MAX_CONTROL_BYTES)
    body = await read_body(request.scope, request.receive, headers, admit)
    body = inflated(body, headers.get("content-encoding", ""), admit)
    return parse_object(body) if bytes(body).strip() else {}
