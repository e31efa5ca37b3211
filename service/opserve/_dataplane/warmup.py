"""Compiles each op's FP32 loops in the background, so that the usual first calls need not wait."""

import logging
import threading
from functools import partial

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

_log = logging.getLogger("opserve")


class Warmup:
    def __init__(self, backend: Backend) -> None:
        self.failed = False
        self._backend = backend
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opserve-warmup", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        for op in OPS.values():
            try:
                while not (self._stopping.is_set() or self._has_run(op)):
                    pass
            except Exception:
                _log.exception("%s failed during warm-up, so the server is not ready", op.name)
                self.failed = True
                return

    def _has_run(self, op: Op) -> bool:
        """Run an op's example, or wait for a loop that it lacks. The server's stop ends that wait."""
        try:
            run_within(Allowance(), partial(self._run_example, op))
        except WouldBlockError as needs:
            while needs.ready and not (needs.ready.done() or self._stopping.wait(0.02)):
                pass
            return False
        return True

    def _run_example(self, op: Op) -> None:
        bound = check_values(bind(find_op(op.name), op.example_in_fp32()), usable_memory())
        BackendChoice(None, self._backend).run(bound)
        if self._backend.follows_the_data and not bound.refusal_by(self._backend):  # It left that one to `native`.
            BackendChoice(self._backend, self._backend).run(bound)
