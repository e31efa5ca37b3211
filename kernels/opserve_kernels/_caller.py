"""Lets a server meter, stop and pace the work that a thread does for it. A plain call of an op needs none of this."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Caller:
    """Whoever a thread is working for. This base class stands for a program that calls ops itself."""

    def __init__(
        self, threads: int | None = None, compiler: Callable[[Any], Future[bytes | None]] | None = None
    ) -> None:
        self.threads = threads  # One op may use this many, in place of the process's default.
        self.compiler = compiler  # It compiles loops in another process.

    def charge(self, nbytes: int) -> None:
        """Count memory that the work is about to take. Raise an error to refuse it."""

    def check_present(self) -> None:
        """Raise an error if nobody wants the result any more."""

    def wait_for(self, future: Future[T]) -> T:
        """Wait for the compiler."""
        return future.result()


class _ThisThread(threading.local):
    caller = Caller()


this_thread = _ThisThread()


def check_wanted() -> None:
    """Call between the parts of work that can take seconds, so that it ends when nobody waits for it any more."""
    this_thread.caller.check_present()
