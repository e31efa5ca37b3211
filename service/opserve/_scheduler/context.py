"""How a piece of work waits and computes, and what ends its waiting."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from opserve._errors import DeadlineError, RequestCancelledError
from opserve._observe.record import QUEUED, RequestRecord
from opserve._scheduler.scheduler import Scheduler
from opserve_kernels._api import OpError, WouldBlockError, run_nonblocking

T = TypeVar("T")


class WorkContext:
    """The deadline and the cancellation of a request, or of one of the server's own chores."""

    def __init__(self, scheduler: Scheduler, record: RequestRecord | None = None) -> None:
        self.scheduler = scheduler
        self.record = record or RequestRecord()
        self.deadline: float | None = None  # This is a time on the monotonic clock.
        self.is_cancelled = False
        self.is_committed = record is None  # Nothing may stop or refuse a chore, or a request whose write is under way.
        self.may_use_loop = True  # This is cleared for work that is slow in ways which the kernels cannot see.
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

    def _attempt(self, work: Callable[[], T]) -> T:
        return work()

    async def compute(self, work: Callable[[], T]) -> T:
        """Run work here if it proves quick, and otherwise on a worker: the hand-off costs more than a small op.

        So the work must change nothing before its last slow step, or be able to go on from there.
        """
        if self.may_use_loop:
            try:
                return self._attempt(partial(run_nonblocking, work))
            except WouldBlockError:
                pass
        return await self.on_worker(work)

    async def on_worker(self, work: Callable[[], T]) -> T:
        if not (self._has_had_a_turn or self.is_committed):
            self.scheduler.check_room()
        self._has_had_a_turn, phase, turn = True, self.record.enter(QUEUED), self.scheduler.join()

        def start() -> T:
            self.record.enter(phase)
            self.check_active()
            return self._attempt(work)

        try:
            await self.wait(turn)
            return await self.scheduler.on_thread(start)
        finally:
            self.scheduler.leave(turn)
