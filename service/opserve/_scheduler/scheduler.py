"""The worker threads, and the queue for them. Only the event loop calls this."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opserve._errors import OverloadedError

T = TypeVar("T")


class Scheduler:
    def __init__(self, cores: int, max_queued: int) -> None:
        # There are more workers than cores, so that a short request need not wait behind long ones.
        self._idle_workers = 4 * cores + 4
        self._threads = ThreadPoolExecutor(self._idle_workers, "opserve-worker")
        self._max_queued = max_queued
        self._waiting: deque[asyncio.Future[None]] = deque()

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        if not self._idle_workers and self.queued >= self._max_queued:
            raise OverloadedError(f"every worker is busy, and {self.queued} requests are queued; see --max-queued")

    def join(self) -> asyncio.Future[None]:
        """Return a future that completes when it is the caller's turn. The caller must then `leave`."""
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._start_turns()
        return turn

    def leave(self, turn: asyncio.Future[None]) -> None:
        if not turn.cancelled():
            self._idle_workers += 1
        elif turn in self._waiting:
            self._waiting.remove(turn)
        self._start_turns()

    def _start_turns(self) -> None:
        while self._waiting and self._idle_workers:
            if not (turn := self._waiting.popleft()).cancelled():
                self._idle_workers -= 1
                turn.set_result(None)

    def on_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    def close(self) -> None:
        self._threads.shutdown()
