"""A reader-writer lock for each name. Turns go in order of arrival, so neither side starves."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from opserve._scheduler.context import WorkContext


@dataclass(slots=True)
class _Lock:
    holders: int = 0
    exclusive: bool = False
    waiting: deque[tuple[bool, asyncio.Future[None]]] = field(default_factory=deque)

    def try_enter(self, exclusive: bool) -> bool:
        if self.holders and (exclusive or self.exclusive):
            return False
        self.holders, self.exclusive = self.holders + 1, exclusive
        return True


class NameLocks:
    """Only the event loop uses these, so a request that waits for one holds no thread."""

    def __init__(self) -> None:
        self._locks: dict[str, _Lock] = {}  # A lock exists only while it is in use.

    async def acquire(self, name: str, exclusive: bool, context: WorkContext) -> None:
        lock = self._locks.setdefault(name, _Lock())
        if lock.waiting or not lock.try_enter(exclusive):
            lock.waiting.append((exclusive, turn := asyncio.get_running_loop().create_future()))
            try:
                await context.wait(turn)
            finally:
                if turn.cancelled() and name in self._locks:
                    self._pass_on(name)

    def release(self, name: str) -> None:
        self._locks[name].holders -= 1
        self._pass_on(name)

    def _pass_on(self, name: str) -> None:
        lock = self._locks[name]
        while lock.waiting and (lock.waiting[0][1].cancelled() or lock.try_enter(lock.waiting[0][0])):
            if not (turn := lock.waiting.popleft()[1]).cancelled():
                turn.set_result(None)
        if not lock.holders:
            del self._locks[name]
