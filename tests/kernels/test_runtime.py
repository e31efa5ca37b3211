"""Compiling, the disk cache, the thread pool, and the machine's limits."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opserve_kernels
from opserve_kernels import _machine, call

COUNT_COMPILES = """
import numpy as np
from numba.core import event
import opserve_kernels
with event.install_recorder("numba:compile") as compiles:
    print(opserve_kernels.call("sum", x=np.full(3, 1.5, np.float16)), len(compiles.buffer) > 0)
"""


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def unwritable_install(tmp_path):
    """A copy of the package where no cache folder can be made, even by root."""
    package = tmp_path / "site" / "opserve_kernels"
    shutil.copytree(Path(opserve_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "_native" / "__pycache__").touch()
    return {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": ""}


def test_a_read_only_install_caches_in_the_users_folder(unwritable_install, tmp_path):
    environment = unwritable_install | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    assert [python(COUNT_COMPILES, **environment) for _ in range(2)] == ["4.5 True", "4.5 False"]
    with (tmp_path / "site/opserve_kernels/_native/values.py").open("a") as step_in_another_file:
        step_in_another_file.write("# changed\n")
    assert python(COUNT_COMPILES, **environment) == "4.5 True"


def test_it_works_with_nowhere_to_cache(unwritable_install):
    assert python(COUNT_COMPILES, **unwritable_install, XDG_CACHE_HOME=os.devnull, HOME=os.devnull) == "4.5 True"


def test_fp16_needs_no_particular_cpu():
    code = """
import numpy as np, opserve_kernels
x = np.arange(2**16, dtype=np.uint16).view(np.float16)
print((opserve_kernels.call("equal", x=x, y=x.astype(np.float32)) == ~np.isnan(x)).all())
"""
    assert python(code, NUMBA_CPU_NAME="generic") == "True"


def test_a_responsive_thread_never_compiles():
    code = """
from opserve_kernels import call
from opserve_kernels._deferral import WouldBlockError, without_blocking
import numpy as np
def attempt(size):
    try:
        return without_blocking(lambda: call("sum", x=np.ones(size, np.int8)))
    except WouldBlockError:
        return "deferred"
call("is_empty", x=1)
print(attempt(3), call("sum", x=np.ones(3, np.int8)), attempt(3), attempt(1 << 22))
"""
    assert python(code) == "deferred 3 3 deferred"


def test_many_callers_share_the_pool():
    x = np.arange(1 << 20)
    with ThreadPoolExecutor(8) as callers:
        sums = list(callers.map(lambda k: int(call("sum", x=x + k)), range(32)))
    assert sums == [(1 << 20) * ((1 << 20) - 1) // 2 + k * (1 << 20) for k in range(32)]


def test_onnx_runtime_is_imported_with_telemetry_off():
    code = """
import os, opserve_kernels
opserve_kernels.call("sum", x=1, backend="ort-cpu")
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert python(code, ORT_DISABLE_TELEMETRY="0") == "1"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000", "pod/memory.max": "1000"}),
        (
            "4:memory:/box\n3:cpu,cpuacct:/box",
            {
                "cpu/cpu.cfs_quota_us": "250000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_container_limits_are_read(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(_machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert (_machine.usable_cores(), _machine.usable_memory.__wrapped__()) == (3, 1000)
