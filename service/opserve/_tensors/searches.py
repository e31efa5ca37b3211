"""Lets the searches that are waiting for the same rows share one pass over them."""

import math
from collections.abc import Sequence
from functools import partial

from opserve._runtime.context import RequestContext
from opserve._runtime.queues import Job, Queue
from opserve_kernels._api import (
    OPS,
    Array,
    Backend,
    BoundOp,
    TensorOrSpec,
    on_host,
)
from opserve_kernels._api.tables import as_search, pass_bytes, run_searches

NEAREST = OPS["nearest"]
_MIN_SHARED_BYTES = 1 << 21  # A pass over fewer bytes takes less time than queueing would.
_MAX_QUERIES_OF_ONE = 32  # A search with more queries is compute-bound, and would only hold the others up.
_MAX_QUERIES = 128


class _SearchJob(Job[dict[str, Array]]):
    def __init__(self, bound: BoundOp, keep_on_device: bool) -> None:
        super().__init__(dict)
        self.bound = bound
        self.query_count = as_search(bound).query_count
        self._keep_on_device = keep_on_device

    def accept(self, outputs: dict[str, Array]) -> dict[str, Array]:
        return outputs if self._keep_on_device else {name: on_host(each) for name, each in outputs.items()}


class _SearchQueue(Queue[_SearchJob]):
    """No search waits for others to arrive. Those that arrive during one pass are batched into the next."""

    def __init__(self, backend: Backend, cores: int) -> None:
        super().__init__(max_running=1, threads=0 if backend.device else cores)
        self._backend = backend

    def take(self) -> Sequence[_SearchJob]:
        taken = []
        queries = 0
        while self.waiting:
            queries += self.waiting[0].query_count
            if queries > _MAX_QUERIES:
                break
            taken.append(self.waiting.popleft())
        return taken

    def run(self, jobs: Sequence[_SearchJob]) -> None:
        results = run_searches([job.bound for job in jobs], self._backend)
        for job, outputs in zip(jobs, results, strict=True):
            job.settle(partial(job.accept, outputs))


def has_shareable_size(rows: TensorOrSpec, query_count: int) -> bool:
    return rows.nbytes >= _MIN_SHARED_BYTES and query_count <= _MAX_QUERIES_OF_ONE


def is_worth_sharing(bound: BoundOp) -> bool:
    if bound.op is not NEAREST or 0 in bound.plan.out.shape:
        return False
    return has_shareable_size(bound.tensors["x"], math.prod(bound.tensors["queries"].shape[:-1]))


async def run_in_shared_pass(
    bound: BoundOp, backend: Backend, keep_on_device: bool, context: RequestContext
) -> dict[str, Array]:
    """Run a checked `nearest`. The request must hold the lock of its rows."""
    search = as_search(bound)
    context.account.charge(pass_bytes(search))
    new_queue = partial(_SearchQueue, backend, context.scheduler.cores)
    queue = context.scheduler.queue_of((backend, search.kind), new_queue)
    return await context.run_job(queue, _SearchJob(bound, keep_on_device))
