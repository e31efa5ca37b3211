"""How a piece of work waits and computes, and what ends its waiting."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from opserve._errors import DeadlineError, RequestCancelledError
from opserve._observe.record import QUEUED, RequestRecord
from opserve._scheduler.queues import Job, Queue
from opserve._scheduler.scheduler import Scheduler, WorkQueue
from opserve_kernels._api import OpError, WouldBlockError, run_within

T = TypeVar("T")


class NeedsFullTurnError(Exception):
    """A request took a short cut to its locks, and has proved too slow or too large for that. It changed nothing."""


class WorkContext:
    """The deadline and the cancellation of a request, or of one of the server's own chores."""

    def __init__(self, scheduler: Scheduler, record: RequestRecord | None = None) -> None:
        self.scheduler = scheduler
        self.record = record or RequestRecord()
        self.deadline: float | None = None  # This is a time on the monotonic clock.
        self.is_cancelled = False
        self.is_committed = record is None  # Nothing may stop or refuse a chore, or a request whose write is under way.
        self.may_use_loop = True  # This is cleared for work that is slow in ways which the kernels cannot see.
        self.is_overtaking = False  # While this is set, a writer is waiting for the request, so it must be quick.
        self._has_had_a_turn = False
        self._on_cancel: Callable[[], object] | None = None

    def cancel(self) -> None:
        """Note that the caller has left."""
        self.is_cancelled = True
        if self._on_cancel is not None:
            self._on_cancel()

    def _reason_to_stop(self) -> OpError:
        if self.is_cancelled:
            return RequestCancelledError("the caller left, or stalled, before the work began")
        return DeadlineError("the request's timeout passed before this work began")

    def check_active(self) -> None:
        if not self.is_committed and (self.is_cancelled or (self.deadline and time.monotonic() > self.deadline)):
            raise self._reason_to_stop()

    async def wait(self, future: asyncio.Future[T]) -> T:
        """Wait for a future. If the caller leaves or the deadline passes, cancel it and raise that as an error."""
        if future.done() or self.is_committed:
            return await future
        self._on_cancel, timer = future.cancel, None
        if self.is_cancelled:
            future.cancel()
        elif self.deadline is not None:
            timer = future.get_loop().call_later(self.deadline - time.monotonic(), future.cancel)
        try:
            return await future
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._reason_to_stop() from None
        finally:
            self._on_cancel = None
            if timer is not None:
                timer.cancel()

    def attempt(self, work: Callable[[], T]) -> T:
        """Do work on the request's behalf, on whichever thread this is."""
        return work()

    async def compute(self, work: Callable[[], T]) -> T:
        """Run work in the cheapest place that it fits: here, on a light worker, or in a queue for heavy work.

        It is started again in the next place when it outgrows one. So it must change nothing before its last slow
        step, or be able to go on from there.
        """
        scan_bytes, spins = 0, False
        if self.may_use_loop:
            try:
                return self.attempt(partial(run_within, self.scheduler.loop_allowance, work))
            except WouldBlockError as needs:
                scan_bytes, spins = needs.scan_bytes, needs.spins
        while True:
            queue = self.scheduler.queue_for(scan_bytes, spins)
            try:
                return await self._run_on(queue, partial(run_within, queue.allowance, work))
            except WouldBlockError as needs:
                scan_bytes, spins, ready = max(scan_bytes, needs.scan_bytes), spins or needs.spins, needs.ready
            await self.wait_for_compiler(ready)

    async def wait_for_compiler(self, ready: Future[Any] | None) -> None:
        if ready is not None:
            self.check_may_be_slow()
            await self.wait(asyncio.wrap_future(ready))

    async def on_worker(self, work: Callable[[], T], scan_bytes: int = 0) -> T:
        """Run work exactly once, off the event loop. It takes about as long as a pass over `scan_bytes`."""
        return await self._run_on(self.scheduler.queue_for(scan_bytes), work)

    async def _run_on(self, queue: WorkQueue, work: Callable[[], T]) -> T:
        if not queue.is_light:
            self.check_may_be_slow()
        return await self.run_job(queue, Job(partial(self.attempt, work)))

    def check_may_be_slow(self) -> None:
        if self.is_overtaking:
            raise NeedsFullTurnError

    async def run_job(self, queue: Queue[Any], job: Job[T]) -> T:
        """Queue a job, and return its result. Once it has started, this waits for it: it may be using locked data."""
        scheduler = self.scheduler
        self.check_active()
        if not (self._has_had_a_turn or self.is_committed or (scheduler.has_room(queue) and not queue.waiting)):
            scheduler.check_room()
        self._has_had_a_turn, phase = True, self.record.enter(QUEUED)
        scheduler.submit(queue, job)
        try:
            await self.wait(job.started)
        finally:
            self.record.enter(phase)
            if job.started.cancelled():
                scheduler.withdraw(queue, job)
        self._on_cancel = job.abandon
        if self.is_cancelled:
            job.abandon()
        await job.finished
        self._on_cancel = None
        return job.take_outcome()
