"""Group commit: the writes that are waiting for the disk share one transaction, and so one `fsync`."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

from opserve._runtime.queues import Job, Queue
from opserve._runtime.scheduler import Scheduler
from opserve._storage.disk.catalogue import IdempotencyRecord
from opserve._storage.disk.changes import Change
from opserve._storage.disk.folder import DataFolder
from opserve._storage.row_writes import RowsWrite

_MAX_WRITES = 100  # One SQL statement takes a row for each, and old versions of SQLite bind at most 999 values.
_MAX_BYTES = 1 << 23
_QUIET_ROUNDS = 3  # A request takes two iterations of the event loop to get from its socket to this queue.
_MAX_GATHERING_SECONDS = 0.01
# Given a write's final version, this returns the idempotency record to store with it.
RecordFor: TypeAlias = Callable[[int], IdempotencyRecord | None]


class Commit(Job[None]):
    """One write. Writes to the same name are logged together, so they must be of the same `kind`."""

    def __init__(self, name: str, record_for: RecordFor, nbytes: int, kind: object = None) -> None:
        super().__init__(lambda: None)
        self.name = name
        self.record_for = record_for
        self.nbytes = nbytes
        self.kind = kind

    def prepare(self, writes: Sequence[Self]) -> tuple[Change, Callable[[], object]]:
        """Return the combined change of `writes`, which start with this one, and a function that applies it."""
        raise NotImplementedError


class WholeCommit(Commit):
    """A change to a whole tensor or table, which its request holds exclusively."""

    def __init__(self, change: Change, record_for: RecordFor) -> None:
        super().__init__(change.name, record_for, 0)
        self._change = change

    def prepare(self, writes: Sequence[Self]) -> tuple[Change, Callable[[], object]]:
        return self._change, lambda: None


class RowsCommit(Commit):
    """A write to some rows of a tensor or a table."""

    def __init__(self, name: str, write: RowsWrite, record_for: RecordFor) -> None:
        super().__init__(name, record_for, write.nbytes, write.kind)
        self._write = write

    def prepare(self, writes: Sequence[Self]) -> tuple[Change, Callable[[], object]]:
        return self._write.prepare(self.name, [commit._write for commit in writes])


class CommitQueue(Queue[Commit]):
    def __init__(self, folder: DataFolder, scheduler: Scheduler) -> None:
        super().__init__(max_running=1, threads=0)
        self._folder = folder
        self._scheduler = scheduler
        self._is_gathering = self._is_gathered = False

    def _gather(self, count: int, quiet_rounds: int) -> None:
        """Delay the commit while more writes keep arriving, so that they join it. `count` is the last queue length."""
        quiet_rounds = quiet_rounds + 1 if count == len(self.waiting) else 0
        waited = time.monotonic() - self.waiting[0].queued_at if self.waiting else math.inf
        if quiet_rounds < _QUIET_ROUNDS and waited < _MAX_GATHERING_SECONDS:
            asyncio.get_running_loop().call_soon(self._gather, len(self.waiting), quiet_rounds)
            return
        self._is_gathering = False
        self._is_gathered = True
        self._scheduler.dispatch()

    def take(self) -> Sequence[Commit]:
        """Take the next batch of writes. Writes to the same name get their versions in this order."""
        if not self._is_gathered:
            if not self._is_gathering:
                self._is_gathering = True
                asyncio.get_running_loop().call_soon(self._gather, len(self.waiting), 0)
            return []
        self._is_gathered = False
        taken: list[Commit] = []
        kinds: dict[str, object] = {}
        nbytes = 0
        while self.waiting and len(taken) < _MAX_WRITES:
            write = self.waiting[0]
            nbytes += write.nbytes
            if taken and (nbytes > _MAX_BYTES or kinds.get(write.name, write.kind) != write.kind):
                break
            kinds[write.name] = write.kind
            taken.append(self.waiting.popleft())
        return taken

    def run(self, jobs: Sequence[Commit]) -> None:
        try:
            steps = self._commit(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].outcome = error
            else:  # Retry them one at a time, so that one bad write does not fail the others.
                for job in jobs:
                    self.run([job])
            return
        for apply in steps:
            apply()
        for job in jobs:
            job.outcome = [None]

    def _commit(self, jobs: Sequence[Commit]) -> list[Callable[[], object]]:
        """Make the writes durable, and return the steps that must then change the memory."""
        by_name: dict[str, list[Commit]] = {}
        for job in jobs:
            by_name.setdefault(job.name, []).append(job)
        changes = []
        steps = []
        records = []
        for writes in by_name.values():
            change, apply = writes[0].prepare(writes)
            changes.append(change)
            steps.append(apply)
        for writes, change in zip(by_name.values(), changes, strict=True):
            first_version = change.version - len(writes) + 1
            for version, write in enumerate(writes, first_version):
                record = write.record_for(version)
                if record is not None:
                    records.append(record)
        self._folder.commit(changes, records)
        return steps
