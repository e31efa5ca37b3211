"""Carries a request through decode, compute and encode, keeping slow work off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.types import Receive, Scope

from opserve._bodies.compression import inflated
from opserve._bodies.decode import decode
from opserve._bodies.encode import Encoded, encode
from opserve._core.messages import Reply, Request
from opserve._http.receiving import at_most, headers_of, read_body
from opserve._http.responses import TensorResponse
from opserve._settings import Settings
from opserve_kernels._deferral import WouldBlockError, without_blocking

T = TypeVar("T")


class Exchange:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # More workers than cores, so that a short request need not wait behind long ones.
        self._workers = ThreadPoolExecutor(4 * settings.threads + 4, "opserve-request")

    async def run(self, work: Callable[[], T], try_here: bool = False) -> T:
        """Run `work` on a worker. With `try_here`, only if it proves slow: the hand-off costs more than a small op."""
        if try_here:
            try:
                return without_blocking(work)
            except WouldBlockError:
                pass
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def answer(self, scope: Scope, receive: Receive, handle: Callable[[Request], Reply]) -> TensorResponse:
        received_at = time.monotonic()
        headers, admit = headers_of(scope), at_most(self._settings.max_request_bytes)
        body = await read_body(scope, receive, headers, admit)
        encoding = headers.get("content-encoding", "")

        def work() -> Encoded:
            request, preferences = decode(inflated(body, encoding, admit), headers, scope["query_string"])

            def encoded(reply: Reply) -> Encoded:
                return encode(reply, preferences, headers.get("accept", ""), self._settings.max_memory_bytes)

            request.received_at, request.rehearse = received_at, encoded
            return encoded(handle(request))

        return TensorResponse(await self.run(work, try_here=not encoding))

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
