"""Answers requests on a models folder in this process, with no socket. An import checks itself in this way."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from opserve._runtime.messages import Request
from opserve._server.flags import isolated_settings
from opserve._server.plane import DataPlane
from opserve_kernels._api import Array


@contextmanager
def answering(models: Path) -> Iterator[Callable[[str, Mapping[str, Array]], dict[str, Array]]]:
    """Give a function from a model's name and inputs to its outputs."""

    async def infer(name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        context = plane.reading_context()
        try:
            handle = plane.endpoints.model(context, name, None)
            reply = await handle(Request(dict(inputs)), context)
            return reply.outputs
        finally:
            context.account.close()

    with asyncio.Runner() as runner:
        plane = DataPlane(isolated_settings({"models": models}))
        try:
            runner.run(plane.models.load_all())
            yield lambda name, inputs: runner.run(infer(name, inputs))
        finally:
            runner.run(plane.close())
