"""Counts what resident tensors, uploads and downloads hold against `--max-memory-bytes`."""

import threading
from collections.abc import Callable
from typing import Self

from opserve_kernels._errors import TooLargeError


class Budget:
    def __init__(self, limit: int, reclaim: Callable[[], bool]) -> None:
        """`reclaim` gives up some memory that is held only for a download, or returns False if there is none."""
        self.limit = limit
        self._used = 0
        self._reclaim = reclaim
        self._guard = threading.Lock()

    @property
    def free(self) -> int:
        return self.limit - self._used

    def _take(self, nbytes: int) -> bool:
        with self._guard:
            if nbytes > self.free:
                return False
            self._used += nbytes
            return True

    def lease(self, nbytes: int, what: str) -> "Lease":
        lease = Lease(self)
        lease.resize(nbytes, what)
        return lease


class Lease:
    """Some bytes of the budget. As a context manager, it gives back what it still has."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.nbytes = 0

    def try_resize(self, nbytes: int) -> bool:
        if not self._budget._take(nbytes - self.nbytes):
            return False
        self.nbytes = nbytes
        return True

    def resize(self, nbytes: int, what: str) -> None:
        """Downloads are cut off to make room."""
        budget = self._budget
        while not self.try_resize(nbytes):
            if nbytes > budget.limit or not budget._reclaim():
                raise TooLargeError(
                    f"{what} needs {nbytes} bytes, but only {budget.free + self.nbytes} of the {budget.limit}"
                    " that --max-memory-bytes allows are free"
                )

    def hand_over(self) -> "Lease":
        """A new lease with this one's bytes, for an owner that outlives it."""
        heir = Lease(self._budget)
        heir.nbytes, self.nbytes = self.nbytes, 0
        return heir

    def release(self) -> None:
        self.try_resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()
