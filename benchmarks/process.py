"""What a server process holds in memory and uses of the CPU, as Linux reports it."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def _status_bytes(pid: int, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS")


def peak_extra_bytes(pid: int, action: Callable[[], object]) -> int:
    """Return how far the process's resident memory rises above its present level during `action`."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    idle = _status_bytes(pid, "VmRSS")
    action()
    return _status_bytes(pid, "VmHWM") - idle


def _parent_and_ticks(stat: Path) -> tuple[str, int]:
    fields = stat.read_text().rpartition(")")[2].split()
    return fields[1], sum(map(int, fields[11:13]))


def _cpu_ticks(pid: int) -> int:
    """Return the CPU time of a process and of all below it, among them those that compile."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            found[stat.parent.name] = _parent_and_ticks(stat)

    def total(process: str) -> int:
        return found[process][1] + sum(total(child) for child, (parent, _) in found.items() if parent == process)

    return total(str(pid))


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of the process alone, since a child that ends would take its share away."""
    return _parent_and_ticks(Path(f"/proc/{pid}/stat"))[1] / os.sysconf("SC_CLK_TCK")


def wait_until_idle(pid: int) -> None:
    """Wait until a server has used no CPU for a while, since it warms its kernels after it starts."""
    before = None
    used = _cpu_ticks(pid)
    while used != before:
        time.sleep(0.3)
        before = used
        used = _cpu_ticks(pid)
