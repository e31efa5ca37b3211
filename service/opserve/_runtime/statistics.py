"""What one version of a model has done, for Triton's statistics route and for the metrics."""

import time
from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from typing import Any, NamedTuple

SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0)
_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MAX_BATCH_SIZES = 1024  # Callers choose the sizes, so only this many are told apart.


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = SECONDS_BUCKETS) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    @property
    def count(self) -> int:
        return sum(self.counts)

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip((*map(str, self._bounds), "+Inf"), accumulate(self.counts), strict=True))


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": round(seconds * 1e9)}


def _compute(count: int, seconds: float) -> dict[str, dict[str, int]]:
    """Give all the time to the middle of Triton's three phases. perf_analyzer needs their counts to be equal."""
    phases = {"compute_input": 0.0, "compute_infer": seconds, "compute_output": 0.0}
    return {phase: _duration(count, spent) for phase, spent in phases.items()}


class Sums(NamedTuple):
    requests: int
    failures: int
    seconds: float  # This is the time of the requests that succeeded, with their waits.
    runs: int
    rows: float


class Statistics:
    """Only the event loop touches these."""

    def __init__(self) -> None:
        self.queue_seconds = Histogram()
        self.batch_rows = Histogram(_ROW_BUCKETS)
        self._rows = self._failures = 0
        self._compute_seconds = self._failed_seconds = self._last_time = 0.0
        self._runs: Counter[int] = Counter()
        self._run_seconds: dict[int, float] = {}

    def count_request(self, succeeded: bool, rows: int, queue_seconds: float, compute_seconds: float) -> None:
        self._last_time = time.time()
        if succeeded:
            self.queue_seconds.add(queue_seconds)
            self._rows = self._rows + rows
            self._compute_seconds = self._compute_seconds + compute_seconds
        else:
            self._failures += 1
            self._failed_seconds += queue_seconds + compute_seconds

    def count_execution(self, rows: int, seconds: float) -> None:
        self.batch_rows.add(rows)
        if rows in self._runs or len(self._runs) < _MAX_BATCH_SIZES:
            self._runs[rows] += 1
            self._run_seconds[rows] = self._run_seconds.get(rows, 0.0) + seconds

    def sums(self) -> Sums:
        seconds = self.queue_seconds.total + self._compute_seconds
        return Sums(self.queue_seconds.count, self._failures, seconds, self.batch_rows.count, self.batch_rows.total)

    def as_triton(self, name: str, version: int) -> dict[str, Any]:
        successes = self.queue_seconds.count
        queued = self.queue_seconds.total
        return {
            "name": name,
            "version": str(version),
            "last_inference": round(self._last_time * 1000),
            "inference_count": self._rows,
            "execution_count": self.batch_rows.count,
            "inference_stats": {
                "success": _duration(successes, queued + self._compute_seconds),
                "fail": _duration(self._failures, self._failed_seconds),
                "queue": _duration(successes, queued),
                **_compute(successes, self._compute_seconds),
                "cache_hit": _duration(0, 0),
                "cache_miss": _duration(0, 0),
            },
            "batch_stats": [
                {"batch_size": rows, **_compute(count, self._run_seconds[rows])}
                for rows, count in sorted(self._runs.items())
            ],
            "memory_usage": [],
        }
