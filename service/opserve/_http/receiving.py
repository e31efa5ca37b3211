"""Reads request bodies, within their limits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve._bodies.compression import inflated
from opserve._bodies.decode import header_length_of
from opserve._errors import RequestCancelledError
from opserve._http.visit import HttpRequest
from opserve._store.budget import MemoryAccount
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._errors import TooLargeError
from opserve_kernels._memory import empty

_MAX_CONTROL_BYTES = 1 << 16


def within(limit: int, account: MemoryAccount, beside: int = 0) -> Callable[[int], None]:
    """Admits a body of some size, or refuses it before it is held. The request holds `beside` bytes more."""

    def admit(size: int) -> None:
        if size > limit:
            raise TooLargeError(f"the body has at least {size} bytes; the limit is {limit}")
        account.hold(beside + size, "the body")

    return admit


async def _next_chunk(visit: HttpRequest) -> tuple[bytes, bool]:
    """A chunk of the body, and whether more is to come."""
    message = await visit.receive()
    if message["type"] == "http.disconnect":
        raise RequestCancelledError
    visit.record.received += len(message["body"])
    return message["body"], message["more_body"]


async def read_body(visit: HttpRequest, limit: int, *, kept: bool = False) -> memoryview:
    """The body in one buffer, with its first tensor aligned. One that is to be `kept` gets memory of its own."""
    admit, header_length = within(limit, visit.account), header_length_of(visit.headers) or 0
    if "content-length" not in visit.headers:
        chunked, more = bytearray(), True
        while more:
            chunk, more = await _next_chunk(visit)
            admit(len(chunked) + len(chunk))
            chunked += chunk
        return memoryview(chunked)
    admit(size := int(visit.headers["content-length"]))
    chunk, more = await _next_chunk(visit)
    if not more and not kept:  # Small: copying a tensor that turns out unaligned costs less than placing it.
        return memoryview(chunk)
    body = aligned_buffer(size, header_length, np.empty if kept else empty)
    body[: len(chunk)] = chunk
    if len(chunk) < size and not await visit.connection.read_rest(body[len(chunk) :]):
        raise RequestCancelledError
    visit.record.received = size
    return body


async def read_control_json(visit: HttpRequest) -> dict[str, Any]:
    """The small JSON body of a route that takes no tensors. It may be empty."""
    body = await read_body(visit, _MAX_CONTROL_BYTES)
    body = inflated(body, visit.headers.get("content-encoding", ""), within(_MAX_CONTROL_BYTES, visit.account))
    return parse_object(body) if bytes(body).strip() else {}
