"""A reader-writer lock for each name. Turns go in order of arrival, so neither side starves."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from opserve_kernels._blocking import may_block


@dataclass(slots=True)
class _Lock:
    holders: int = 0
    exclusive: bool = False
    waiting: deque[tuple[bool, threading.Event]] = field(default_factory=deque)

    def try_enter(self, exclusive: bool) -> bool:
        if self.holders and (exclusive or self.exclusive):
            return False
        self.holders, self.exclusive = self.holders + 1, exclusive
        return True


class NameLocks:
    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: dict[str, _Lock] = {}  # only those in use

    def _acquire(self, name: str, exclusive: bool) -> None:
        with self._guard:
            lock = self._locks.setdefault(name, _Lock())
            if not lock.waiting and lock.try_enter(exclusive):
                return
            may_block()
            turn = threading.Event()
            lock.waiting.append((exclusive, turn))
        turn.wait()

    def _release(self, name: str) -> None:
        with self._guard:
            lock = self._locks[name]
            lock.holders -= 1
            while lock.waiting and lock.try_enter(lock.waiting[0][0]):
                lock.waiting.popleft()[1].set()
            if not lock.holders:
                del self._locks[name]

    @contextmanager
    def holding(self, exclusive_by_name: Mapping[str, bool]) -> Iterator[None]:
        """Hold several locks. They are taken in name order, which rules out deadlock."""
        held = []
        try:
            for name in sorted(exclusive_by_name):
                self._acquire(name, exclusive_by_name[name])
                held.append(name)
            yield
        finally:
            for name in held:
                self._release(name)
