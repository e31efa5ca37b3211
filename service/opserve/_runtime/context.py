"""What a piece of work carries with it: where it may run, its deadline, its rights and its memory account."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias, TypeVar

from opserve._runtime.budget import MemoryAccount
from opserve._runtime.errors import DeadlineError, ForbiddenError, RequestCancelledError
from opserve._runtime.queues import Job, Queue
from opserve._runtime.record import QUEUED, RequestRecord
from opserve._runtime.scheduler import Scheduler
from opserve_kernels._api import FREE, Caller, Cost, OpError, this_thread

T = TypeVar("T")
LONG_TEXT_BYTES = 1 << 15  # Arguments that came from more text than this are too slow to read on the event loop.
_POLL_SECONDS = 0.05


# This gives the `client` for one call of a Python model, from the call's context and the model.
OpenClient: TypeAlias = Callable[[Any, object], AbstractContextManager[Any]]


class WorkContext(Caller):
    """The deadline and the cancellation of a request, or of the server's own background work."""

    def __init__(self, scheduler: Scheduler, record: RequestRecord | None = None) -> None:
        super().__init__(scheduler.cores, scheduler.compiler)
        self.scheduler = scheduler
        self.record = record or RequestRecord()
        self.deadline: float | None = None  # This is a time on the monotonic clock.
        self.is_cancelled = False
        self.is_committed = record is None  # Nothing may stop background work, or a request that has made its write.
        self.may_use_loop = True  # This is cleared for a request whose every step may be slow.
        self.open_client: OpenClient | None = None
        self.calling_model: object = None  # A Python model has made this request, through its `client`.
        self._was_admitted = False
        self._queue: Queue[Any] | None = None  # The work that `run` was given is running in this.
        self._on_cancel: Callable[[], object] | None = None

    async def run(self, work: Callable[[], T], cost: Cost = FREE) -> T:
        """Run work exactly once: on the event loop if `cost` is low enough, and otherwise on a thread."""
        scheduler = self.scheduler
        if self.may_use_loop and scheduler.fits_event_loop(cost):
            return self.run_here(work)
        queue = self._queue = scheduler.queue_for(cost)
        try:
            result = await self.run_job(queue, Job(partial(self.run_here, work)))
        finally:
            self._queue = None
        scheduler.note_compiled(cost)
        return result

    def run_here(self, work: Callable[[], T]) -> T:
        """Run work on the present thread, and charge what it allocates to this context."""
        previous = this_thread.caller
        this_thread.caller = self
        try:
            return work()
        finally:
            this_thread.caller = previous

    async def run_job(self, queue: Queue[Any], job: Job[T]) -> T:
        """Queue a job, and return its result. Once it has started, this waits for it: it may be using locked data."""
        self.check_active()
        if self.may_use_loop and queue.fits_event_loop(job):
            job.start()
            queue.run([job])
            queue.note_finished([job])
            return job.take_outcome()
        self._submit(queue, job)
        return await self._outcome(queue, job)

    async def run_jobs(self, queue: Queue[Any], jobs: Sequence[Job[T]]) -> list[T]:
        """Queue jobs together, so that they may run side by side. If one fails, those still waiting are dropped."""
        self.check_active()
        self._submit(queue, *jobs)
        try:
            return [await self._outcome(queue, job) for job in jobs]
        except Exception:
            started = [job for job in jobs if job.started.done() and not job.started.cancelled()]
            for job in jobs:
                job.started.cancel()
                self.scheduler.withdraw(queue, job)
            for job in started:
                job.abandon()
            for job in started:
                await job.finished
            raise

    def _submit(self, queue: Queue[Any], *jobs: Job[Any]) -> None:
        scheduler = self.scheduler
        if not (self._was_admitted or self.is_committed) and (queue.waiting or not scheduler.has_room(queue)):
            scheduler.check_room()
        self._was_admitted = True
        scheduler.submit(queue, *jobs)

    async def _outcome(self, queue: Queue[Any], job: Job[T]) -> T:
        phase = self.record.enter(QUEUED)
        try:
            await self.wait(job.started)
        finally:
            self.record.enter(phase)
            if job.started.cancelled():
                self.scheduler.withdraw(queue, job)
        self._on_cancel = job.abandon
        if self.is_cancelled:
            job.abandon()
        await job.finished
        self._on_cancel = None
        return job.take_outcome()

    async def wait(self, future: asyncio.Future[T]) -> T:
        """Wait for a future. If the caller leaves or the deadline passes, cancel it and raise that as an error."""
        if future.done() or self.is_committed:
            return await future
        self._on_cancel = future.cancel
        timer = None
        if self.is_cancelled:
            future.cancel()
        elif self.deadline is not None:
            timer = future.get_loop().call_later(self.deadline - time.monotonic(), future.cancel)
        try:
            return await future
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise self._reason_to_stop() from None
        finally:
            self._on_cancel = None
            if timer is not None:
                timer.cancel()

    def wait_for(self, future: futures.Future[T]) -> T:
        """Wait on this thread for the compiler. Other work takes its place in the queue meanwhile."""
        if future.done() or self._queue is None:
            return future.result()
        with self.scheduler.standing_aside(self._queue):
            while futures.wait([future], _POLL_SECONDS).not_done:
                self.check_active()
        return future.result()

    def cancel(self) -> None:
        """Note that the caller has left."""
        self.is_cancelled = True
        if self._on_cancel is not None:
            self._on_cancel()

    def check_active(self) -> None:
        """Raise an error if work that has not begun is no longer wanted."""
        if self.is_committed:
            return
        if self.is_cancelled or (self.deadline is not None and time.monotonic() > self.deadline):
            raise self._reason_to_stop()

    def check_present(self) -> None:
        if self.is_cancelled and not self.is_committed:
            raise RequestCancelledError("the caller left, so its work was stopped")

    def _reason_to_stop(self) -> OpError:
        if self.is_cancelled:
            return RequestCancelledError("the caller left, or stalled, before the work began")
        return DeadlineError("the request's timeout passed before this work began")


class RequestContext(WorkContext):
    """Adds a request's rights and its memory account."""

    def __init__(
        self, scheduler: Scheduler, record: RequestRecord, account: MemoryAccount, may_write: bool, may_store: bool
    ) -> None:
        """`may_write` is the caller's right. `may_store` is false in an app that has nowhere to keep a write."""
        super().__init__(scheduler, record)
        self.account = account
        self.may_write = may_write
        self._may_store = may_store
        self._charging = threading.Lock()  # The parts of a request may run side by side.

    def check_may_manage(self) -> None:
        if not self.may_write:
            raise ForbiddenError("a read key may not load or unload a model")

    def check_may_write(self, what: str = "a tensor or a table") -> None:
        if not self.may_write:
            raise ForbiddenError(f"a read key may not write {what}")
        if not self._may_store:
            raise ForbiddenError(
                f"this app may not write {what}, since it has no data folder;"
                " give create_app data=, or ephemeral=True to keep writes in this one process's memory"
            )

    def charge(self, nbytes: int) -> None:
        if not self.is_committed:  # A refusal after the commit would hide a write that has been made.
            with self._charging:
                self.account.charge(nbytes)
