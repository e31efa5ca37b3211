"""Reads request bodies, within their limits."""

from collections.abc import Callable, Mapping
from typing import Any

import fastapi

from opserve._bodies.compression import inflated
from opserve._bodies.decode import header_length_of
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._errors import TooLargeError

_MAX_CONTROL_BYTES = 1 << 16


def headers_of(request: fastapi.Request) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in request.scope["headers"]}


def at_most(limit: int) -> Callable[[int], None]:
    def admit(size: int) -> None:
        if size > limit:
            raise TooLargeError(f"the body has at least {size} bytes; the limit is {limit}")

    return admit


async def read_body(request: fastapi.Request, headers: Mapping[str, str], admit: Callable[[int], None]) -> memoryview:
    """The body in one buffer, with its first tensor aligned. `admit(size)` may refuse it before it is held."""
    if "content-length" not in headers:
        chunked = bytearray()
        async for chunk in request.stream():
            admit(len(chunked) + len(chunk))
            chunked += chunk
        return memoryview(chunked)
    size = int(headers["content-length"])
    admit(size)
    body, at = aligned_buffer(size, header_length_of(headers) or 0), 0
    async for chunk in request.stream():
        body[at : at + len(chunk)] = chunk
        at += len(chunk)
    return body[:at]


async def read_control_json(request: fastapi.Request) -> dict[str, Any]:
    """The small JSON body of a route that takes no tensors. It may be empty."""
    headers, admit = headers_of(request), at_most(_MAX_CONTROL_BYTES)
    body = inflated(await read_body(request, headers, admit), headers.get("content-encoding", ""), admit)
    return parse_object(body) if bytes(body).strip() else {}
