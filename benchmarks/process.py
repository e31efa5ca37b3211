"""What a server process holds in memory and uses of the CPU, as Linux reports it."""

import re
import time
from collections.abc import Callable
from pathlib import Path


def _status_bytes(pid: int, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024


def peak_extra_bytes(pid: int, action: Callable[[], object]) -> int:
    """How far the process's resident memory rises above its present level during `action`."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    idle = _status_bytes(pid, "VmRSS")
    action()
    return _status_bytes(pid, "VmHWM") - idle


def wait_until_idle(pid: int) -> None:
    """Until the process has used no CPU for a while: a server warms its kernels after it starts."""
    used, before = Path(f"/proc/{pid}/stat").read_text().split()[13:15], None
    while used != before:
        time.sleep(0.3)
        used, before = Path(f"/proc/{pid}/stat").read_text().split()[13:15], used
