"""The one bounded pool of threads that large inputs are split across.

The pool's threads, the helpers, work for one caller at a time. Meanwhile any other caller runs its loop on its own
thread, which keeps the cores just as busy.
"""

import atexit
import ctypes
import os
import threading
from functools import cache, partial
from typing import Any

import numba

from opserve_kernels._machine import thread_count
from opserve_kernels._native.jit import INT, Compiled, Loop, entry_point, inline_jit, specialised
from opserve_kernels._native.job_state import (
    ARGUMENTS,
    ASLEEP,
    BUSY,
    COUNT,
    FAILED,
    FUNCTION,
    HELPERS,
    JOB_STATE,
    MAX_HELPERS,
    PIECES,
    STOPPING,
    UNCLAIMED,
    UNFINISHED,
    WAKE_LOCK,
    acquire,
    call_in_pieces,
    compare_and_swap,
    pause_cpu,
    read,
    release,
    run_piece,
    write,
    yield_cpu,
)

PIECE_BYTES = 1 << 17  # Below this, sharing costs more than it saves.
_PIECES_PER_THREAD = 8
_SPINS = 4096  # An idle thread polls this many times, for about 0.1 ms, before it sleeps. Waking it is slow.
_SPINS_PER_YIELD = 256
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_FRONT = 1 << 32  # UNCLAIMED holds a range of pieces, as first * _FRONT + end.


@inline_jit
def _wait(spins: int) -> None:
    pause_cpu()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        yield_cpu()


@inline_jit
def _run_unclaimed(from_front: bool) -> Any:
    """Run pieces until none is left. The caller and its helpers work from opposite ends, so each keeps its cache."""
    ran = False
    while True:
        unclaimed = read(UNCLAIMED)
        first, end = divmod(unclaimed, _FRONT)
        if first >= end:
            return ran
        if compare_and_swap(UNCLAIMED, unclaimed, unclaimed + _FRONT if from_front else unclaimed - 1):
            # The job cannot end, nor its cells change, until this piece is done.
            piece = first if from_front else end - 1
            count = read(COUNT)
            pieces = read(PIECES)
            if run_piece(read(FUNCTION), read(ARGUMENTS), count * piece // pieces, count * (piece + 1) // pieces):
                write(FAILED, 1)
            left = read(UNFINISHED)
            while not compare_and_swap(UNFINISHED, left, left - 1):
                left = read(UNFINISHED)
            ran = True


@inline_jit
def _wake(helpers: int) -> None:
    for helper in range(helpers):
        if read(ASLEEP + helper) and compare_and_swap(ASLEEP + helper, 1, 0):
            release(read(WAKE_LOCK + helper))


@specialised
def _dispatcher() -> Loop:
    def dispatch(function: int, arguments: int, count: int, pieces: int) -> None:
        """Run a loop's pieces together with the helpers, or alone if they are busy."""
        if not compare_and_swap(BUSY, 0, 1):
            if run_piece(function, arguments, 0, count):
                raise RuntimeError
            return
        write(FUNCTION, function)
        write(ARGUMENTS, arguments)
        write(COUNT, count)
        write(PIECES, pieces)
        write(FAILED, 0)
        write(UNFINISHED, pieces)
        compare_and_swap(UNCLAIMED, read(UNCLAIMED), pieces)  # Unlike a write, this is seen before the next read.
        _wake(min(read(HELPERS), pieces - 1))
        _run_unclaimed(True)
        spins = 0
        while read(UNFINISHED):
            spins += 1
            _wait(spins)
        failed = read(FAILED)
        write(BUSY, 0)
        if failed:
            raise RuntimeError

    return Loop(dispatch, (INT,) * 4, takes_range=False)


@specialised
def _launcher(*argument_types: Any) -> Loop:
    def launch(dispatcher: int, loop: int, arguments: Any, count: int, pieces: int) -> None:
        if call_in_pieces(dispatcher, loop, arguments, count, pieces):
            raise RuntimeError("a piece of a kernel failed")

    return Loop(launch, (INT, INT, numba.types.Tuple(argument_types), INT, INT), takes_range=False)


@cache
def _in_pieces(loop: Compiled) -> Compiled:
    address, types = entry_point(loop)
    return partial(_launcher(*types[:-2]), entry_point(_dispatcher())[0], address)


@specialised
def _helper() -> Loop:
    def help_until_stopped(me: int) -> None:
        acquire(read(WAKE_LOCK + me))
        while not read(STOPPING):
            spins = 0
            while spins < _SPINS:
                spins = 0 if _run_unclaimed(False) else spins + 1
                _wait(spins)
            compare_and_swap(ASLEEP + me, 0, 1)
            # Check again, since a job posted just before that line saw this thread awake and did not wake it.
            first, end = divmod(read(UNCLAIMED), _FRONT)
            if not ((first < end or read(STOPPING)) and compare_and_swap(ASLEEP + me, 1, 0)):
                acquire(read(WAKE_LOCK + me))

    return Loop(help_until_stopped, (INT,), takes_range=False)


@specialised
def _stopper() -> Loop:
    def stop_helpers() -> None:
        compare_and_swap(STOPPING, 0, 1)
        _wake(read(HELPERS))

    return Loop(stop_helpers, (), takes_range=False)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        JOB_STATE.fill(0)
        self._threads: list[threading.Thread] = []
        self._growing = threading.Lock()

    def grow(self, helpers: int) -> None:
        if len(self._threads) >= min(helpers, MAX_HELPERS):
            return
        helper = _helper()
        self._stop_helpers = _stopper()
        with self._growing:
            for number in range(len(self._threads), min(helpers, MAX_HELPERS)):
                JOB_STATE[WAKE_LOCK + number] = _new_lock()
                JOB_STATE[HELPERS] = number + 1
                thread = threading.Thread(target=helper, args=[number], name="opserve-kernel", daemon=True)
                thread.start()
                self._threads.append(thread)

    def stop(self) -> None:
        """Stop the threads, which must not spin in compiled code while the interpreter frees it."""
        if self._threads:
            self._stop_helpers()
        for thread in self._threads:
            thread.join(1)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
atexit.register(_pool.stop)


def parallel_for(
    loop: Compiled, count: int, nbytes: int, *arguments: Any, per_thread: int = _PIECES_PER_THREAD
) -> None:
    """Call `loop(*arguments, start, stop)` on ranges that cover `range(count)` once, on several threads if that pays.

    `nbytes` is how much memory the whole loop touches. The ranges depend on the thread count, so the loop's results
    must not depend on the ranges.
    """
    if nbytes >= 2 * PIECE_BYTES:
        threads = thread_count()
        pieces = min(count, nbytes // PIECE_BYTES, threads * per_thread)
        if threads > 1 and pieces > 1:
            _pool.grow(min(threads, pieces) - 1)
            _in_pieces(loop)(arguments, count, pieces)
            return
    loop(*arguments, 0, count)
