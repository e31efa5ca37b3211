"""Bounds the open connections, and ends those that have stalled or are idle."""

import asyncio
import logging
import resource
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opserve._http.connection import Connection

_SURPLUS = 128  # Connections past the limit get one reply: to a health probe, or else a 503.
_OTHER_FILES = 128
_CLOSING_SECONDS = 1  # This is for the last bytes of replies, and for clients that were refused.
_MIN_PROGRESS = 4096  # Fewer bytes than this in the time allowed is a stall.
_log = logging.getLogger("opserve")


def _allowed_by_system(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SURPLUS + _OTHER_FILES
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
    if 0 <= hard < needed:
        wanted = max(hard - _SURPLUS - _OTHER_FILES, 1)
        _log.warning("the process may open only %d files, so it takes %d connections", hard, wanted)
    return wanted


class Connections:
    def __init__(self, limit: int, stall_seconds: float) -> None:
        self.limit, self.stall_seconds = _allowed_by_system(limit), stall_seconds
        self._progress: dict[Connection, tuple[int, float]] = {}  # Each had moved so many bytes by that time.
        self._surplus: dict[Connection, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._progress)

    def add(self, connection: "Connection", task: asyncio.Task[None]) -> None:
        self._tasks.add(task)  # The event loop keeps only a weak reference.
        task.add_done_callback(self._tasks.remove)
        self._progress[connection] = 0, time.monotonic()
        self._surplus[connection] = None
        if not self.has_place(connection) and len(self._surplus) > _SURPLUS:
            self.remove(oldest := next(iter(self._surplus)))
            oldest.abort()

    def remove(self, connection: "Connection") -> None:
        self._progress.pop(connection, None)
        self._surplus.pop(connection, None)

    def has_place(self, connection: "Connection") -> bool:
        """Return whether a connection is within the limit. It takes a place if one has come free."""
        if connection in self._surplus and len(self._progress) - len(self._surplus) < self.limit:
            del self._surplus[connection]
        return connection not in self._surplus

    async def close_all(self) -> None:
        for connection in list(self._progress):
            connection.close_when_idle()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._progress and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(self._progress):
            connection.abort()
        await asyncio.gather(*self._tasks)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(min(self.stall_seconds / 4, 1))
            now = time.monotonic()
            for connection, (before, since) in list(self._progress.items()):
                moved, timeout_seconds = connection.bytes_moved(), connection.timeout_seconds(self.stall_seconds)
                if timeout_seconds is None or moved - before >= _MIN_PROGRESS:
                    self._progress[connection] = moved, now
                elif now - since > timeout_seconds:
                    connection.give_up(self.stall_seconds)
