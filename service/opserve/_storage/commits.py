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
_QUIET_ROUNDS = 3  # A request takes two rounds of the loop to get from its socket to this queue.
_MAX_GATHERING_SECONDS = 0.01
# Once a write's version is settled, this gives what to keep for a retry of it.
RecordFor: TypeAlias = Callable[[int], IdempotencyRecord | None]


class Commit(Job[None]):
    """One write. Those to one name are logged as one, so they must be of one `kind`."""

    def __init__(self, name: str, record_for: RecordFor, nbytes: int, kind: object = None) -> None:
        super().__init__(lambda: None)
        self.name, self.record_for, self.nbytes, self.kind = name, record_for, nbytes, kind

    def prepare(self, writes: Sequence[Self]) -> tuple[Change, Callable[[], object]]:
        """Return the change that this write and the next make together, and what applies it in memory afterwards."""
        raise NotImplementedError


class WholeCommit(Commit):
    """The replacement or the deletion of a whole tensor or table, which its request holds exclusively."""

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
        self._folder, self._scheduler = folder, scheduler
        self._is_gathering = self._is_gathered = False

    def _gather(self, count: int, quiet_rounds: int) -> None:
        """Let the event loop go round while more writes keep coming, so that those which have arrived can join."""
        quiet_rounds = quiet_rounds + 1 if count == len(self.waiting) else 0
        waited = time.monotonic() - self.waiting[0].queued_at if self.waiting else math.inf
        if quiet_rounds < _QUIET_ROUNDS and waited < _MAX_GATHERING_SECONDS:
            asyncio.get_running_loop().call_soon(self._gather, len(self.waiting), quiet_rounds)
            return
        self._is_gathering, self._is_gathered = False, True
        self._scheduler.dispatch()

    def take(self) -> Sequence[Commit]:
        """Take the writes at the front. Those to one name get their versions in this order."""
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
            nbytes += (write := self.waiting[0]).nbytes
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
            else:  # Each write gets only its own error.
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
        prepared = [writes[0].prepare(writes) for writes in by_name.values()]
        records = [
            write.record_for(version)
            for writes, (change, _) in zip(by_name.values(), prepared, strict=True)
            for version, write in enumerate(writes, change.version - len(writes) + 1)
        ]
        self._folder.commit([change for change, _ in prepared], [record for record in records if record is not None])
        return [apply for _, apply in prepared]
