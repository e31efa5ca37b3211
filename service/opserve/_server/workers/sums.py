"""Adds up the workers' metrics and statistics."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from prometheus_client import Metric

Family: TypeAlias = dict[str, Any]  # This is a metric in a form that JSON can hold.
# Every worker reports the whole server's value of these, or its own copy of the same thing.
_NOT_SUMMED = {
    "opserve_memory_budget_bytes": max,
    "opserve_memory_used_bytes": max,
    "opserve_memory_request_bytes": max,
    "opserve_model_loaded": max,
    "process_start_time_seconds": min,
}


def as_families(metrics: Iterable[Metric]) -> list[Family]:
    return [
        {
            "name": metric.name,
            "doc": metric.documentation,
            "type": metric.type,
            "samples": [(sample.name, sample.labels, sample.value) for sample in metric.samples],
        }
        for metric in metrics
    ]


def counts_among(families: Iterable[Family]) -> list[Family]:
    return [family for family in families if family["type"] != "gauge"]


def sum_families(families: Iterable[Family]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
    for family in families:
        if family["name"] not in metrics:
            metrics[family["name"]] = Metric(family["name"], family["doc"], family["type"])
        for name, labels, value in family["samples"]:
            values.setdefault((family["name"], name, tuple(labels.items())), []).append(value)
    for (family_name, name, labels), found in values.items():
        combine = _NOT_SUMMED.get(name)
        metrics[family_name].add_sample(name, dict(labels), combine(found) if combine else sum(found))
    return list(metrics.values())


def _sum_entries(entries: Iterable[dict[str, Any]], *key_members: str) -> list[dict[str, Any]]:
    """Add up the entries that agree on `key_members`."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for entry in entries:
        groups.setdefault(tuple(entry[member] for member in key_members), []).append(entry)
    return [_sum_members(group) | dict(zip(key_members, key, strict=True)) for key, group in groups.items()]


def _sum_members(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    total = dict(entries[0])
    for member, first in entries[0].items():
        values = [entry[member] for entry in entries]
        if member == "last_inference":
            total[member] = max(values)
        elif member == "batch_stats":
            batches = _sum_entries((batch for each in values for batch in each), "batch_size")
            total[member] = sorted(batches, key=lambda batch: batch["batch_size"])
        elif isinstance(first, dict):
            total[member] = _sum_members(values)
        elif isinstance(first, int):
            total[member] = sum(values)
    return total


def sum_statistics(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add up Triton's statistics, for each version of each model."""
    return _sum_entries(entries, "name", "version")
