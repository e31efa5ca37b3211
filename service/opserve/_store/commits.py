"""Group commit: the writes that are waiting for the disk share one transaction, and so one `fsync`."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from opserve._disk.catalogue import IdempotencyRecord
from opserve._disk.folder import Change, DataFolder, RowsChange
from opserve._scheduler.queues import Job, Queue
from opserve._scheduler.scheduler import Scheduler
from opserve._store.resident import Resident
from opserve_kernels._api import Allowance, RowWrite, preview, run_within

_MAX_WRITES = 100  # One SQL statement takes a row for each, and old versions of SQLite bind at most 999 values.
_MAX_BYTES = 1 << 23
_QUIET_ROUNDS = 3  # A request takes two rounds of the loop to get from its socket to this queue.
_MAX_GATHERING_SECONDS = 0.01


class Commit(Job[None]):
    """One write. Once its version is settled, `record_for` gives what to keep for a retry of it."""

    def __init__(self, name: str, record_for: Callable[[int], IdempotencyRecord | None], nbytes: int) -> None:
        super().__init__(lambda: None)
        self.name, self.record_for, self.nbytes = name, record_for, nbytes


class TensorCommit(Commit):
    """The replacement or the deletion of a whole tensor, which its request holds exclusively."""

    def __init__(self, change: Change, record_for: Callable[[int], IdempotencyRecord | None]) -> None:
        super().__init__(change.name, record_for, 0)
        self.change = change


class RowsCommit(Commit):
    """An update of some rows. Those of one tensor get their versions in the order in which they were queued."""

    def __init__(
        self, name: str, resident: Resident, update: RowWrite, record_for: Callable[[int], IdempotencyRecord | None]
    ) -> None:
        super().__init__(name, record_for, update.nbytes)
        self.resident, self.update = resident, update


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
        """Take the writes at the front. Those to one tensor are logged as one, so they must agree on what a row is."""
        if not self._is_gathered:
            if not self._is_gathering:
                self._is_gathering = True
                asyncio.get_running_loop().call_soon(self._gather, len(self.waiting), 0)
            return []
        self._is_gathered = False
        taken: list[Commit] = []
        shapes: dict[str, object] = {}
        nbytes = 0
        while self.waiting and len(taken) < _MAX_WRITES:
            nbytes += (write := self.waiting[0]).nbytes
            shape = isinstance(write, RowsCommit) and write.update.table.shape
            if taken and (nbytes > _MAX_BYTES or shapes.get(write.name, shape) != shape):
                break
            shapes[write.name] = shape
            taken.append(self.waiting.popleft())
        return taken

    def run(self, jobs: Sequence[Commit]) -> None:
        try:
            # With an allowance, a loop that is not compiled yet is an error, and holds no other write up.
            changes = run_within(Allowance(), partial(self._commit, jobs))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].outcome = error
            else:  # Each write gets only its own error.
                for job in jobs:
                    self.run([job])
            return
        for resident, change in changes:
            resident.set_rows(change.rows, change.values)
            resident.version = change.version
        for job in jobs:
            job.outcome = [None]

    def _commit(self, jobs: Sequence[Commit]) -> list[tuple[Resident, RowsChange]]:
        """Make the writes durable, and return the rows that must then change in memory."""
        whole = [job for job in jobs if isinstance(job, TensorCommit)]
        records = [job.record_for(job.change.version) for job in whole]
        by_tensor: dict[Resident, list[RowsCommit]] = {}
        for job in jobs:
            if isinstance(job, RowsCommit):
                by_tensor.setdefault(job.resident, []).append(job)
        updated = []
        for resident, writes in by_tensor.items():
            rows, values = preview([write.update for write in writes])
            records += [write.record_for(version) for version, write in enumerate(writes, resident.version + 1)]
            version = resident.version + len(writes)
            updated.append(
                (resident, RowsChange(writes[0].name, version, len(writes), rows, values, resident.array.nbytes))
            )
        changes = [*(job.change for job in whole), *(change for _, change in updated)]
        self._folder.commit(changes, [record for record in records if record is not None])
        return updated
