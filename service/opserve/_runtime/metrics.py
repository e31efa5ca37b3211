"""The numbers behind /metrics. Only the event loop touches them, so they are plain, and cost a request little."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import add, itemgetter
from typing import Any, NamedTuple

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from opserve._runtime.record import PHASES, RequestRecord
from opserve._runtime.statistics import Histogram, Statistics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_TARGETS = 1024  # Models may come and go for ever. Further ones share an empty name.
_TARGET = ("kind", "name", "version")
_NOT_WORK = ("probe", "repository", "other")
_READINGS = {
    "memory_budget_bytes": "The value of --max-memory-bytes.",
    "memory_used_bytes": "The part of the budget that is in use.",
    "memory_request_bytes": "The part of the memory in use that requests under way hold.",
    "device_resident_bytes": "What copies of resident tensors take of the GPU's memory.",
    "device_copied_bytes_total": "Bytes of resident tensors that have been copied to the GPU.",
    "requests_in_flight": "Requests that have been accepted, and not yet answered in full.",
    "requests_queued": "Requests that wait for a thread, a model or the disk.",
    "connections": "Open connections.",
}


@dataclass(slots=True)
class _Totals:
    statuses: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    codes: Counter[str] = field(default_factory=Counter)
    received: int = 0
    sent: int = 0
    seconds: Histogram = field(default_factory=Histogram)
    phases: list[float] = field(default_factory=lambda: [0.0] * len(PHASES))


class _Collected(NamedTuple):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


class Metrics:
    def __init__(
        self, models: Callable[[], Iterable[tuple[str, int, Statistics | None]]], **readings: Callable[[], int]
    ) -> None:
        self._models = models
        self.readings = readings
        self._totals: dict[tuple[str, str, str], _Totals] = {}
        self._process = ProcessCollector(registry=None)

    def count(self, record: RequestRecord, seconds: float) -> None:
        target = record.kind, record.name, record.version
        totals = self._totals.get(target)
        if totals is None:
            if record.kind == "model" and len(self._totals) >= _MAX_TARGETS:
                target = record.kind, "", ""
            totals = self._totals.setdefault(target, _Totals())
        totals.statuses[record.status] += 1
        if record.code:
            totals.codes[record.code] += 1
        totals.received += record.received
        totals.sent += record.sent
        totals.seconds.add(seconds)
        totals.phases = list(map(add, totals.phases, record.seconds))

    def counts(self) -> dict[str, list[float]]:
        """Return the few sums that the status page charts. Those of several workers add up place by place."""
        work = [totals for (kind, _, _), totals in self._totals.items() if kind not in _NOT_WORK]
        histograms = [totals.seconds.counts for totals in work] or [Histogram().counts]
        counts: dict[str, list[float]] = {
            "latencies": [sum(bucket) for bucket in zip(*histograms, strict=True)],
            "errors": [sum(totals.codes.total() for totals in work)],
            "load": [self.readings[name]() for name in ("requests_in_flight", "requests_queued")],
        }
        for name, version, statistics in self._models():
            if statistics is not None:
                counts[f"{name}/{version}"] = list(statistics.sums())
        return counts

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"opserve_{name}", meaning, labels=(*labels, *_TARGET))

        requests = counter("requests", "Requests, by their reply's status.", "status")
        errors = counter("errors", "Requests that were refused or failed, by the error's code.", "code")
        received = counter("received_bytes", "Bytes of request bodies.")
        sent = counter("sent_bytes", "Bytes of reply bodies.")
        phases = counter("phase_seconds", "Time spent queued, decoding, computing and encoding.", "phase")
        durations = HistogramMetricFamily(
            "opserve_request_seconds", "From a request's headers to the end of its reply.", labels=_TARGET
        )
        for (kind, name, version), totals in self._totals.items():
            target = (kind, name, version) if version else (kind, name)  # Only a model has a version.
            for status, count in totals.statuses.items():
                requests.add_metric((str(status), *target), count)
            for code, count in totals.codes.items():
                errors.add_metric((code, *target), count)
            for phase, seconds in zip(PHASES, totals.phases, strict=True):
                phases.add_metric((phase, *target), seconds)
            received.add_metric(target, totals.received)
            sent.add_metric(target, totals.sent)
            durations.add_metric(target, totals.seconds.buckets(), totals.seconds.total)
        yield from self._process.collect()
        yield from (requests, errors, received, sent, phases, durations, *self._collect_models())
        for name, read in self.readings.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"opserve_{name}", _READINGS[name], read())

    def _collect_models(self) -> Iterable[Metric]:
        labels = "name", "version"
        loaded = GaugeMetricFamily("opserve_model_loaded", "1 if this version of a model is served.", labels=labels)
        queued = HistogramMetricFamily("opserve_model_queue_seconds", "The wait for a model's run.", labels=labels)
        sizes = HistogramMetricFamily("opserve_model_batch_size", "The rows in each run of a model.", labels=labels)
        for name, version, statistics in self._models():
            target = name.encode(errors="replace").decode(), str(version or "")  # A file's name may be any bytes.
            loaded.add_metric(target, statistics is not None)
            if statistics is not None:
                queued.add_metric(target, statistics.queue_seconds.buckets(), statistics.queue_seconds.total)
                sizes.add_metric(target, statistics.batch_rows.buckets(), statistics.batch_rows.total)
        return loaded, queued, sizes


def table_metrics(tables: Iterable[Mapping[str, Any]]) -> Iterable[Metric]:
    """Return the sizes in some tables' metadata."""
    rows = GaugeMetricFamily("opserve_table_rows", "A keyed table's rows.", labels=["name"])
    nbytes = GaugeMetricFamily("opserve_table_bytes", "What it and its indexes take of the budget.", labels=["name"])
    for table in heapq.nlargest(_MAX_TARGETS, tables, key=itemgetter("bytes")):
        rows.add_metric([table["name"]], table["rows"])
        nbytes.add_metric([table["name"]], table["bytes"])
    return rows, nbytes


def exposition(metrics: Iterable[Metric]) -> bytes:
    return generate_latest(_Collected(metrics))
