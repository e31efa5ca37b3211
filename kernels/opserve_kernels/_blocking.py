"""Bounds what work may do on a thread, so that a server can try it where it is cheap and move it if it proves slow."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
TEXT_COST = 64  # A pass over text takes about as long as one over this many times as many bytes of numbers.


class Allowance(NamedTuple):
    scan_bytes: float = math.inf  # All of the work's passes over memory may add up to this.
    may_block: bool = True
    may_spin: bool = True


RESPONSIVE = Allowance(1 << 22, may_block=False, may_spin=False)  # That takes a fraction of a millisecond.


class WouldBlockError(Exception):
    """The work needs more than its allowance, or must wait until `ready`. Nothing has changed, so run it again."""

    def __init__(self, scan_bytes: int = 0, spins: bool = False, ready: Future[Any] | None = None) -> None:
        self.scan_bytes, self.spins, self.ready = scan_bytes, spins, ready


class _State(threading.local):
    allowance: Allowance | None = None
    scanned = 0


class _Caller(threading.local):
    check_present: Callable[[], None] | None = None  # A server sets this, to raise an error once its caller has left.


_state = _State()
caller = _Caller()


def check_wanted() -> None:
    """Call between the parts of work that can take seconds, so that it ends when nobody waits for it any more."""
    if caller.check_present is not None:
        caller.check_present()


def run_within(allowance: Allowance, work: Callable[[], T]) -> T:
    """Run `work` here, and raise `WouldBlockError` at its first step that the allowance does not cover."""
    _state.allowance, _state.scanned = allowance, 0
    try:
        return work()
    finally:
        _state.allowance = None


def may_block() -> None:
    """Call before a step that may wait, or whose time cannot be foreseen."""
    if (allowance := _state.allowance) is not None and not allowance.may_block:
        raise WouldBlockError(_state.scanned)


def may_scan(nbytes: int) -> None:
    """Call before a pass over memory, or before other work that takes about as long as one over `nbytes`."""
    if (allowance := _state.allowance) is not None:
        _state.scanned = scanned = _state.scanned + nbytes
        if scanned > allowance.scan_bytes:
            raise WouldBlockError(scanned)


def may_spin(nbytes: int) -> None:
    """Call in place of `may_scan` before BLAS or ONNX Runtime uses all the cores.

    Their threads wait for each other by spinning, so such calls get less done side by side than in turn.
    """
    if (allowance := _state.allowance) is not None and not allowance.may_spin:
        raise WouldBlockError(_state.scanned + nbytes, spins=True)
    may_scan(nbytes)


def result_of(future: Future[T]) -> T:
    """Wait for a future, unless the work has an allowance. Its caller can then wait without holding a thread."""
    if _state.allowance is not None and not future.done():
        raise WouldBlockError(ready=future)
    return future.result()
