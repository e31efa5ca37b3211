"""Settings of the whole process, which a server may change only where the process is its own."""

import ctypes
import logging
import os
import platform
import resource
from dataclasses import replace

from threadpoolctl import threadpool_limits

from opserve._api.connections import SURPLUS
from opserve._runtime.settings import Settings
from opserve_kernels._api import usable_cores

# These are from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
_OTHER_FILES = 128
_log = logging.getLogger("opserve")


def _tune_malloc() -> None:
    """Stop glibc keeping freed blocks of up to 32 MiB for each thread, which can add up to several budgets."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 2), (_MMAP_THRESHOLD, 4 << 20), (_TRIM_THRESHOLD, 8 << 20)):
            ctypes.CDLL(None).mallopt(option, value)


def _allowed_connections(wanted: int, files_for_each: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted * files_for_each + SURPLUS + _OTHER_FILES
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
    if 0 <= hard < needed:
        wanted = max((hard - SURPLUS - _OTHER_FILES) // files_for_each, 1)
        _log.warning("the process may open only %d files, so it takes %d connections", hard, wanted)
    return wanted


def set_up_process(settings: Settings) -> Settings:
    """Tune the process for a server, and return the settings with as many connections as the system allows."""
    _tune_malloc()
    # NumPy's matmul would otherwise use every core of the host.
    threadpool_limits(min(settings.threads, usable_cores()))
    # The scheduler shares the cores out, and would not see the tokenizers' threads.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # gRPC's core would write lines of its own into the log, for a failed handshake or for the start of the compiler.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # A worker also has links to the owner, and the owner one for each connection of the others.
    return replace(settings, max_connections=_allowed_connections(settings.max_connections, settings.workers))
