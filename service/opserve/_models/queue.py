"""A model's own queue. It merges the requests that wait together, and stops a run that nobody wants any more."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from opserve._models.batching import BatchRules, Item
from opserve._models.quick_runs import QuickRuns, run_signature
from opserve._runtime.context import WorkContext
from opserve._runtime.errors import RequestCancelledError
from opserve._runtime.queues import Job, Queue
from opserve._runtime.statistics import Statistics
from opserve._storage.transaction import Transaction
from opserve_kernels._api import Array, charge_memory, device_of, on_host
from opserve_kernels._api.ort import onnxruntime, shrink_arena

_IDLE_SECONDS = 5  # A model that has had no run for this long gives its memory back.
_MIN_CANDIDATES = 128


class _Run(NamedTuple):
    options: Any  # These are ONNX Runtime's, through which the run can be stopped.
    callers: Sequence[WorkContext]


class QueuedModel(Protocol):
    @property
    def queue(self) -> "ModelQueue": ...


class ModelJob(Job[dict[str, Array]]):
    """One request's checked inputs. `output_bytes` is the size of its outputs, as far as that is known."""

    def __init__(
        self,
        model: QueuedModel,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        output_bytes: int,
        transaction: Transaction,
        context: WorkContext,
        keep_on_device: bool,
        may_wait: bool = True,
    ) -> None:
        super().__init__(dict)
        self.model: Any = model
        self.inputs = inputs
        self.wanted = wanted
        self.output_bytes = output_bytes
        self.transaction = transaction
        self.context = context
        self.keep_on_device = keep_on_device
        self.may_wait = may_wait  # The parts of a large request do not wait for company, since waits would add up.
        rules = model.queue.rules
        self.item = None if rules is None else rules.item(inputs, transaction.tensors_read, wanted)
        self.signature = None if model.queue.quick_runs is None else run_signature(inputs, wanted)
        self.run: _Run | None = None
        self.is_serial = False  # It runs on one thread, beside other runs.

    @property
    def rows(self) -> int:
        return self.item.rows if self.item else 1

    @property
    def positions(self) -> int:
        return self.rows * max(self.item.length if self.item else 0, 1)

    @property
    def has_succeeded(self) -> bool:
        return not isinstance(self.outcome, Exception)

    def abandon(self) -> None:
        if self.run is not None and all(context.is_cancelled for context in self.run.callers):
            self.run.options.terminate = True

    def charge(self, nbytes: int) -> None:
        self.context.run_here(partial(charge_memory, nbytes))

    def accept(self, outputs: Mapping[str, Array], are_views: bool) -> dict[str, Array]:
        """Count the outputs as the request's. Views are copied, or a slow reader would keep a whole batch alive."""
        own = {name: outputs[name] for name in self.wanted}
        host_bytes = sum(each.nbytes for each in own.values() if isinstance(each, np.ndarray))
        if host_bytes > self.output_bytes:
            self.charge(host_bytes - self.output_bytes)
        if are_views:
            own = {name: each if device_of(each) else each.copy() for name, each in own.items()}
        if self.keep_on_device or not any(map(device_of, own.values())):
            return own
        return self.context.run_here(lambda: {name: on_host(each) for name, each in own.items()})


