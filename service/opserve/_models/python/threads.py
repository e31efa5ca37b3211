"""Runs users' code on threads that a server can stop without, and finds and interrupts code that does not return."""

import ctypes
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from opserve._runtime.user_code import line_within

T = TypeVar("T")


class Interrupted(BaseException):
    """This is raised within code that has run for too long. It is no Exception, so that few handlers catch it."""


def _raise_in_thread(thread: int, error: type[BaseException] | None) -> None:
    """Raise an error at a thread's next line of Python, or withdraw one that is pending."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error) if error else None)


class Watched:
    """One call of users' code, which another thread may look at."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread: int | None = None
        self._guard = threading.Lock()
        self._is_interrupted = False

    def run(self, work: Callable[[], T]) -> T:
        self._thread = threading.get_ident()
        try:
            return work()
        finally:
            with self._guard:
                self._thread = None
                if self._is_interrupted:
                    _raise_in_thread(threading.get_ident(), None)

    def line(self) -> str:
        frame = sys._current_frames().get(self._thread or 0)
        frames = list(traceback.walk_stack(frame)) if frame else []
        return line_within(reversed(frames), self._folder)

    def interrupt(self) -> None:
        """Stop a loop in Python, which would slow the whole server. A call into a library goes on until it returns."""
        with self._guard:
            if self._thread is not None:
                self._is_interrupted = True
                _raise_in_thread(self._thread, Interrupted)


def _work_through(tasks: "queue.SimpleQueue[Callable[[], object] | None]") -> None:
    while task := tasks.get():
        task()
        del task  # It holds its model, whose end is what ends this thread.
    tasks.put(None)


class DaemonThreads:
    """Unlike an executor's, these threads are not waited for when the process exits."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._count = 0

    def submit(self, task: Callable[[], object], needed: int) -> None:
        """`needed` counts the tasks that are under way, with this one."""
        if self._count < needed:
            self._count += 1
            threading.Thread(target=_work_through, args=[self._tasks], name="opserve-code", daemon=True).start()
        self._tasks.put(task)

    def close(self) -> None:
        self._tasks.put(None)
