"""Lets the searches that are waiting for the same rows share one pass over them."""

from collections.abc import Sequence
from functools import partial

from opserve._core.context import RequestContext
from opserve._scheduler.queues import Job, Queue
from opserve._store.transaction import Transaction
from opserve_kernels._api import OPS, Allowance, Array, BoundOp, WouldBlockError, run_within
from opserve_kernels._api.tables import Search, search_together

NEAREST = OPS["nearest"]
_MIN_SHARED_BYTES = 1 << 21  # A pass over fewer takes less time than a turn in a queue.
_MAX_QUERIES_OF_ONE = 32  # A search with more is bound by arithmetic, and would only hold the others up.
_MAX_QUERIES = 128


class _SearchJob(Job[tuple[Array, Array]]):
    def __init__(self, search: Search) -> None:
        super().__init__(partial(_search_alone, search))
        self.search = search


class _SearchQueue(Queue[_SearchJob]):
    """No search waits for company. Those that arrive during one pass make up the next."""

    def take(self) -> Sequence[_SearchJob]:
        taken, queries = [], 0
        while self.waiting and (queries := queries + self.waiting[0].search.query_count) <= _MAX_QUERIES:
            taken.append(self.waiting.popleft())
        return taken

    def run(self, jobs: Sequence[_SearchJob]) -> None:
        results = run_within(Allowance(), partial(search_together, [job.search for job in jobs]))
        for job, result in zip(jobs, results, strict=True):
            job.outcome = [result]


def _search_alone(search: Search) -> tuple[Array, Array]:
    return search_together([search])[0]


async def run_search(search: Search, is_resident: bool, context: RequestContext) -> tuple[Array, Array]:
    """Return the scores and the indices. The request must hold the lock of resident rows."""
    if not is_resident or search.x.nbytes < _MIN_SHARED_BYTES or search.query_count > _MAX_QUERIES_OF_ONE:
        return await context.compute(partial(_search_alone, search))
    context.check_may_be_slow()
    context.account.charge(search.nbytes)
    queue = context.scheduler.queue_of(search.kind, partial(_SearchQueue, 1, context.scheduler.cores))
    while True:
        try:
            return await context.run_job(queue, _SearchJob(search))
        except WouldBlockError as needs:
            await context.wait_for_compiler(needs.ready)


async def run_nearest(bound: BoundOp, transaction: Transaction, context: RequestContext) -> dict[str, Array]:
    """Run a checked `nearest` whose tensors are on the host."""
    (x, queries), mask = (bound.tensors[name] for name in ("x", "queries")), bound.tensors.get("mask")
    search = Search(x, queries, bound.plan.out.shape[-1], bound.plan.settings["metric"], mask)
    results = await run_search(search, id(x) in transaction.tensors_read, context)
    return dict(zip(NEAREST.outputs, results, strict=True))
