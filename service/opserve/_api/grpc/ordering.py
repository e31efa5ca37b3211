"""Keeps a stream's writes in the order in which they were sent. Requests that only read run side by side."""

import asyncio

from opserve._runtime.context import RequestContext


class Place:
    """One request's place in its stream."""

    def __init__(self, earlier: list["Place"]) -> None:
        loop = asyncio.get_running_loop()
        self._earlier = earlier
        self._writes: asyncio.Future[bool] = loop.create_future()  # This is known once its message is parsed.
        self.finished: asyncio.Future[None] = loop.create_future()

    async def wait_for_turn(self, writes: bool, context: RequestContext) -> None:
        """A write waits for every earlier request, and a read for the earlier writes."""
        self._writes.set_result(writes)
        for other in self._earlier:
            if writes or await context.wait(asyncio.shield(other._writes)):
                await context.wait(asyncio.shield(other.finished))

    def finish(self, *_: object) -> None:
        if not self._writes.done():
            self._writes.set_result(False)
        self.finished.set_result(None)
        self._earlier = []


class Order:
    def __init__(self) -> None:
        self._unfinished: list[Place] = []

    def next_place(self) -> Place:
        earlier = [place for place in self._unfinished if not place.finished.done()]
        self._unfinished = [*earlier, Place(earlier)]
        return self._unfinished[-1]