class ModelQueue(Queue[ModelJob]):
    def __init__(self, max_running: int, threads: int, rules: BatchRules | None, max_delay_seconds: float) -> None:
        super().__init__(max_running, threads)
        self.rules = rules
        self.quick_runs: QuickRuns | None = None  # With this set, runs that have proved quick skip the queue.
        self.statistics = Statistics()
        self._max_delay_seconds = max_delay_seconds
        self._executions: deque[tuple[int, float]] = deque()  # Threads leave each run's rows and seconds here.
        self._delay: asyncio.TimerHandle | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._last_finished = 0.0
        self.wave_positions = 0  # The parts of one request may queue together up to this size.
        self._allows_serial_runs = False
        self._is_running_serially = False

    def allow_serial_runs(self) -> None:
        """Under a backlog, give each core a run of its own, in place of all cores to one run."""
        assert self.rules is not None
        self._allows_serial_runs = True
        self.max_running = self.threads
        self.wave_positions = 2 * self.threads * self.rules.cost.max_positions

    def fits_event_loop(self, job: ModelJob) -> bool:
        return self.quick_runs is not None and job.signature in self.quick_runs

    def _should_run_serially(self, chosen: Sequence[ModelJob]) -> bool:
        """Return whether more than half of the cores would be busy for as long as this run takes on one."""
        own = sum(job.positions for job in chosen)
        others = sum(job.positions for job in islice(self.waiting, _MIN_CANDIDATES) if job not in chosen)
        return 2 * (self.running + 1 + others // own) > self.threads

    def take(self) -> Sequence[ModelJob]:
        if self._allows_serial_runs and self.running and not self._is_running_serially:
            return []
        chosen = self._choose()
        if chosen and self._allows_serial_runs:
            is_serial = self._should_run_serially(chosen)
            if self.running and not is_serial:  # The backlog is over, and this run waits for all the cores.
                return []
            self._is_running_serially = is_serial
        for job in chosen:
            job.is_serial = self._is_running_serially
            self.waiting.remove(job)
        return chosen

    def _choose(self) -> Sequence[ModelJob]:
        first = self.waiting[0]
        rules = self.rules
        if rules is None or first.item is None or (len(self.waiting) == 1 and not self._max_delay_seconds):
            return [first]
        candidates = islice(self.waiting, max(2 * rules.max_rows, _MIN_CANDIDATES))
        alike = [job for job in candidates if job.item and job.item.key == first.item.key]
        delay = first.queued_at + self._max_delay_seconds - time.monotonic()
        if self._delay is not None:
            self._delay.cancel()
        if delay > 0 and first.may_wait and sum(job.rows for job in alike) < rules.max_rows:
            self._delay = asyncio.get_running_loop().call_later(delay, first.context.scheduler.dispatch)
            return []
        return [alike[at] for at in rules.choose(_items(alike))]

    def run(self, jobs: Sequence[ModelJob]) -> None:
        admitted = []
        for job in jobs:
            nbytes = job.output_bytes
            if job.item and len(jobs) > 1:  # Merging copies the inputs, and splitting copies the outputs.
                nbytes += job.output_bytes + sum(tensor.nbytes for tensor in job.item.stacked.values())
            try:
                job.charge(nbytes)
                admitted.append(job)
            except Exception as error:
                job.outcome = error
        if len(admitted) > 1:
            self._run_merged(admitted)
        elif admitted:
            admitted[0].settle(partial(self._run_alone, admitted[0]))

    def _after_merged_failure(self, jobs: Sequence[ModelJob], error: Exception) -> None:
        """Run each alone, so that a caller gets only its own error."""
        for job in jobs:
            job.settle(partial(self._run_alone, job))

    def _run_merged(self, jobs: Sequence[ModelJob]) -> None:
        assert self.rules is not None
        items = _items(jobs)
        wanted = list({name: None for job in jobs for name in job.wanted})
        try:
            outputs = self._execute(jobs, {**jobs[0].inputs, **self.rules.merge(items)}, wanted)
            if not any(job.keep_on_device for job in jobs):  # One download then serves them all.
                outputs = {name: on_host(tensor) for name, tensor in outputs.items()}
            parts = self.rules.split(items, outputs)
        except Exception as error:
            self._after_merged_failure(jobs, error)
            return
        for job, part in zip(jobs, parts, strict=True):
            job.settle(partial(job.accept, part, are_views=True))

    def _run_alone(self, job: ModelJob) -> dict[str, Array]:
        try:
            outputs = job.context.run_here(partial(self._execute, [job], job.inputs, job.wanted))
            return job.accept(outputs, are_views=False)
        except Exception:
            if job.context.is_cancelled:
                raise RequestCancelledError("the caller left, so the model was stopped") from None
            raise

    def _execute(
        self, jobs: Sequence[ModelJob], inputs: Mapping[str, Array], wanted: Sequence[str]
    ) -> dict[str, Array]:
        started = time.monotonic()
        outputs = self._call(jobs, inputs, wanted)
        self._executions.append((sum(job.rows for job in jobs), time.monotonic() - started))
        return outputs

    def _call(self, jobs: Sequence[ModelJob], inputs: Mapping[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        first = jobs[0]
        run = _Run(onnxruntime.RunOptions(), [job.context for job in jobs])
        for job in jobs:
            job.run = run
        first.abandon()  # They may all have left already.
        processor_started = time.thread_time()  # Unlike the clock, this leaves out the wait for the GIL.
        outputs: dict[str, Array] = first.model.run(inputs, wanted, first.transaction, run.options, first.is_serial)
        if self.quick_runs is not None and first.signature is not None:
            self.quick_runs.note(first.signature, time.thread_time() - processor_started)
        return outputs

    def note_finished(self, jobs: Sequence[ModelJob]) -> None:
        now = time.monotonic()
        self._last_finished = now
        for job in jobs:
            waited = job.started_at - job.queued_at
            self.statistics.count_request(job.has_succeeded, job.rows, waited, now - job.started_at)
        while self._executions:
            self.statistics.count_execution(*self._executions.popleft())
        if self._idle is None:
            self._shrink_when_idle()

    def _shrink_when_idle(self) -> None:
        loop = asyncio.get_running_loop()
        left = self._last_finished + _IDLE_SECONDS - time.monotonic()
        self._idle = loop.call_later(left, self._shrink_when_idle) if left > 0 else None
        if self._idle is None and not self.running:
            threading.Thread(target=shrink_arena).start()  # The loop's own threads are gone once it is stopping.


def _items(jobs: Sequence[ModelJob]) -> list[Item]:
    return [job.item for job in jobs if job.item]
