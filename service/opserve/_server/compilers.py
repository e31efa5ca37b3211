"""The processes that compile the kernels' loops, so that the server's own process only loads machine code."""

import logging
import time
from concurrent.futures import Future

from opserve_kernels._api import usable_cores
from opserve_kernels._api.compiling import CompilerProcess, Specialisation, cached_code

_MAX_PROCESSES = 2  # Each takes about 0.2 GB, and a request needs its loops one after another.
_log = logging.getLogger("opserve")


class Compilers:
    def __init__(self, in_background: bool = False) -> None:
        """Those that work `in_background` take only the processor time that nothing else wants, and log nothing."""
        count = 1 if in_background else min(usable_cores(), _MAX_PROCESSES)
        self._processes = [CompilerProcess(is_nice=in_background) for _ in range(count)]
        self._in_background = in_background

    def submit(self, wanted: Specialisation) -> Future[bytes | None]:
        code = cached_code(wanted)
        if code:
            future: Future[bytes | None] = Future()
            future.set_result(code)
            return future
        future = min(self._processes, key=lambda process: process.backlog).submit(wanted)
        if not self._in_background:
            name = f"{wanted.module.rpartition('.')[2]}.{wanted.factory.strip('_')}"
            started = time.monotonic()
            _log.info("compiling the loop %s", name)
            future.add_done_callback(
                lambda _: _log.info("compiled the loop %s in %.2f s", name, time.monotonic() - started)
            )
        return future

    def close(self) -> None:
        for process in self._processes:
            process.close()
