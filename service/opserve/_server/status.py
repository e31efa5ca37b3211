"""What the status page shows. Its counts only grow, and the page works rates out from their changes."""

import heapq
import time
from operator import add, itemgetter
from typing import Any

from opserve._runtime.context import RequestContext
from opserve._runtime.statistics import SECONDS_BUCKETS, Sums
from opserve._server.plane import DataPlane
from opserve._tensors.residents import describe_tensor
from opserve_kernels._api import OpError

_MAX_LISTED = 200  # Only the largest tensors and tables are listed.


async def _counts(plane: DataPlane) -> dict[str, list[float]]:
    counts = plane.metrics.counts()
    for others in await plane.workers.others_counts() if plane.workers else ():
        for name, values in others.items():
            counts[name] = list(map(add, counts[name], values)) if name in counts else values
    return counts


async def _tables(plane: DataPlane, context: RequestContext) -> dict[str, Any]:
    try:
        tables = await plane.endpoints.tables.describe_all(context)
    except OpError as error:  # A shard is missing, which is no reason to show nothing else.
        return {"count": 0, "largest": [], "error": str(error)}
    return {"count": len(tables), "largest": heapq.nlargest(_MAX_LISTED, tables, key=itemgetter("bytes"))}


def _tensors(plane: DataPlane) -> dict[str, Any]:
    residents = plane.endpoints.store.all()
    largest = heapq.nlargest(_MAX_LISTED, residents.items(), key=lambda item: item[1].array.nbytes)
    described = [describe_tensor(name, each) | {"bytes": each.array.nbytes} for name, each in largest]
    return {"count": len(residents), "largest": described}


async def server_status(plane: DataPlane, context: RequestContext) -> dict[str, Any]:
    tables = await _tables(plane, context)
    index = await plane.endpoints.repository_index(ready_only=False)
    counts = await _counts(plane)
    models: list[dict[str, Any]] = []
    for entry in index:
        sums = counts.get(f"{entry['name']}/{entry.get('version')}")
        models.append({**entry, "counts": sums and dict(zip(Sums._fields, sums, strict=True))})
    in_flight, queued = counts["load"]
    budget = plane.endpoints.store.budget
    return {
        "version": plane.server_metadata["version"],
        "backend": plane.settings.backend,
        "workers": plane.workers.shared.count if plane.workers else 1,
        "state": "stopping" if plane.is_stopping else "ready" if plane.is_ready else "not ready",
        "clock": time.monotonic(),
        "latency_bounds": SECONDS_BUCKETS,
        "latency_counts": counts["latencies"],
        "errors": counts["errors"][0],
        "in_flight": in_flight,
        "queued": queued,
        "memory": {"used": budget.used_bytes, "budget": budget.limit},
        "models": models,
        "tables": tables,
        "tensors": _tensors(plane),
    }
