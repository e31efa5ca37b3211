"""What a front says of its shards, at /v2/cluster and /metrics."""

from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from opserve._runtime.context import RequestContext
from opserve._runtime.link import Message
from opserve._tables.cluster.fan_out import poll
from opserve._tables.cluster.shard import READY, Shard

_GAUGES = {
    "ready": "1 if the shard answers.",
    "epoch": "How often the shard has started.",
    "rows": "The shard's rows, in all tables.",
    "memory_used_bytes": "The part of the shard's budget that is in use.",
    "memory_budget_bytes": "The value of --shard-memory-bytes.",
}
_COUNTERS = {
    "sent_bytes": ("sent", "Bytes of this front's requests to the shard."),
    "received_bytes": ("received", "Bytes of the bodies of its replies."),
    "connection_failures": ("failures", "Connections to the shard that could not be made, or were lost."),
}


async def describe_shards(shards: Sequence[Shard], context: RequestContext) -> list[dict[str, Any]]:
    message = Message("GET", "/v2/cluster", is_monitoring=True)
    answers = await poll([shard for shard in shards if shard.status.address], message, context)
    described = []
    for shard in shards:
        state, node, pid, address, problem = shard.status
        if state == READY and shard not in answers:
            state = "unreachable"
        entry = {"shard": shard.number, "node": node, "pid": pid, "state": state, "rows": None}
        if address:
            entry |= {"host": address.host, "port": address.port, "epoch": address.epoch}
        entry |= answers.get(shard, {})
        if problem:
            entry["error"] = problem
        described.append(entry)
    return described


async def shard_metrics(shards: Sequence[Shard], context: RequestContext) -> Iterable[Metric]:
    gauges = {
        name: GaugeMetricFamily(f"opserve_shard_{name}", text, labels=["shard"]) for name, text in _GAUGES.items()
    }
    counters = {
        field: CounterMetricFamily(f"opserve_shard_{name}", text, labels=["shard"])
        for name, (field, text) in _COUNTERS.items()
    }
    seconds = HistogramMetricFamily("opserve_shard_request_seconds", "The wait for a shard's answer.", labels=["shard"])
    for shard, described in zip(shards, await describe_shards(shards, context), strict=True):
        labels = [str(shard.number)]
        readings = described | {"ready": described["state"] == READY}
        for name, gauge in gauges.items():
            if readings.get(name) is not None:
                gauge.add_metric(labels, readings[name])
        for field, counter in counters.items():
            counter.add_metric(labels, getattr(shard.traffic, field))
        seconds.add_metric(labels, shard.traffic.seconds.buckets(), shard.traffic.seconds.total)
    return *gauges.values(), *counters.values(), seconds
