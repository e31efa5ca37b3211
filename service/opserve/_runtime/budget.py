"""Counts what resident tensors and requests under way hold against `--max-memory-bytes`."""

import threading
from collections.abc import Callable, MutableSequence
from typing import NamedTuple, Self

from opserve._runtime.errors import OverloadedError
from opserve_kernels._api import DEFAULT_LIMIT, TooLargeError, set_pool_limit

# A request may hold this much uncounted, so that a full server still takes a DELETE. The connections bound the total.
ALLOWANCE = 1 << 16


class Ledger(NamedTuple):
    """What each worker holds. With several workers it lies in memory that they share, and each writes its own cells."""

    resident: MutableSequence[int]  # Resident tensors hold these bytes, and so does whatever else outlives a request.
    request: MutableSequence[int]  # Requests under way hold these.
    own: int


class Budget:
    def __init__(self, limit: int, reclaim: Callable[[], bool], ledger: Ledger | None = None) -> None:
        """`reclaim` gives up some memory that is held only for a download, or returns False if there is none."""
        self.limit = limit
        self.reclaim = reclaim
        self._ledger = ledger or Ledger([0], [0], 0)
        self._guard = threading.Lock()
        self._reusable = 0
        self.take(0, 0)

    @property
    def resident_bytes(self) -> int:
        return sum(self._ledger.resident)

    @property
    def request_bytes(self) -> int:
        return sum(self._ledger.request)

    @property
    def used_bytes(self) -> int:
        return self.resident_bytes + self.request_bytes

    def _add(self, resident_bytes: int, request_bytes: int) -> None:
        ledger = self._ledger
        ledger.resident[ledger.own] += resident_bytes
        ledger.request[ledger.own] += request_bytes

    def take(self, resident_bytes: int, request_bytes: int) -> bool:
        """Take or give back some bytes. If they are not free, change nothing and return False."""
        growth = resident_bytes + request_bytes
        with self._guard:
            if growth > 0 and self.used_bytes + growth > self.limit:
                return False
            self._add(resident_bytes, request_bytes)
            free = self.limit - self.used_bytes
            if growth > 0 and free < 0:  # Another worker took the same bytes at the same moment.
                self._add(-resident_bytes, -request_bytes)
                return False
            # Freed blocks that are kept for reuse give way to what is counted.
            reusable = min(max(free, 0), self.limit // 8, DEFAULT_LIMIT) // len(self._ledger.resident)
            if reusable != self._reusable:
                set_pool_limit(reusable)
                self._reusable = reusable
            return True

    def refusal(self, what: str, nbytes: int, available_bytes: int) -> TooLargeError:
        return TooLargeError(
            f"{what} needs {nbytes} bytes, but only {max(available_bytes, 0)} of the {self.limit}"
            " that --max-memory-bytes allows are free"
        )


class Lease:
    """Some bytes of the budget that outlive a request. As a context manager, it gives back what it still has."""

    def __init__(self, budget: Budget, nbytes: int = 0) -> None:
        self._budget = budget
        self.nbytes = nbytes

    def try_resize(self, nbytes: int) -> bool:
        if not self._budget.take(nbytes - self.nbytes, 0):
            return False
        self.nbytes = nbytes
        return True

    def resize(self, nbytes: int, what: str) -> None:
        budget = self._budget
        while not self.try_resize(nbytes):
            if nbytes > budget.limit or not budget.reclaim():
                raise budget.refusal(
                    what, nbytes, budget.limit - budget.resident_bytes - budget.request_bytes + self.nbytes
                )

    def transfer(self) -> "Lease":
        """Move this lease's bytes to a new one, for an owner that outlives it."""
        heir = Lease(self._budget, self.nbytes)
        self.nbytes = 0
        return heir

    def absorb(self, other: "Lease") -> None:
        self.nbytes = self.nbytes + other.nbytes
        other.nbytes = 0

    def release(self) -> None:
        self.try_resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class MemoryAccount:
    """The memory that one request holds: its body, its tensors, its results and their temporaries.

    Asking for too much is a 413 if the request could not have it even alone, and otherwise a 503.
    """

    __slots__ = ("_budget", "_is_counting", "_reserved", "counted", "held")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._is_counting = True
        self.held = 0
        self._reserved = 0  # These bytes are for what the request will leave behind.
        self.counted = 0

    def _count(self, held: int, reserve: int, what: str, nbytes: int) -> None:
        budget = self._budget
        counted = max(held - ALLOWANCE, 0) + reserve
        while counted != self.counted and not budget.take(0, counted - self.counted):
            if counted <= budget.limit - budget.resident_bytes:
                raise OverloadedError(f"{what} needs {nbytes} bytes, which other requests hold for now")
            if counted > budget.limit or not budget.reclaim():  # Downloads are cut off to make room.
                raise budget.refusal(what, nbytes, budget.limit - budget.resident_bytes - max(counted - nbytes, 0))
        self.held = held
        self._reserved = reserve
        self.counted = counted

    def hold(self, nbytes: int, what: str = "the request") -> None:
        """Make this the whole of what the request holds."""
        if nbytes <= ALLOWANCE and not self.counted:
            self.held = nbytes
        else:
            self._count(nbytes, self._reserved, what, nbytes)

    def charge(self, nbytes: int, what: str = "the work") -> None:
        if not self._is_counting:
            return
        if self.held + nbytes <= ALLOWANCE:
            self.held += nbytes
        else:
            self._count(self.held + nbytes, self._reserved, what, nbytes)

    def stop_counting(self) -> None:
        """Let further charges pass. This is for work that frees more memory than it takes."""
        self._is_counting = False

    def shrink_to(self, nbytes: int) -> None:
        if nbytes < self.held:
            self.hold(nbytes)

    def reserve(self, nbytes: int, what: str, already_held: int = 0) -> None:
        """Count bytes that `transfer` will pass on. That cannot fail, so it may follow a commit."""
        self._count(max(self.held - already_held, 0), self._reserved + nbytes, what, nbytes)

    def transfer(self, nbytes: int) -> Lease:
        assert nbytes <= self._reserved
        self._budget.take(nbytes, -nbytes)
        self._reserved = self._reserved - nbytes
        self.counted = self.counted - nbytes
        return Lease(self._budget, nbytes)

    def close(self) -> None:
        if self.counted:
            self._count(0, 0, "", 0)
