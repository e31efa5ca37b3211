"""Compiles loops before requests need them, by running ops on made-up tensors."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from opserve._core.backends import BackendChoice
from opserve_kernels._api import (
    OPS,
    Allowance,
    Backend,
    Op,
    WouldBlockError,
    bind,
    check_values,
    find_op,
    run_within,
    usable_memory,
)
from opserve_kernels._api.compiling import CompilerProcess, compile_this_threads_loops_with

Rehearsal: TypeAlias = Iterable[Callable[[], object]]  # Each of these may be called again, until it has run through.
_log = logging.getLogger("opserve")


def _run_example(op: Op, backend: Backend) -> None:
    bound = check_values(bind(find_op(op.name), op.example_in_fp32()), usable_memory())
    BackendChoice(None, backend).run(bound)
    if backend.follows_the_data and not bound.refusal_by(backend):  # It left that one to `native`.
        BackendChoice(backend, backend).run(bound)


class Warmup:
    def __init__(self, backend: Backend) -> None:
        self.failed = False
        self._backend = backend
        self._stopping = threading.Event()
        self._waiting: queue.SimpleQueue[Rehearsal | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._start_thread(self._run_waiting)

    def _start_thread(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name="opserve-warmup", daemon=True))
        self._threads[-1].start()

    def run(self, rehearsal: Rehearsal) -> None:
        """Run a rehearsal on this thread. A failure costs only its caller's first request some time."""
        try:
            self._run_through(rehearsal)
        except Exception:
            _log.exception("a warm-up failed")

    def run_soon(self, rehearsal: Rehearsal) -> None:
        self._waiting.put(rehearsal)

    def start_on_every_op(self) -> None:
        """Run each op on FP32, with the processor time that nothing else wants."""
        self._start_thread(self._run_every_op)

    def stop(self) -> None:
        self._stopping.set()
        self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _run_waiting(self) -> None:
        for rehearsal in iter(self._waiting.get, None):
            self.run(rehearsal)

    def _run_every_op(self) -> None:
        compile_this_threads_loops_with(CompilerProcess(is_nice=True).submit)
        for op in OPS.values():
            try:
                self._run_through([partial(_run_example, op, self._backend)])
            except Exception:
                _log.exception("%s failed during warm-up, so the server is not ready", op.name)
                self.failed = True
                return

    def _run_through(self, rehearsal: Rehearsal) -> None:
        for work in rehearsal:
            while not (self._stopping.is_set() or self._has_run(work)):
                pass
            if self._stopping.is_set():
                return

    def _has_run(self, work: Callable[[], object]) -> bool:
        """Do some work, or wait for a loop that it lacks. The server's stop ends that wait."""
        try:
            run_within(Allowance(), work)
        except WouldBlockError as needs:
            while needs.ready and not (needs.ready.done() or self._stopping.wait(0.005)):
                pass
            return False
        return True
