"""A job, and a queue of jobs that are alike. A subclass of the queue may run several of them as one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Job(Generic[T]):
    """Work for a thread. The event loop makes it, and learns of its end through `finished`."""

    def __init__(self, work: Callable[[], T]) -> None:
        loop = asyncio.get_running_loop()
        self.work = work
        self.queued_at = time.monotonic()
        self.started_at = 0.0
        self.started: asyncio.Future[None] = loop.create_future()  # Cancelling this withdraws the job.
        self.finished: asyncio.Future[None] = loop.create_future()
        self.outcome: list[T] | Exception = []

    def start(self) -> None:
        self.started_at = time.monotonic()
        self.started.set_result(None)

    def settle(self, work: Callable[[], T]) -> None:
        """Make what `work` returns or raises the job's outcome."""
        try:
            self.outcome = [work()]
        except Exception as error:
            self.outcome = error

    def take_outcome(self) -> T:
        """Return the result or raise the error, and keep neither, nor the work: they may hold much memory."""
        del self.work
        try:
            if isinstance(self.outcome, Exception):
                raise self.outcome
            return self.outcome[0]
        finally:
            self.outcome = []

    def abandon(self) -> None:
        """Note that the caller has left after the job's start. Work that can stop early may do so."""


J = TypeVar("J", bound=Job[Any])


class Queue(Generic[J]):
    """Jobs run in order of arrival. `threads` is how many cores one run takes, and 0 for work that does not count."""

    def __init__(self, max_running: int, threads: int) -> None:
        self.max_running = max_running
        self.threads = threads
        self.running = 0
        self.waiting: deque[J] = deque()

    def load(self, running: int) -> int:
        """Return the cores that so many runs take. They share one pool of threads."""
        return max(running, self.threads) if running and self.threads else 0

    def fits_event_loop(self, job: J) -> bool:
        """Return whether a job is sure to be so short that it need not be queued."""
        return False

    def take(self) -> Sequence[J]:
        """Remove the jobs for the next run, on the event loop. With none, the queue is asked again later."""
        return [self.waiting.popleft()]

    def start_run(self, run: Callable[[], None], jobs: Sequence[J]) -> bool:
        """Start a run on a thread of the queue's own, or return False to leave that to the scheduler."""
        return False

    def run(self, jobs: Sequence[J]) -> None:
        """Settle each job, on a thread."""
        for job in jobs:
            job.settle(job.work)

    def note_finished(self, jobs: Sequence[J]) -> None:
        """Account for a run, on the event loop."""
