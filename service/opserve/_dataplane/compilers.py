"""The processes that compile the loops which somebody is waiting for."""

import logging
import time
from concurrent.futures import Future

from opserve_kernels._api import usable_cores
from opserve_kernels._api.compiling import CompilerProcess, Specialisation

_MAX_PROCESSES = 2  # Each takes about 0.2 GB, and a request needs its loops one after another.
_log = logging.getLogger("opserve")


class Compilers:
    def __init__(self) -> None:
        self._processes = [CompilerProcess() for _ in range(min(usable_cores(), _MAX_PROCESSES))]

    def submit(self, wanted: Specialisation) -> Future[bytes | None]:
        name = f"{wanted.module.rpartition('.')[2]}.{wanted.factory.strip('_')}"
        started = time.monotonic()
        _log.info("compiling the loop %s", name)

        def report(_: object) -> None:
            _log.info("compiled the loop %s in %.2f s", name, time.monotonic() - started)

        future = min(self._processes, key=lambda process: process.backlog).submit(wanted)
        future.add_done_callback(report)
        return future
