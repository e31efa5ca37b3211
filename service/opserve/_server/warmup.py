"""Compiles loops before requests need them, by running ops on made-up tensors."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeAlias, TypeVar

from opserve._runtime.scheduler import Scheduler
from opserve._server.compilers import Compilers
from opserve._tensors.backends import BackendChoice
from opserve_kernels._api import (
    OPS,
    Backend,
    Caller,
    Op,
    bind,
    check_values,
    find_op,
    this_thread,
    usable_memory,
)
from opserve_kernels._api.compiling import Compiler

Rehearsal: TypeAlias = Iterable[Callable[[], object]]
T = TypeVar("T")
_POLL_SECONDS = 0.02
_log = logging.getLogger("opserve")


def _run_example(op: Op, backend: Backend) -> None:
    bound = check_values(bind(find_op(op.name), op.example_in_fp32()), usable_memory())
    BackendChoice(None, backend).run(bound)
    if backend.follows_the_data and not bound.refusal_by(backend):  # It left that one to `native`.
        BackendChoice(backend, backend).run(bound)


class _StoppedError(Exception):
    pass


class _WarmupCaller(Caller):
    def __init__(self, threads: int, compiler: Compiler | None, stopping: threading.Event) -> None:
        super().__init__(threads, compiler)
        self._stopping = stopping

    def check_present(self) -> None:
        if self._stopping.is_set():
            raise _StoppedError

    def wait_for(self, future: futures.Future[T]) -> T:
        while futures.wait([future], _POLL_SECONDS).not_done:
            self.check_present()
        return future.result()


class Warmup:
    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.failed = False
        self._backend = backend
        self._scheduler = scheduler
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(1, "opserve-warmup")
        self._idle_threads = ThreadPoolExecutor(1, "opserve-warmup")

    def _run_through(self, rehearsal: Rehearsal, compiler: Compiler | None) -> None:
        previous = this_thread.caller
        caller = this_thread.caller = _WarmupCaller(self._scheduler.cores, compiler, self._stopping)
        try:
            for work in rehearsal:
                caller.check_present()
                work()
        except _StoppedError:
            pass
        finally:
            this_thread.caller = previous

    def run(self, rehearsal: Rehearsal) -> None:
        """Run a rehearsal on this thread. A failure costs only its caller's first request some time."""
        try:
            self._run_through(rehearsal, self._scheduler.compiler)
        except Exception:
            _log.exception("a warm-up failed")

    def run_soon(self, rehearsal: Rehearsal) -> None:
        self._threads.submit(self.run, rehearsal)

    def start_on_every_op(self) -> None:
        """Run each op on FP32, with the processor time that nothing else wants."""
        self._idle_threads.submit(self._run_every_op)

    def _run_every_op(self) -> None:
        with closing(Compilers(in_background=True)) as compilers:
            for op in OPS.values():
                try:
                    self._run_through([partial(_run_example, op, self._backend)], compilers.submit)
                except Exception:
                    _log.exception("%s failed during warm-up, so the server is not ready", op.name)
                    self.failed = True
                    return

    def stop(self) -> None:
        self._stopping.set()
        self._threads.shutdown()
        self._idle_threads.shutdown()
