"""Carries a request through decode, compute and encode, keeping slow work off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opserve._bodies.alignment import with_tensor_aligned
from opserve._bodies.compression import inflated
from opserve._bodies.decode import decode
from opserve._bodies.encode import Encoded, encode
from opserve._core.messages import Reply, Request
from opserve._errors import OverloadedError, RequestCancelledError
from opserve._http.receiving import read_body, within
from opserve._http.responses import send_encoded
from opserve._http.visit import HttpRequest
from opserve._observe.record import COMPUTING, DECODING, ENCODING, QUEUED
from opserve._settings import Settings
from opserve_kernels._blocking import WouldBlockError, run_nonblocking
from opserve_kernels._memory import meter

T = TypeVar("T")
_LARGE_BODY = 1 << 22  # A body of this size will need a worker.


class Exchange:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # More workers than cores, so that a short request need not wait behind long ones.
        self._worker_count = 4 * settings.threads + 4
        self._workers = ThreadPoolExecutor(self._worker_count, "opserve-request")
        self._handed_over = 0

    @property
    def queued(self) -> int:
        return max(self._handed_over - self._worker_count, 0)

    def _check_queue(self) -> None:
        if self._handed_over >= self._worker_count + self._settings.max_queued:
            raise OverloadedError(f"every worker is busy, and {self.queued} requests are queued; see --max-queued")

    async def on_worker(self, work: Callable[[], T]) -> T:
        """For a request that is under way, and so is never refused."""
        self._handed_over += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, work)
        finally:
            self._handed_over -= 1

    async def run(self, visit: HttpRequest, work: Callable[[], T], try_here: bool = False) -> T:
        """Run `work` on a worker. With `try_here`, only if it proves slow: the hand-off costs more than a small op."""
        account, held = visit.account, visit.account.held

        def metered() -> T:
            meter.charge = account.charge
            try:
                return work()
            finally:
                meter.charge = None

        if try_here:
            try:
                return run_nonblocking(metered)
            except WouldBlockError:
                account.shrink_to(held)
        self._check_queue()
        queued_at = time.monotonic()

        def unless_abandoned() -> T:
            visit.record.seconds[QUEUED] = time.monotonic() - queued_at
            if visit.is_cancelled():
                raise RequestCancelledError
            return metered()

        return await self.on_worker(unless_abandoned)

    async def _reply(self, visit: HttpRequest, handle: Callable[[Request], Reply], is_upload: bool) -> Encoded:
        settings, headers, account, seconds = self._settings, visit.headers, visit.account, visit.record.seconds
        limit = settings.max_memory_bytes if is_upload else settings.max_request_bytes
        if int(headers.get("content-length", 0)) > _LARGE_BODY and int(headers["content-length"]) <= limit:
            self._check_queue()
        body = await read_body(visit, limit, kept=is_upload)
        encoding, accept = headers.get("content-encoding", ""), headers.get("accept", "")

        def work() -> Encoded:
            started, rehearsed = time.monotonic(), False
            plain = inflated(body, encoding, within(limit, account, beside=2 * len(body))) if encoding else body
            if is_upload:
                plain = with_tensor_aligned(plain, headers)
            request, preferences = decode(plain, headers, visit.scope["query_string"])

            def check_encodable(reply: Reply) -> None:
                nonlocal rehearsed
                encode(reply, preferences, accept, settings.max_memory_bytes)
                rehearsed = True

            request.body, request.account, request.may_write = plain, account, visit.may_write
            request.received_at, request.is_cancelled, request.check_encodable = (
                visit.record.started,
                visit.is_cancelled,
                check_encodable,
            )
            decoded = time.monotonic()
            seconds[DECODING] += decoded - started
            try:
                reply = handle(request)
            finally:
                seconds[COMPUTING] += (computed := time.monotonic()) - decoded
            if rehearsed:  # Its memory is counted, and after a write nothing may be refused.
                meter.charge = None
            encoded = encode(reply, preferences, accept, settings.max_memory_bytes)
            seconds[ENCODING] += time.monotonic() - computed
            return encoded

        return await self.run(visit, work, try_here=not (encoding or is_upload))

    async def answer(self, visit: HttpRequest, handle: Callable[[Request], Reply], is_upload: bool = False) -> None:
        """An upload's body is bounded by the budget alone, and gets memory that it may keep."""
        await send_encoded(visit, await self._reply(visit, handle, is_upload))

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
