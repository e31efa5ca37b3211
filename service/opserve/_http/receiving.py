"""Reads request bodies, within their limits."""

from functools import partial
from typing import Any

import numpy as np

from opserve._http.bodies.compression import inflated
from opserve._http.bodies.decode import header_length_of
from opserve._http.request import HttpRequest
from opserve._store.budget import MemoryAccount
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._api import TooLargeError, empty

_MAX_CONTROL_BYTES = 1 << 16


def reserve_body(limit: int, account: MemoryAccount, beside: int, size: int) -> None:
    """Count a body before it is held, or refuse it. The request holds `beside` bytes more."""
    if size > limit:
        raise TooLargeError(f"the body has at least {size} bytes; the limit is {limit}")
    account.hold(beside + size, "the body")


async def read_body(request: HttpRequest, account: MemoryAccount, limit: int, *, kept: bool = False) -> memoryview:
    """Read the body into one buffer, with its first tensor aligned. One that is to be `kept` gets memory of its own."""
    header_length = header_length_of(request.headers) or 0
    if "content-length" not in request.headers:
        chunked = bytearray()
        while chunk := await request.next_chunk():
            reserve_body(limit, account, 0, len(chunked) + len(chunk))
            chunked += chunk
        return memoryview(chunked)
    reserve_body(limit, account, 0, size := int(request.headers["content-length"]))
    chunk = await request.next_chunk()
    if len(chunk) == size and not kept:  # Copying a small tensor that turns out unaligned costs less than placing it.
        return memoryview(chunk)
    body = aligned_buffer(size, header_length, np.empty if kept else empty)
    body[: len(chunk)] = chunk
    if len(chunk) < size:
        await request.read_rest(body[len(chunk) :])
    return body


async def read_control_json(request: HttpRequest, account: MemoryAccount) -> dict[str, Any]:
    """Read the small JSON body of a route that takes no tensors. It may be empty."""
    body, encoding = await read_body(request, account, _MAX_CONTROL_BYTES), request.headers.get("content-encoding", "")
    body = inflated(body, encoding, partial(reserve_body, _MAX_CONTROL_BYTES, account, 0))
    return parse_object(body) if bytes(body).strip() else {}
