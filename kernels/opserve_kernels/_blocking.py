"""Lets a thread that must stay responsive, such as an event loop, run only what is already compiled."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
TEXT_COST = 64  # A pass over text takes about as long as one over this many times as many bytes of numbers.
_QUICK_BYTES = 1 << 22  # A pass over this much takes a fraction of a millisecond.


class WouldBlockError(Exception):
    """The work needs a slow step. Nothing has changed: run it again on another thread."""


class _State(threading.local):
    responsive = False


_state = _State()


def run_nonblocking(work: Callable[[], T]) -> T:
    """Run `work` here, raising `WouldBlockError` at its first slow step."""
    _state.responsive = True
    try:
        return work()
    finally:
        _state.responsive = False


def may_block() -> None:
    """Call before a slow step, such as compiling."""
    if _state.responsive:
        raise WouldBlockError


def may_scan(nbytes: int) -> None:
    """Call before a pass over memory."""
    if nbytes > _QUICK_BYTES:
        may_block()
