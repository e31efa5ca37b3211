"""Loads and unloads models: at the start, for callers, and when the folder changes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any

from opserve._repository.polling import Poller, survey
from opserve._runtime.context import RequestContext
from opserve._runtime.scheduler import Scheduler
from opserve._server.endpoints import Endpoints
from opserve_kernels._api import BOOLEAN, OpError, Parameter, UnsupportedError, show

_DEPENDENTS = Parameter("unload_dependents", BOOLEAN, False, "")  # These are the models that its load brings in.
_log = logging.getLogger("opserve")


class ModelControl:
    def __init__(self, endpoints: Endpoints, scheduler: Scheduler, keeps_stamps: bool) -> None:
        self.changing = asyncio.Lock()
        self.served: dict[str, str] = {}  # With `keeps_stamps`, each name has the stamp of the files that it came from.
        # With several workers this is replaced, by a function that makes a change in all of them.
        self.change_everywhere: Callable[[str, bool], Awaitable[list[str]]] = self.change_here
        self._endpoints = endpoints
        self._repository = endpoints.repository
        self._in_background = scheduler.in_background
        self._keeps_stamps = keeps_stamps
        self._poller: Poller | None = None

    async def load_all(self) -> None:
        repository = self._repository
        if self._keeps_stamps:
            at_start = await self._in_background(partial(survey, repository.root, repository.at_start))
            self.served = dict(at_start.stamps)
            self._poller = Poller(repository, at_start)
        await self._in_background(repository.load_all)

    async def load(self, context: RequestContext, name: str, parameters: Iterable[str]) -> list[str]:
        context.check_may_manage()
        refused = next(iter(parameters), None)
        if refused is not None:
            raise UnsupportedError(f"models load from the server's folder only, so {show(refused)} is refused")
        async with self.changing:
            return await self.change_everywhere(name, True)

    async def unload(self, context: RequestContext, name: str, parameters: Mapping[str, Any]) -> list[str]:
        context.check_may_manage()
        for parameter in parameters.keys() - {_DEPENDENTS.name}:
            raise UnsupportedError(f"an unload takes every version of one model, so {show(parameter)} is refused")
        with_parts = _DEPENDENTS.read(parameters.get(_DEPENDENTS.name) or False)
        async with self.changing:
            warnings = await self.change_everywhere(name, False)
            if with_parts:
                found = await self._in_background(self._repository.scan)
                for part in found.parts_of(name):
                    warnings += await self.change_everywhere(part, False)
            return warnings

    async def change_here(self, name: str, loads: bool) -> list[str]:
        """Load or unload a name in this process, and return the warnings."""
        return await self._in_background(partial(self._change, name, loads))

    def _change(self, name: str, loads: bool) -> list[str]:
        repository = self._repository
        found = repository.scan()
        stamps = survey(repository.root, found).stamps if self._keeps_stamps else {}
        warnings = repository.load(name) if loads else repository.unload(name)
        for each in [name, *found.parts_of(name)] if loads else [name]:
            self.served.pop(each, None)
            if loads and each in stamps:
                self.served[each] = stamps[each]
            if self._poller is not None:
                self._poller.note_handled(each, stamps.get(each))
        self._endpoints.warm_new_pipelines()
        return warnings

    async def keep_polling(self, seconds: float) -> None:
        assert self._poller is not None
        while True:
            await asyncio.sleep(seconds)
            try:
                async with self.changing:
                    for name, is_there in await self._in_background(self._poller.poll):
                        await self._follow(name, is_there)
            except OSError as error:  # The folder changed while it was being read.
                _log.warning("the models folder could not be read, and will be tried again: %r", error)

    async def _follow(self, name: str, is_there: bool) -> None:
        try:
            await self.change_everywhere(name, is_there)
        except OpError as error:
            _log.warning("a change to %r is not served: %r", name, str(error))
