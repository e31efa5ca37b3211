"""Carries a request through decode, compute and encode, keeping slow work off the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fastapi

from opserve._bodies.compression import inflated
from opserve._bodies.decode import decode, header_length_of
from opserve._bodies.encode import Encoded, encode
from opserve._core.messages import Reply, Request
from opserve._http.responses import TensorResponse
from opserve._settings import Settings
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._deferral import WouldBlockError, without_blocking
from opserve_kernels._errors import TooLargeError

T = TypeVar("T")
_QUICK_BODY_BYTES = 1 << 16
_MAX_CONTROL_BYTES = 1 << 16


def headers_of(request: fastapi.Request) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in request.scope["headers"]}


async def read_body(request: fastapi.Request, headers: Mapping[str, str], limit: int) -> memoryview:
    """The body in one buffer, placed so that its first tensor is aligned."""
    if "content-length" not in headers:
        chunked = bytearray()
        async for chunk in request.stream():
            if len(chunked) + len(chunk) > limit:
                raise TooLargeError(f"the body is over the limit of {limit} bytes")
            chunked += chunk
        return memoryview(chunked)
    size = int(headers["content-length"])
    if size > limit:
        raise TooLargeError(f"the body has {size} bytes; the limit is {limit}")
    body, at = aligned_buffer(size, header_length_of(headers) or 0), 0
    async for chunk in request.stream():
        body[at : at + len(chunk)] = chunk
        at += len(chunk)
    return body[:at]


async def read_control_json(request: fastapi.Request) -> dict[str, Any]:
    """The small JSON body of a route that takes no tensors. It may be empty."""
    headers = headers_of(request)
    body = await read_body(request, headers, _MAX_CONTROL_BYTES)
    body = inflated(body, headers.get("content-encoding", ""), _MAX_CONTROL_BYTES)
    return parse_object(body) if bytes(body).strip() else {}


class Exchange:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # More workers than cores, so that a short request need not wait behind long ones.
        self._workers = ThreadPoolExecutor(4 * settings.threads + 4, "opserve-request")

    async def run(self, work: Callable[[], T], try_here: bool = False) -> T:
        """Run `work` on a worker. With `try_here`, only if it proves slow: the hand-off costs more than a small op."""
        if try_here:
            with contextlib.suppress(WouldBlockError):
                return without_blocking(work)
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def answer(self, http: fastapi.Request, handle: Callable[[Request], Reply]) -> fastapi.Response:
        headers, limit = headers_of(http), self._settings.max_request_bytes
        body = await read_body(http, headers, limit)
        encoding = headers.get("content-encoding", "")

        def work() -> Encoded:
            request, preferences = decode(inflated(body, encoding, limit), headers, http.scope["query_string"])
            return encode(handle(request), preferences, headers.get("accept", ""), self._settings.max_memory_bytes)

        return TensorResponse(await self.run(work, try_here=len(body) <= _QUICK_BODY_BYTES and not encoding))

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
