"""Bounds the open connections, and ends those that have stalled."""

import asyncio
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opserve._api.connection import Connection

SURPLUS = 128  # Connections past the limit get one reply: to a health probe, or else a 503.
_CLOSING_SECONDS = 1  # This is for the last bytes of replies, and for clients that were refused.
_MIN_PROGRESS = 4096  # Fewer bytes than this in the time allowed is a stall.


class Connections:
    def __init__(self, limit: int, stall_seconds: float) -> None:
        self._limit = limit
        self._stall_seconds = stall_seconds
        self._progress: dict[Connection, tuple[int, float]] = {}  # Each had moved so many bytes by that time.
        self._surplus: dict[Connection, None] = {}

    def __len__(self) -> int:
        return len(self._progress)

    def add(self, connection: "Connection") -> None:
        self._progress[connection] = 0, time.monotonic()
        self._surplus[connection] = None
        if not self.has_place(connection) and len(self._surplus) > SURPLUS:
            oldest = next(iter(self._surplus))
            self.remove(oldest)
            oldest.transport.abort()

    def remove(self, connection: "Connection") -> None:
        self._progress.pop(connection, None)
        self._surplus.pop(connection, None)

    def has_place(self, connection: "Connection") -> bool:
        """Return whether a connection is within the limit. It takes a place if one has come free."""
        if connection in self._surplus and len(self._progress) - len(self._surplus) < self._limit:
            del self._surplus[connection]
        return connection not in self._surplus

    async def close_all(self) -> None:
        for connection in list(self._progress):
            connection.shutdown()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._progress and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(self._progress):
            connection.transport.abort()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(min(self._stall_seconds / 4, 1))
            now = time.monotonic()
            for connection, (before, since) in list(self._progress.items()):
                moved = connection.bytes_moved()
                if moved - before >= _MIN_PROGRESS or not connection.waits_for_peer():
                    self._progress[connection] = moved, now
                elif now - since > self._stall_seconds:
                    connection.give_up(self._stall_seconds)
