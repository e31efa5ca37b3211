"""Compiles loops in a child process, since a compile would hold the parent's GIL for most of a second.

The processes exchange pickles over pipes. The pickles hold only this package's functions and datatypes, and machine
code.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from opserve_kernels._code_files import cache_folders
from opserve_kernels._native import disk_cache
from opserve_kernels._native.cpus import Cpu, this_cpu
from opserve_kernels._native.jit import Specialisation

_IDLE_SECONDS = 30  # After this long the process ends, and gives its memory back.
_LOWEST_PRIORITY = 19


class CompilerProcess:
    """A child process that compiles loops. It starts on demand, and ends when it is idle or its parent exits."""

    def __init__(self, cpu: Cpu | None = None, folder: Path | None = None, is_nice: bool = False) -> None:
        """Compile for `cpu` into `folder`, or by default for this machine into its cache.

        With `is_nice`, the process runs at the lowest priority, so it uses only spare CPU time.
        """
        self._niceness = _LOWEST_PRIORITY if is_nice else 0
        self._is_compiling = False
        self._is_closed = False
        self._cpu = cpu
        self._folders = [folder] if folder else cache_folders()
        self._requests: queue.SimpleQueue[tuple[Specialisation, Future[bytes | None]] | None] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self.unsaved = 0
        threading.Thread(target=self._serve, name="opserve-compiler", daemon=True).start()

    def submit(self, wanted: Specialisation) -> Future[bytes | None]:
        """Return a future for a loop's code. Its result is None if the process failed to compile the loop."""
        future: Future[bytes | None] = Future()
        future.set_running_or_notify_cancel()  # Others may be waiting for it too, so nobody can cancel it.
        self._requests.put((wanted, future))
        return future

    def close(self) -> None:
        """End the process and its thread. Loops that are not compiled yet give None."""
        self._is_closed = True
        self._requests.put(None)
        process = self._process
        if process is not None:
            process.kill()

    @property
    def backlog(self) -> int:
        return self._requests.qsize() + (1 if self._is_compiling else 0)

    def _serve(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=_IDLE_SECONDS if self._process else None)
            except queue.Empty:
                self._stop()
                continue
            if request is None:
                self._stop()
                return
            wanted, future = request
            self._is_compiling = True
            code = self._cached_or_compiled(wanted)
            self._is_compiling = False
            future.set_result(code)

    def _cached_or_compiled(self, wanted: Specialisation) -> bytes | None:
        cpu = self._cpu or this_cpu()
        code = disk_cache.load(wanted.name, cpu, self._folders)
        if code:
            return code
        if self._is_closed:
            return None
        try:
            code = self._compile_in_child(wanted)
        except Exception:  # It could not start, or was killed, or the loop itself is wrong.
            self._stop()
            return None
        if not disk_cache.save(wanted.name, cpu, self._folders, code):
            self.unsaved += 1
        return code

    def _compile_in_child(self, wanted: Specialisation) -> bytes:
        if self._process is None:
            self._process = self._start()
        process = self._process
        assert process.stdin
        assert process.stdout
        pickle.dump(wanted, process.stdin)
        process.stdin.flush()
        name, code = pickle.load(process.stdout)
        if name != wanted.name:
            raise RuntimeError("the package's files have changed since this process started")
        return bytes(code)

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        if self._cpu is not None:
            environment |= {"NUMBA_CPU_NAME": self._cpu.name, "NUMBA_CPU_FEATURES": self._cpu.features}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, **pipes)
        if self._niceness:  # This is set from here, so that it holds for the process's imports too.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, self._niceness)
        return process

    def _stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


def _compile_for_parent() -> None:
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr
    while True:  # An EOFError ends this, when the parent has gone.
        wanted: Specialisation = pickle.load(sys.stdin.buffer)
        name = wanted.name
        _, code = wanted.compile()
        pickle.dump((name, code), replies)
        replies.flush()


if __name__ == "__main__":
    _compile_for_parent()
