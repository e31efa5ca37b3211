"""Keeps the workers' models alike, and gathers what they have counted."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from prometheus_client import Metric

from opserve._runtime.context import RequestContext
from opserve._runtime.metrics import Metrics
from opserve._server.endpoints import Endpoints
from opserve._server.model_control import ModelControl
from opserve._server.refusals import RefusedError
from opserve._server.workers.peers import Peers
from opserve._server.workers.shared import OWNER, State, Worker
from opserve._server.workers.sums import Family, as_families, counts_among, sum_families, sum_statistics

_RETRY_SECONDS = 0.05
_REPORT_SECONDS = 5  # A worker that takes longer than this to report is left out.
_log = logging.getLogger("opserve")


class WorkerGroup:
    """One worker's side of the group. Only the owner starts a change of the models."""

    def __init__(
        self,
        worker: Worker,
        endpoints: Endpoints,
        models: ModelControl,
        metrics: Metrics,
        new_context: Callable[[], RequestContext],
    ) -> None:
        self.number = worker.number
        self.is_owner = worker.number == OWNER
        self.shared = worker.shared
        self.endpoints = endpoints
        self.peers = Peers(worker.shared)
        self.hidden_files: set[str] = set()  # The owner has stored tensors with these files' names.
        self._models = models
        self._metrics = metrics
        self._new_context = new_context
        self._inherited_counts = self._saved_counts(self.number)
        # Other workers may call these, with JSON in and out.
        self.actions: dict[str, Callable[..., Awaitable[Any]]] = {
            "admit": self._admit,
            "change": self._change_here,
            "counts": self._own_counts,
            "hide": self._hide,
            "may_write": self._may_write,
            "metrics": self._own_metrics,
            "served": self._served,
            "statistics": self._own_statistics,
        }
        models.change_everywhere = self._change_everywhere

    def _others_with_models(self, apart_from: int) -> list[int]:
        return [] if self.shared.has_gpu else [each for each in self.shared.ready_workers() if each != apart_from]

    async def _call_each(self, numbers: Iterable[int], action: str, **arguments: Any) -> list[Any]:
        """Return the workers' answers and refusals. One that dies gives neither, and its successor will catch up."""
        calls = [self.peers.call(number, action, **arguments) for number in numbers]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        return [outcome for outcome in outcomes if not isinstance(outcome, OSError)]

    async def _change_everywhere(self, name: str, loads: bool) -> list[str]:
        others = self._others_with_models(OWNER)
        try:
            warnings = await self._models.change_here(name, loads)
        finally:  # Even a load that fails leaves its reason, which every worker must be able to give.
            await self._call_each(others, "hide", names=self.endpoints.store.hidden_files())
            outcomes = await self._call_each(others, "change", name=name, loads=loads)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return warnings

    async def join(self) -> None:
        """Wait until the owner has brought this worker's models in line with the others', and marked it ready."""
        while self.shared.states[self.number] != State.READY:
            if self.is_owner or self.shared.states[OWNER] == State.READY:
                with suppress(OSError):
                    await self.peers.call(OWNER, "admit", newcomer=self.number)
                    continue
            await asyncio.sleep(_RETRY_SECONDS)

    async def _admit(self, newcomer: int) -> None:
        """A worker that starts has loaded the folder as it is now, but the others serve what callers have loaded."""
        async with self._models.changing:
            others = self._others_with_models(newcomer)
            answers = await self._call_each(others[:1], "served") + await self._call_each([newcomer], "served")
            if len(answers) < len(others[:1]) + 1:  # One of the two has died. If the newcomer lives, it asks again.
                return
            if others:
                await self._align(newcomer, others, *answers)
            await self._call_each([*others, newcomer], "hide", names=self.endpoints.store.hidden_files())
            self.shared.states[newcomer] = State.READY

    async def _align(self, newcomer: int, others: list[int], wanted: dict[str, str], has: dict[str, str]) -> None:
        for name in has.keys() - wanted.keys():
            await self._call_each([newcomer], "change", name=name, loads=False)
        for name in sorted(name for name in wanted if has.get(name) != wanted[name]):
            _log.warning("the files of %r changed after its load, so every worker now reads them again", name)
            outcomes = await self._call_each([newcomer, *others], "change", name=name, loads=True)
            if any(isinstance(outcome, RefusedError) for outcome in outcomes):
                await self._call_each([newcomer, *others], "change", name=name, loads=False)

    async def _change_here(self, name: str, loads: bool) -> list[str]:
        return await self._models.change_here(name, loads)

    async def _hide(self, names: list[str]) -> None:
        self.hidden_files = set(names)

    async def _served(self) -> dict[str, str]:
        return dict(self._models.served)

    async def _may_write(self, name: str, version: str | None, given: list[str]) -> bool:
        return self.endpoints.may_write(name, version, given)

    async def _own_statistics(self, name: str | None, version: str | None) -> list[dict[str, Any]]:
        return await self.endpoints.model_statistics(self._new_context(), name, version)

    async def sum_statistics(
        self, own: list[dict[str, Any]], name: str | None, version: str | None
    ) -> list[dict[str, Any]]:
        answers = await self._call_each(self._others_with_models(self.number), "statistics", name=name, version=version)
        return sum_statistics(entry for answer in [own, *answers] if isinstance(answer, list) for entry in answer)

    async def _own_counts(self) -> dict[str, list[float]]:
        return self._metrics.counts()

    async def others_counts(self) -> list[dict[str, list[float]]]:
        answers = await self._call_each(set(self.shared.ready_workers()) - {self.number}, "counts")
        return [answer for answer in answers if isinstance(answer, dict)]

    def _saved_counts(self, number: int) -> list[Family]:
        file = self.shared.count_files[number]
        try:
            families: list[Family] = json.loads(os.pread(file, os.fstat(file).st_size, 0))
        except ValueError:  # It has saved none, or died while it did.
            return []
        return families

    async def _own_metrics(self) -> list[Family]:
        metrics = [*self._metrics.collect(), *await self.endpoints.tables.metrics(self._new_context())]
        families = as_families(sum_families([*as_families(metrics), *self._inherited_counts]))
        text = json.dumps(counts_among(families)).encode()
        file = self.shared.count_files[self.number]
        os.pwrite(file, text.ljust(os.fstat(file).st_size), 0)
        return families

    async def _metrics_of(self, number: int) -> list[Family]:
        if number == self.number:
            return await self._own_metrics()
        if self.shared.states[number] != State.DOWN:
            with suppress(OSError):  # A time-out is one too.
                async with asyncio.timeout(_REPORT_SECONDS):
                    families: list[Family] = await self.peers.call(number, "metrics")
                    return families
        return self._saved_counts(number)

    async def sum_metrics(self) -> list[Metric]:
        answers = await asyncio.gather(*map(self._metrics_of, range(self.shared.count)))
        return sum_families(family for families in answers for family in families)
