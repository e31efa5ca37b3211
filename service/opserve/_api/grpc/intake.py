"""Limits how many messages are on their way in at once.

gRPC tells a message's size only once it holds all of it, so the budget cannot refuse one in time. But it takes in
little of a message until that is read. So reads take turns.
"""

import asyncio
from typing import Any

import grpc

from opserve._api.grpc.tensors import MAX_MESSAGE_BYTES
from opserve._runtime.settings import Settings

_MIN_TURNS = 2


def largest_message(settings: Settings) -> int:
    return min(settings.max_request_bytes, settings.max_memory_bytes, MAX_MESSAGE_BYTES)


class Intake:
    def __init__(self, settings: Settings, turn_seconds: float) -> None:
        """A read that outlasts `turn_seconds` goes on without its turn, so that a slow sender holds nobody up."""
        self._turns = asyncio.Semaphore(max(settings.max_memory_bytes // largest_message(settings), _MIN_TURNS))
        self._turn_seconds = turn_seconds

    async def read(self, rpc: Any) -> bytes | None:
        """Return a call's next message, or None if it has no more."""
        has_turn: bool = await self._turns.acquire()

        def end_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._turns.release()

        timer = asyncio.get_running_loop().call_later(self._turn_seconds, end_turn)
        try:
            return await read_message(rpc)
        finally:
            timer.cancel()
            end_turn()


async def read_message(rpc: Any) -> bytes | None:
    try:
        data = await rpc.read()
    except grpc.aio.BaseError:
        return None
    return None if data is grpc.aio.EOF else bytes(data)
