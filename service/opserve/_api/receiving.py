"""Reads request bodies, within their limits."""

from functools import partial
from typing import Any

import numpy as np

from opserve._api.bodies.alignment import with_tensor_aligned
from opserve._api.bodies.compression import inflated
from opserve._api.bodies.decode import header_length_of
from opserve._api.call import HttpCall
from opserve._runtime.budget import MemoryAccount
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import WireError, aligned_buffer
from opserve_kernels._api import TEXT_COST, WAITS, Cost, TooLargeError, empty

_MAX_CONTROL_BYTES = 1 << 16
_LARGE_BODY = 1 << 22  # A body of this size will need a thread.
_DIRECT_BYTES = 1 << 17  # Less than this is not worth reading past the HTTP parser.


def _reserve(limit: int, account: MemoryAccount, beside: int, size: int) -> None:
    """Count a body before it is held, or refuse it. The request holds `beside` bytes more."""
    if size > limit:
        raise TooLargeError(f"the body has at least {size} bytes; the limit is {limit}")
    account.hold(beside + size, "the body")


async def _read_growing(call: HttpCall, limit: int, first: bytes) -> memoryview:
    body = bytearray()
    chunk = first
    while True:
        _reserve(limit, call.context.account, 0, len(body) + len(chunk))
        body += chunk
        if not call.has_more_body:
            return memoryview(body)
        chunk = await call.next_chunk()


async def _fill(call: HttpCall, body: memoryview, first: bytes) -> None:
    filled = 0
    chunk = first
    while filled + len(chunk) <= len(body):
        body[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
        if not call.has_more_body:
            if filled == len(body):
                return
            break
        if call.connection is not None and len(body) - filled >= _DIRECT_BYTES:
            call.connection.read_rest_into(body[filled:])
            call.record.received += len(body) - filled
            filled = len(body)
        chunk = await call.next_chunk()
    raise WireError("the body's length is not its Content-Length")  # Only middleware can bring this about.


async def _read_as_sent(call: HttpCall, limit: int, is_kept: bool) -> memoryview:
    """Read the body into one buffer, with its first tensor aligned. One that `is_kept` gets memory of its own."""
    header_length = header_length_of(call.headers) or 0
    declared = call.headers.get("content-length")
    if declared is None:
        body = await _read_growing(call, limit, await call.next_chunk())
    else:
        size = int(declared)
        if _LARGE_BODY < size <= limit:
            call.context.scheduler.check_room()
        _reserve(limit, call.context.account, 0, size)
        first = await call.next_chunk()
        if len(first) == size and not (is_kept or call.has_more_body):
            body = memoryview(first)  # Copying a small tensor that turns out unaligned costs less than placing it.
        else:
            body = aligned_buffer(size, header_length, np.empty if is_kept else empty)
            await _fill(call, body, first)
    call.watch_for_disconnect()
    return body


async def read_body(call: HttpCall, is_upload: bool = False) -> memoryview:
    """Read and inflate the body. That of an upload is bounded by the budget alone, and gets memory it may keep."""
    settings = call.plane.settings
    context = call.context
    limit = settings.max_memory_bytes if is_upload else settings.max_request_bytes
    body = await _read_as_sent(call, limit, is_upload)
    encoding = call.headers.get("content-encoding")
    if encoding:
        reserve = partial(_reserve, limit, context.account, 2 * len(body))
        cost = Cost(TEXT_COST * len(body), may_wait=True)  # Only the inflating shows how much there is.
        body = await context.run(partial(inflated, body, encoding, reserve), cost)
    if is_upload:
        body = await context.run(partial(with_tensor_aligned, body, call.headers), WAITS)
    return body


async def read_control_json(call: HttpCall) -> dict[str, Any]:
    """Read the small JSON body of a route that takes no tensors. It may be empty."""
    body = await _read_as_sent(call, _MAX_CONTROL_BYTES, False)
    reserve = partial(_reserve, _MAX_CONTROL_BYTES, call.context.account, 0)
    body = inflated(body, call.headers.get("content-encoding", ""), reserve)
    return parse_object(body) if bytes(body).strip() else {}
