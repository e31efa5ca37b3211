"""The one bounded pool of threads that large inputs are split across.

One caller at a time has its help. Any other runs alone meanwhile, which keeps the cores just as busy.
"""

import atexit
import os
import threading
from queue import SimpleQueue
from typing import Any

from opserve_kernels._deferral import about_to_touch
from opserve_kernels._machine import thread_count
from opserve_kernels._native.board import (
    ARGUMENTS,
    BOARD,
    COUNT,
    DISPATCHER,
    FAILED,
    FUNCTION,
    PIECES,
    TAKEN,
    UNCLAIMED,
    UNFINISHED,
    exchanged,
    give_way,
    read,
    relax,
    run_piece,
    write,
)
from opserve_kernels._native.jit import INT, Compiled, Loop, native_address, scalar, specialised

PIECE_BYTES = 1 << 17  # Below this, sharing costs more than it saves.
_PIECES_PER_THREAD = 8
_SPINS = 4096  # An idle thread looks for work this often, about 0.1 ms, before it sleeps. Waking it is slow.
_SPINS_PER_YIELD = 256
_FRONT = 1 << 32  # UNCLAIMED holds a range of pieces, as first * _FRONT + end.


@scalar
def _wait(spins: int) -> None:
    relax()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        give_way()


@scalar
def _run_unclaimed(from_front: bool) -> Any:
    """Run pieces until none is left. The caller and its helpers work from opposite ends, so each keeps its cache."""
    ran = False
    while True:
        unclaimed = read(UNCLAIMED)
        first, end = divmod(unclaimed, _FRONT)
        if first >= end:
            return ran
        if exchanged(UNCLAIMED, unclaimed, unclaimed + _FRONT if from_front else unclaimed - 1):
            # The job cannot end, nor its cells change, until this piece is done.
            piece, count, pieces = first if from_front else end - 1, read(COUNT), read(PIECES)
            if run_piece(read(FUNCTION), read(ARGUMENTS), count * piece // pieces, count * (piece + 1) // pieces):
                write(FAILED, 1)
            left = read(UNFINISHED)
            while not exchanged(UNFINISHED, left, left - 1):
                left = read(UNFINISHED)
            ran = True


@specialised
def _dispatcher() -> Loop:
    def dispatch(function: int, arguments: int, count: int, pieces: int) -> Any:
        if not exchanged(TAKEN, 0, 1):
            return run_piece(function, arguments, 0, count)
        for cell, value in ((FUNCTION, function), (ARGUMENTS, arguments), (COUNT, count), (PIECES, pieces)):
            write(cell, value)
        write(FAILED, 0)
        write(UNFINISHED, pieces)
        write(UNCLAIMED, pieces)
        _run_unclaimed(True)
        spins = 0
        while read(UNFINISHED):
            spins += 1
            _wait(spins)
        failed = read(FAILED)
        write(TAKEN, 0)
        return failed

    return Loop(dispatch, (INT,) * 4, called_natively=True)


@specialised
def _helper() -> Loop:
    def help_until_idle() -> None:
        spins = 0
        while spins < _SPINS:
            spins = 0 if _run_unclaimed(False) else spins + 1
            _wait(spins)

    return Loop(help_until_idle, ())


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        BOARD.fill(0)
        self._threads: list[threading.Thread] = []
        self._asleep: list[None] = []  # an item for each sleeping thread
        self._alarms: SimpleQueue[bool] = SimpleQueue()
        self._growing = threading.Lock()

    def wake(self, helpers: int) -> None:
        if len(self._threads) < helpers:
            self._grow(helpers)
        while len(self._threads) - len(self._asleep) < helpers:
            try:
                self._asleep.pop()
            except IndexError:  # Another caller woke the last one.
                return
            self._alarms.put(True)

    def _grow(self, helpers: int) -> None:
        help_until_idle = _helper()
        BOARD[DISPATCHER] = native_address(_dispatcher())
        with self._growing:
            while len(self._threads) < helpers:
                thread = threading.Thread(
                    target=self._serve, args=[help_until_idle], name="opserve-kernel", daemon=True
                )
                thread.start()
                self._threads.append(thread)

    def _serve(self, help_until_idle: Compiled) -> None:
        while True:
            help_until_idle()
            self._asleep.append(None)
            if not self._alarms.get():
                return

    def stop(self) -> None:
        """A thread must not spin in compiled code while the interpreter frees it."""
        for _ in self._threads:
            self._alarms.put(False)
        for thread in self._threads:
            thread.join(1)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
atexit.register(_pool.stop)


def split(loop: Compiled, count: int, nbytes: int, *arguments: Any, per_thread: int = _PIECES_PER_THREAD) -> None:
    """Call `loop(*arguments, start, stop)` over `range(count)`, in parallel if it touches enough bytes.

    The cuts depend on the thread count, so no result may depend on them.
    """
    if nbytes >= 2 * PIECE_BYTES:
        about_to_touch(nbytes)
        threads = thread_count()
        if threads > 1 and (pieces := min(count, nbytes // PIECE_BYTES, threads * per_thread)) > 1:
            _pool.wake(min(threads, pieces) - 1)
            loop(*arguments, -pieces, count)
            return
    loop(*arguments, 0, count)
