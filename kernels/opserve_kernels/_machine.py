"""How many cores and how much memory this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from opserve_kernels._caller import this_thread

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_threads: int | None = None


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, v1 or v2, since a limit on any of them applies."""
    for line in _words(_MEMBERSHIP):
        _, _, after_id = line.partition(":")
        controllers, _, group = after_id.partition(":")
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            relative = Path(group.lstrip("/"))
            yield from (root / folder for folder in (relative, *relative.parents))


@cache
def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        limit = _words(folder / "cpu.max")
        if not limit:  # Cgroups v1 keep the quota and its period in two files.
            limit = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return max(cores, 1)


@cache
def usable_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            memory = min(memory, int(limit[0]))
    return memory


def thread_count() -> int:
    """Return the threads that one op may use: the caller's, else `OPSERVE_THREADS`, else the usable cores."""
    global _threads
    own = this_thread.caller.threads
    if own is not None:
        return own
    if _threads is None:
        setting = os.environ.get("OPSERVE_THREADS", "").strip()
        if setting and not (setting.isdecimal() and int(setting) > 0):
            raise ValueError(f"OPSERVE_THREADS must be a positive whole number, not {setting!r}")
        _threads = int(setting) if setting else usable_cores()
    return _threads


def spinning_thread_count() -> int:
    """Return the threads for BLAS and ONNX Runtime. Theirs wait by spinning, so more than the cores is very slow."""
    return min(thread_count(), usable_cores())
