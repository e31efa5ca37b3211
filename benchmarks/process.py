"""What a server process holds in memory, as Linux reports it."""

import re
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
