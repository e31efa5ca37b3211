"""Gives the queues their turns on the threads. Only the event loop calls this."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from opserve._errors import OverloadedError
from opserve._scheduler.queues import Job, Queue
from opserve_kernels._api import RESPONSIVE, Allowance

LIGHT_BYTES = 1 << 26  # Passes over this much take a few milliseconds.
_RESPONSIVE_WITH_BLAS = RESPONSIVE._replace(may_spin=True)
_MAX_THREADS = 4096  # The queues' own limits are what bounds the threads, which start only as they are needed.


class WorkQueue(Queue[Job[Any]]):
    """A queue for any work that fits its allowance."""

    def __init__(self, max_running: int, threads: int, scan_bytes: float, may_spin: bool) -> None:
        super().__init__(max_running, threads)
        self.allowance, self.is_light = Allowance(scan_bytes, may_spin=may_spin), scan_bytes <= LIGHT_BYTES


class Scheduler:
    def __init__(self, cores: int, max_queued: int) -> None:
        self.cores, workers = cores, 4 * cores + 4
        self._work_queues = {
            # Light work has more workers than there are cores, since some of it waits for the disk.
            (False, False): WorkQueue(workers, 0, LIGHT_BYTES, may_spin=False),
            (False, True): WorkQueue(1, 0, LIGHT_BYTES, may_spin=True),
            (True, False): WorkQueue(cores, 1, math.inf, may_spin=False),
            (True, True): WorkQueue(1, cores, math.inf, may_spin=True),
        }
        self._queues_by_kind: WeakValueDictionary[Hashable, Queue[Any]] = WeakValueDictionary()
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "opserve-worker")
        self._max_jobs = workers + max_queued
        self._rotation: dict[Queue[Any], None] = {}  # These have jobs waiting, and the first has the next turn.
        self._load = self._running_jobs = self.queued = 0
        self.loop_allowance = _RESPONSIVE_WITH_BLAS

    def queue_for(self, scan_bytes: int, spins: bool = False) -> WorkQueue:
        return self._work_queues[scan_bytes > LIGHT_BYTES, spins]

    def queue_of(self, kind: Hashable, make: Callable[[], Queue[Any]]) -> Queue[Any]:
        """Return the queue for jobs that can run as one. It lasts while any of them is waiting or running."""
        return self._queues_by_kind.get(kind) or self._queues_by_kind.setdefault(kind, make())

    def check_room(self) -> None:
        if self._running_jobs + self.queued >= self._max_jobs:
            raise OverloadedError(f"the workers are busy, and {self.queued} requests are queued; see --max-queued")

    def has_room(self, queue: Queue[Any]) -> bool:
        """Return whether a queue may start a run. One with nothing running always may, so nothing can wedge it."""
        if not queue.running:
            return True
        load = self._load - queue.load(queue.running) + queue.load(queue.running + 1)
        return queue.running < queue.max_running and (not queue.threads or load <= self.cores)

    def submit(self, queue: Queue[Any], job: Job[Any]) -> None:
        queue.waiting.append(job)
        self.queued += 1
        self._rotation[queue] = None
        self.dispatch()

    def withdraw(self, queue: Queue[Any], job: Job[Any]) -> None:
        if job in queue.waiting:
            queue.waiting.remove(job)
            self.queued -= 1
        if not queue.waiting:
            self._rotation.pop(queue, None)

    def dispatch(self) -> None:
        """Start all that may start, one run for each queue in turn."""
        while any(self._start_a_run(queue) for queue in [*self._rotation] if self.has_room(queue)):
            pass

    def _start_a_run(self, queue: Queue[Any]) -> bool:
        if not (taken := queue.take()):
            return False
        self.queued -= len(taken)
        del self._rotation[queue]
        if queue.waiting:
            self._rotation[queue] = None
        if jobs := [job for job in taken if not job.started.cancelled()]:
            self._count_run(queue, jobs, 1)
            now = time.monotonic()
            for job in jobs:
                job.started_at = now
                job.started.set_result(None)
            self._threads.submit(self._run, asyncio.get_running_loop(), queue, jobs)
        return True

    def _count_run(self, queue: Queue[Any], jobs: Sequence[Job[Any]], change: int) -> None:
        self._load += queue.load(queue.running + change) - queue.load(queue.running)
        self._running_jobs += change * len(jobs)
        queue.running += change
        # While a worker has BLAS's threads, a call on the event loop would wait for them.
        is_spinning = self._work_queues[False, True].running or self._work_queues[True, True].running
        self.loop_allowance = RESPONSIVE if is_spinning else _RESPONSIVE_WITH_BLAS

    def _run(self, loop: asyncio.AbstractEventLoop, queue: Queue[Any], jobs: Sequence[Job[Any]]) -> None:
        try:
            queue.run(jobs)
        except Exception as error:  # This is a bug in a queue, which must not leave its callers waiting.
            for job in jobs:
                job.outcome = error
        loop.call_soon_threadsafe(self._finish, queue, jobs)

    def _finish(self, queue: Queue[Any], jobs: Sequence[Job[Any]]) -> None:
        self._count_run(queue, jobs, -1)
        for job in jobs:
            job.finished.set_result(None)
        queue.note_finished(jobs)
        self.dispatch()

    def close(self) -> None:
        self._threads.shutdown()
