"""A lock for each name. Readers share it, and so do row updates that will be committed together."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from opserve._runtime.context import WorkContext


class Mode(Enum):
    READ = auto()
    SHORT_READ = auto()  # This may overtake a write that is waiting for other readers anyway.
    UPDATE_ROWS = auto()
    EXCLUSIVE = auto()


@dataclass(slots=True)
class _Lock:
    mode: Mode = Mode.READ
    holders: int = 0
    overtakers: int = 0  # These are among the holders.
    waiting: deque[tuple[Mode, asyncio.Future[None]]] = field(default_factory=deque)

    @property
    def admits_overtaker(self) -> bool:
        """Overtakers do not let further ones in, so a write waits for one round of short reads at most."""
        return bool(self.waiting) and self.mode is Mode.READ and self.holders > self.overtakers

    def try_enter(self, mode: Mode) -> bool:
        if self.holders and (mode is Mode.EXCLUSIVE or mode is not self.mode):
            return False
        self.holders, self.mode = self.holders + 1, mode
        return True


class NameLocks:
    """Only the event loop uses these, so a request that waits for one holds no thread.

    The next turn is always that of the longest waiter, who takes along all others that can share it. So nobody starves.
    """

    def __init__(self) -> None:
        self._locks: dict[str, _Lock] = {}  # A lock exists only while it is in use.

    def could_overtake(self, names: Iterable[str]) -> bool:
        """Return whether a short read of all these names would pass a waiting write, and itself wait for nothing."""
        locks = [self._locks[name] for name in names if name in self._locks]
        contended = [lock for lock in locks if lock.waiting or lock.mode is not Mode.READ]
        return bool(contended) and all(lock.admits_overtaker for lock in contended)

    async def acquire(self, name: str, mode: Mode, context: WorkContext) -> bool:
        """Wait for the lock, and return whether that overtook a write."""
        lock = self._locks.get(name) or self._locks.setdefault(name, _Lock())
        if mode is Mode.SHORT_READ:
            mode = Mode.READ
            if lock.admits_overtaker:
                lock.holders, lock.overtakers = lock.holders + 1, lock.overtakers + 1
                return True
        if lock.waiting or not lock.try_enter(mode):
            lock.waiting.append((mode, turn := asyncio.get_running_loop().create_future()))
            try:
                await context.wait(turn)
            finally:
                if turn.cancelled() and name in self._locks:
                    self._pass_on(name)
        return False

    def release(self, name: str, overtook: bool = False) -> None:
        lock = self._locks[name]
        lock.holders, lock.overtakers = lock.holders - 1, lock.overtakers - overtook
        if not lock.holders:
            self._pass_on(name)

    def _pass_on(self, name: str) -> None:
        lock = self._locks[name]
        while lock.waiting and lock.waiting[0][1].cancelled():
            lock.waiting.popleft()
        if lock.waiting and lock.try_enter(lock.waiting[0][0]):
            lock.waiting.popleft()[1].set_result(None)
            for _ in range(len(lock.waiting) * (lock.mode is not Mode.EXCLUSIVE)):
                mode, turn = waiter = lock.waiting.popleft()
                if not turn.cancelled() and lock.try_enter(mode):
                    turn.set_result(None)
                elif not turn.cancelled():
                    lock.waiting.append(waiter)
        if not lock.holders:
            del self._locks[name]
