"""Chooses where work runs, from its cost, and shares the threads among the queues."""

import asyncio
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from opserve._runtime.errors import OverloadedError
from opserve._runtime.queues import Job, Queue
from opserve_kernels._api import Caller, Cost, this_thread
from opserve_kernels._api.compiling import Compiler

T = TypeVar("T")
EVENT_LOOP_BYTES = 1 << 22  # A pass over this much takes a fraction of a millisecond.
LIGHT_BYTES = 1 << 26  # A pass over this much takes a few milliseconds.
_MAX_THREADS = 4096  # The queues' own limits are what bounds the threads, which start only as they are needed.
_MAX_SIGNATURES = 1 << 16


class Scheduler:
    """Only the event loop calls this, except where a method says otherwise."""

    def __init__(self, cores: int, max_queued: int, compiler: Compiler | None = None) -> None:
        self.cores = cores
        self.compiler = compiler
        self.max_queued = max_queued
        self.queued = 0
        light_threads = 4 * cores + 4  # There are more than there are cores, since some light work waits for the disk.
        self._light = Queue[Job[Any]](light_threads, threads=0)
        self._heavy = Queue[Job[Any]](cores, threads=1)
        self._light_on_all_cores = Queue[Job[Any]](1, threads=0)
        self._heavy_on_all_cores = Queue[Job[Any]](1, threads=cores)
        self._queues_by_kind: WeakValueDictionary[Hashable, Queue[Any]] = WeakValueDictionary()
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "opserve-work", self._set_up_thread)
        self._max_jobs = light_threads + max_queued
        self._rotation: dict[Queue[Any], None] = {}  # These have jobs waiting, and the first is served next.
        self._busy_cores = 0
        self._running_jobs = 0
        self._compiled: set[int] = set()  # Work with these signatures has run, so its loops are loaded.
        self._loop: asyncio.AbstractEventLoop | None = None

    def _set_up_thread(self) -> None:
        this_thread.caller = Caller(self.cores, self.compiler)

    async def in_background(self, work: Callable[[], T]) -> T:
        """Run the server's own slow work, such as a load, on a thread that no queue counts."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def fits_event_loop(self, cost: Cost) -> bool:
        """Return whether work is sure to be so short that handing it to a thread would cost more."""
        if cost.nbytes > EVENT_LOOP_BYTES or cost.may_wait or cost.uses_all_cores:
            return False
        return cost.signature is None or cost.signature in self._compiled

    def note_compiled(self, cost: Cost) -> None:
        if cost.signature is not None:
            if len(self._compiled) >= _MAX_SIGNATURES:
                self._compiled.clear()
            self._compiled.add(cost.signature)

    def queue_for(self, cost: Cost) -> Queue[Job[Any]]:
        if cost.nbytes <= LIGHT_BYTES:
            return self._light_on_all_cores if cost.uses_all_cores else self._light
        return self._heavy_on_all_cores if cost.uses_all_cores else self._heavy

    def queue_of(self, kind: Hashable, make: Callable[[], Queue[Any]]) -> Queue[Any]:
        """Return the queue for jobs that can run as one. It lasts while any of them is waiting or running."""
        return self._queues_by_kind.get(kind) or self._queues_by_kind.setdefault(kind, make())

    def check_room(self) -> None:
        if self._running_jobs + self.queued >= self._max_jobs:
            raise OverloadedError(f"the threads are busy, and {self.queued} requests are queued; see --max-queued")

    def has_room(self, queue: Queue[Any]) -> bool:
        """Return whether a queue may start a run. One with nothing running always may, so nothing can block it."""
        if not queue.running:
            return True
        if queue.running >= queue.max_running:
            return False
        added_cores = queue.load(queue.running + 1) - queue.load(queue.running)
        return not queue.threads or self._busy_cores + added_cores <= self.cores

    def submit(self, queue: Queue[Any], *jobs: Job[Any]) -> None:
        queue.waiting.extend(jobs)
        self.queued += len(jobs)
        self._rotation[queue] = None
        self.dispatch()

    def withdraw(self, queue: Queue[Any], job: Job[Any]) -> None:
        if job in queue.waiting:
            queue.waiting.remove(job)
            self.queued -= 1
        if not queue.waiting:
            self._rotation.pop(queue, None)

    def dispatch(self) -> None:
        """Start all that may start, in round-robin order of the queues."""
        while self._rotation and self._start_next_run():
            pass

    def _start_next_run(self) -> bool:
        for queue in self._rotation:
            taken = queue.take() if self.has_room(queue) else ()
            if taken:
                self._start(queue, taken)
                return True
        return False

    def _start(self, queue: Queue[Any], taken: Sequence[Job[Any]]) -> None:
        self.queued -= len(taken)
        del self._rotation[queue]
        if queue.waiting:
            self._rotation[queue] = None
        jobs = [job for job in taken if not job.started.cancelled()]
        if not jobs:
            return
        self._count_run(queue, 1)
        self._running_jobs += len(jobs)
        for job in jobs:
            job.start()
        self._loop = jobs[0].started.get_loop()
        run = partial(self._run, queue, jobs)
        if not queue.start_run(run, jobs):
            self._threads.submit(run)

    def _count_run(self, queue: Queue[Any], change: int) -> None:
        self._busy_cores += queue.load(queue.running + change) - queue.load(queue.running)
        queue.running += change

    def _on_loop(self, callback: Callable[..., object], *arguments: Any) -> None:
        assert self._loop is not None
        self._loop.call_soon_threadsafe(callback, *arguments)

    @contextmanager
    def standing_aside(self, queue: Queue[Any]) -> Iterator[None]:
        """Free a running job's place in its queue while it only waits. The job's own thread calls this."""
        self._on_loop(self._count_run, queue, -1)
        self._on_loop(self.dispatch)
        try:
            yield
        finally:
            self._on_loop(self._count_run, queue, 1)

    def _run(self, queue: Queue[Any], jobs: Sequence[Job[Any]]) -> None:
        try:
            queue.run(jobs)
        except Exception as error:  # Nothing may leave the callers waiting.
            for job in jobs:
                job.outcome = error
        with suppress(RuntimeError):  # Users' code may outlast the event loop.
            self._on_loop(self._finish, queue, jobs)

    def _finish(self, queue: Queue[Any], jobs: Sequence[Job[Any]]) -> None:
        self._count_run(queue, -1)
        self._running_jobs -= len(jobs)
        for job in jobs:
            if not job.finished.done():  # A caller may give up on users' code.
                job.finished.set_result(None)
        queue.note_finished(jobs)
        self.dispatch()

    def close(self) -> None:
        self._threads.shutdown()
