"""What the workers share. Their parent makes it before it forks them, so it outlives any of them."""

import mmap
import os
import secrets
import socket
import uuid
from collections.abc import MutableSequence
from enum import IntEnum
from typing import NamedTuple, cast

from opserve._runtime.budget import Ledger

OWNER = 0


class State(IntEnum):
    DOWN = 0
    LOADING = 1  # It answers health checks, and other requests wait.
    READY = 2


def _cells(count: int) -> MutableSequence[int]:
    return cast(MutableSequence[int], memoryview(mmap.mmap(-1, 8 * count)).cast("q"))


class Shared:
    def __init__(self, count: int, has_gpu: bool) -> None:
        self.count = count
        self.has_gpu = has_gpu
        self.instance = uuid.uuid4().hex
        self.key = secrets.token_urlsafe(32)
        self.states = _cells(count)
        self.is_serving = _cells(
            count
        )  # Such a worker is ready and has all its ports open, so it is given connections.
        self.resident_bytes = _cells(count)
        self.request_bytes = _cells(count)
        self.owner_health = _cells(2)  # The owner says here whether it has failed, and whether it is ready.
        # The parent keeps these open, so that no other program can take the port of a worker that has died.
        self.listeners = [socket.create_server(("127.0.0.1", 0), backlog=4096) for _ in range(count)]
        # Each worker leaves here the counts that it last reported, so that no sum falls when it dies.
        self.count_files = [os.memfd_create("opserve-counts") for _ in range(count)]

    def ready_workers(self) -> list[int]:
        return [number for number in range(self.count) if self.states[number] == State.READY]

    def note_death(self, number: int) -> None:
        self.states[number] = State.DOWN
        self.is_serving[number] = False
        self.resident_bytes[number] = 0
        self.request_bytes[number] = 0
        if number == OWNER:
            self.owner_health[0] = 0


class Worker(NamedTuple):
    number: int
    shared: Shared

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.shared.resident_bytes, self.shared.request_bytes, self.number)
