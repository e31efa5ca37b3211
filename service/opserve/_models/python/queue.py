"""A Python model's queue. Its function runs once for each call, and may never return."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opserve._models.batching import BatchRules, NotBatchedError
from opserve._models.python.threads import DaemonThreads, Watched
from opserve._models.queue import ModelJob, ModelQueue
from opserve._runtime.errors import DeadlineError, OverloadedError, RequestCancelledError
from opserve._runtime.user_code import CodeError
from opserve_kernels._api import Array, OpError

if TYPE_CHECKING:
    from opserve._models.python.model import PythonModel


class PythonJob(ModelJob):
    """Unlike other jobs, its caller need not wait for its end. It then holds nothing that the function could spoil."""

    model: "PythonModel"
    watched: Watched  # This is set when its run is chosen.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.client: Any = None
        self._is_given_up = False
        self._guard = threading.Lock()

    def start(self) -> None:
        super().start()
        deadline = self.context.deadline
        if deadline is not None:
            timer = self.finished.get_loop().call_later(deadline - time.monotonic(), self._time_out)
            self.finished.add_done_callback(lambda _: timer.cancel())

    def _time_out(self) -> None:
        self.give_up(DeadlineError(f"the request's timeout passed while the model was at {self.watched.line()}"))

    def abandon(self) -> None:
        self.give_up(RequestCancelledError("the caller left while the model ran"))

    def give_up(self, error: Exception) -> None:
        if not self.finished.done():
            with self._guard:
                self._is_given_up = True
                self.outcome = error
            self.finished.set_result(None)

    def settle(self, work: Callable[[], dict[str, Array]]) -> None:
        outcome: list[dict[str, Array]] | Exception
        try:
            outcome = [work()]
        except Exception as error:
            outcome = error
        with self._guard:
            if not self._is_given_up:
                self.outcome = outcome

    @property
    def has_succeeded(self) -> bool:
        return not self._is_given_up and super().has_succeeded

    def charge(self, nbytes: int) -> None:
        with self._guard:
            if not self._is_given_up:  # Its request's account may be closed by now.
                super().charge(nbytes)


def _raise(error: Exception) -> dict[str, Array]:
    raise error


class PythonQueue(ModelQueue):
    def __init__(
        self, max_running: int, rules: BatchRules | None, max_delay_seconds: float, max_seconds: float, folder: Path
    ) -> None:
        super().__init__(max_running, 0, rules, max_delay_seconds)
        self.own_threads = DaemonThreads()
        self._max_seconds = max_seconds
        self._folder = folder
        self._timers: dict[Watched, asyncio.TimerHandle] = {}
        self._overdue: dict[Watched, str] = {}

    @property
    def fault(self) -> str | None:
        """Return why no call can start, if every place is held by one that is overdue."""
        reasons = list(self._overdue.values())
        return reasons[0] if len(reasons) >= self.max_running else None

    def start_run(self, run: Callable[[], None], jobs: Sequence[Any]) -> bool:
        watched = Watched(self._folder)
        for job in jobs:
            job.watched = watched
        self._timers[watched] = asyncio.get_running_loop().call_later(self._max_seconds, self._end_overdue, jobs)
        self.own_threads.submit(run, self.running)
        return True

    def _end_overdue(self, jobs: Sequence[PythonJob]) -> None:
        watched = jobs[0].watched
        reason = f"a call has not returned within max_seconds ({self._max_seconds:g}), and was at {watched.line()}"
        self._overdue[watched] = reason
        watched.interrupt()
        for job in jobs:
            job.give_up(DeadlineError(reason))
        asyncio.get_running_loop().call_later(min(self._max_seconds, 1), self._refuse_waiting)

    def _refuse_waiting(self) -> None:
        """Refuse the jobs behind calls that the interruption has not ended."""
        fault = self.fault
        if fault is None:
            return
        for job in list(self.waiting):
            job.context.scheduler.withdraw(self, job)
            if not job.started.done():
                job.started.set_exception(OverloadedError(fault))

    def note_finished(self, jobs: Sequence[Any]) -> None:
        self._timers.pop(jobs[0].watched).cancel()
        self._overdue.pop(jobs[0].watched, None)
        super().note_finished(jobs)

    def _call(self, jobs: Sequence[Any], inputs: Mapping[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        first: PythonJob = jobs[0]
        return first.model.call(inputs, first.client, first.watched)

    def _after_merged_failure(self, jobs: Sequence[ModelJob], error: Exception) -> None:
        """Fail them all, since the function has run. Its own message may quote one caller's values to the others."""
        if isinstance(error, NotBatchedError):
            error = CodeError("the model's outputs do not have a row for each row of its batch; remove max_batch_size")
        elif isinstance(error, OpError):
            error = type(error)("the model refused a batch of several requests, which may be for another one's values")
        for job in jobs:
            job.settle(partial(_raise, error))
