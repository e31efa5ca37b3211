"""Measures an index's recall on sampled rows, and picks the least work for a search that reaches the recall wanted."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opserve._tables.index.vector_index import VectorIndex, as_indexed
from opserve_kernels._api import FP32, UINT64, Array, call

TUNED_K = 10
SAMPLED_ROWS = 256
_CANDIDATE_COUNTS = (20, 30, 45, 70, 100, 150, 220, 330, 500, 750)
_ENTRIES_PER_CANDIDATE = 100  # Scoring a candidate exactly takes about as long as scanning so many entries.
_ALLOWED_SHARE = 0.5  # Real queries are harder than the table's own rows, so these may miss only half as much.


class Tuning(NamedTuple):
    probes: int
    candidates: int
    measured_recall: float


def _probe_counts(list_count: int) -> Iterator[int]:
    probes = 1
    while probes <= list_count // 2:
        yield probes
        probes += max(probes // 3, 1)


class Tuner:
    """Rows are told apart by their fingerprints, so that equal vectors count as one."""

    def __init__(self, queries: Array, fingerprints: Array, metric: str) -> None:
        self._queries = queries
        self._own = fingerprints
        self._metric = metric
        self._costs = np.empty((len(queries), 0), FP32)  # The lower, the better.
        self._best = np.empty((len(queries), 0), UINT64)

    def see(self, vectors: Array, fingerprints: Array) -> None:
        """Search some more rows exactly. Each query is a row too, so one more than the best ten is kept."""
        found = call("nearest", x=vectors, queries=self._queries, k=TUNED_K + 1, metric=self._metric)
        costs = np.hstack([self._costs, found["scores"] if self._metric == "l2" else -found["scores"]])
        best = np.hstack([self._best, fingerprints[found["indices"]]])
        order = costs.argsort(1, kind="stable")[:, : TUNED_K + 1]
        self._costs = np.take_along_axis(costs, order, 1)
        self._best = np.take_along_axis(best, order, 1)

    def _positions(self, index: VectorIndex, probes: int, fingerprints: Array) -> Array:
        """Return where each true neighbour is among its query's proposals. One that is not there comes after all."""
        most = _CANDIDATE_COUNTS[-1]
        labels = index.propose(as_indexed(self._queries)[0], probes, most)
        is_match = (fingerprints[labels][:, None] == self._best[:, :, None]) & (labels >= 0)[:, None]
        positions: Array = np.where(is_match.any(2), is_match.argmax(2), most)
        of_others: Array = positions[self._best != self._own[:, None]]
        return of_others

    def trials(self, index: VectorIndex, fingerprints: Array, recall: float) -> Iterator[Tuning | None]:
        """Yield the best tuning so far, after each number of probes. `fingerprints` goes by label."""
        aim = 1 - _ALLOWED_SHARE * (1 - recall)
        best = None
        least_work = float("inf")
        for probes in _probe_counts(index.list_count):
            scanned = probes * index.size / index.list_count
            if scanned >= least_work:
                return
            positions = self._positions(index, probes, fingerprints)
            for candidates in _CANDIDATE_COUNTS:
                measured = float(np.mean(positions < candidates)) if positions.size else 0.0
                work = scanned + _ENTRIES_PER_CANDIDATE * candidates
                if measured >= aim and work < least_work:
                    best = Tuning(probes, candidates, round(measured, 4))
                    least_work = work
            yield best
