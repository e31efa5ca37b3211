"""The one bounded thread pool that large inputs are split across."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from opserve_kernels._deferral import about_to_touch
from opserve_kernels._machine import thread_count

PIECE_BYTES = 1 << 20  # Below this, waking a thread costs more than it saves.
_PIECES_PER_THREAD = 4


class _Batch:
    """The pieces of one split. The caller and any free workers take them in turn, so a busy pool only slows it."""

    def __init__(self, work: Callable[[int, int], object], count: int, pieces: int) -> None:
        self._work: Callable[[int, int], object] | None = work
        self._waiting = [(count * piece // pieces, count * (piece + 1) // pieces) for piece in reversed(range(pieces))]
        self._unfinished = pieces
        self._error: BaseException | None = None
        self._guard = threading.Lock()
        self._finished = threading.Lock()
        self._finished.acquire()

    def assist(self) -> None:
        while True:
            with self._guard:
                if not self._waiting or self._work is None:
                    return
                start, stop = self._waiting.pop()
            try:
                self._work(start, stop)
            except BaseException as error:
                self._error = error
            with self._guard:
                self._unfinished -= 1
                if not self._unfinished:
                    self._work = None  # An idle worker must not keep the tensors alive.
                    self._finished.release()

    def wait(self) -> None:
        self._finished.acquire()
        if self._error is not None:
            raise self._error


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches: SimpleQueue[_Batch] = SimpleQueue()
        self._workers = 0
        self._growing = threading.Lock()

    def offer(self, batch: _Batch, helpers: int) -> None:
        with self._growing:
            while self._workers < helpers:
                threading.Thread(target=self._serve, name="opserve-kernel", daemon=True).start()
                self._workers += 1
        for _ in range(helpers):
            self._batches.put(batch)

    def _serve(self) -> None:
        while True:
            self._batches.get().assist()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


def split(work: Callable[[int, int], object], count: int, nbytes: int, per_thread: int = _PIECES_PER_THREAD) -> None:
    """Call `work(start, stop)` over `range(count)`, in parallel if it touches enough bytes.

    The cuts depend on the thread count, so no result may depend on them.
    """
    about_to_touch(nbytes)
    threads = thread_count()
    pieces = min(count, nbytes // PIECE_BYTES, threads * per_thread)
    if pieces < 2 or threads < 2:
        work(0, count)
        return
    batch = _Batch(work, count, pieces)
    _pool.offer(batch, min(threads, pieces) - 1)
    batch.assist()
    batch.wait()
