"""A lock for each name. Readers share it, and so do row updates that will be committed together."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from opserve._runtime.context import WorkContext


class Mode(Enum):
    READ = auto()
    SHORT_READ = auto()  # This may overtake (go ahead of) a queued write that is waiting for other readers anyway.
    UPDATE_ROWS = auto()
    EXCLUSIVE = auto()


@dataclass(slots=True)
class _Lock:
    mode: Mode = Mode.READ
    holders: int = 0
    overtaking_readers: int = 0  # This many of the holders are short reads that went ahead of a queued write.
    waiting: deque[tuple[Mode, asyncio.Future[None]]] = field(default_factory=deque)

    @property
    def admits_short_read(self) -> bool:
        """A read may overtake only while an ordinary reader holds the lock, so that the write cannot starve."""
        return bool(self.waiting) and self.mode is Mode.READ and self.holders > self.overtaking_readers

    def try_enter(self, mode: Mode) -> bool:
        if self.holders and (mode is Mode.EXCLUSIVE or mode is not self.mode):
            return False
        self.holders += 1
        self.mode = mode
        return True

    def admit_sharers(self) -> None:
        """Grant the lock to every waiter that can share it with its holders. The others keep their order."""
        for _ in range(len(self.waiting)):
            mode, granted = self.waiting.popleft()
            if granted.cancelled():
                continue
            if self.try_enter(mode):
                granted.set_result(None)
            else:
                self.waiting.append((mode, granted))


class NameLocks:
    """Only the event loop uses these, so a request that waits for one holds no thread.

    The longest waiter always gets the lock next, together with every waiter that can share it, so nobody starves.
    """

    def __init__(self) -> None:
        self._locks: dict[str, _Lock] = {}  # A lock exists only while it is in use.

    def could_overtake(self, names: Iterable[str]) -> bool:
        """Return whether a short read of all these names would pass a waiting write, and itself wait for nothing."""
        locks = [self._locks[name] for name in names if name in self._locks]
        contended = [lock for lock in locks if lock.waiting or lock.mode is not Mode.READ]
        return bool(contended) and all(lock.admits_short_read for lock in contended)

    async def acquire(self, name: str, mode: Mode, context: WorkContext) -> bool:
        """Wait for the lock, and return whether that overtook a write."""
        if name not in self._locks:
            self._locks[name] = _Lock()
        lock = self._locks[name]
        if mode is Mode.SHORT_READ:
            mode = Mode.READ
            if lock.admits_short_read:
                lock.holders += 1
                lock.overtaking_readers += 1
                return True
        if lock.waiting or not lock.try_enter(mode):
            granted = asyncio.get_running_loop().create_future()
            lock.waiting.append((mode, granted))
            try:
                await context.wait(granted)
            finally:
                if granted.cancelled() and name in self._locks:
                    self._wake_waiters(name)
        return False

    def release(self, name: str, overtook: bool = False) -> None:
        lock = self._locks[name]
        lock.holders -= 1
        if overtook:
            lock.overtaking_readers -= 1
        if not lock.holders:
            self._wake_waiters(name)

    def _wake_waiters(self, name: str) -> None:
        lock = self._locks[name]
        while lock.waiting:
            mode, granted = lock.waiting[0]
            if granted.cancelled():
                lock.waiting.popleft()
                continue
            if lock.try_enter(mode):
                lock.waiting.popleft()
                granted.set_result(None)
                if mode is not Mode.EXCLUSIVE:
                    lock.admit_sharers()
            break
        if not lock.holders:
            del self._locks[name]
