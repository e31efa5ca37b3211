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


@pytest.mark.thorough
def test_a_read_only_install_caches_in_the_users_folder(unwritable_install, tmp_path):
    environment = unwritable_install | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    assert [python(COUNT_COMPILES, **environment) for _ in range(2)] == ["4.5 True", "4.5 False"]
    with (tmp_path / "site/opserve_kernels/_native/values.py").open("a") as step_in_another_file:
        step_in_another_file.write("# changed\n")
    assert python(COUNT_COMPILES, **environment) == "4.5 True"


@pytest.mark.parametrize(
    "statement",
    [
        "from opserve_kernels._native import extra",
        "import opserve_kernels._native.extra as extra",
        "from . import extra",
        "from .extra import (\n    STEP,\n)",
    ],
)
@pytest.mark.thorough
def test_an_edit_reaches_the_cache_however_its_file_is_imported(unwritable_install, tmp_path, statement):
    folder = tmp_path / "site/opserve_kernels/_native"
    with (folder / "values.py").open("a") as importer:
        importer.write(f"{statement}\n")
    code = (
        "from opserve_kernels._native.disk_cache import *; print(build_digest('opserve_kernels._native.reduce_loops'))"
    )
    digests = []
    for step in (1, 22, 1):
        (folder / "extra.py").write_text(f"STEP = {step}\n")
        digests.append(python(code, **unwritable_install))
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:999] + data[:998:-1]])
@pytest.mark.thorough
def test_a_damaged_cache_file_is_compiled_again(tmp_path, damage):
    python(COUNT_COMPILES, NUMBA_CACHE_DIR=str(tmp_path))
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(damage(file.read_bytes()))
    assert [python(COUNT_COMPILES, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["4.5 True", "4.5 False"]


@pytest.mark.thorough
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
import os, signal, threading, numpy as np
from numba.core import event
from opserve_kernels import call
class Compiling(event.Listener):
    def on_start(self, _): begun.set()
    def on_end(self, _): pass
begun = threading.Event()
event.register("numba:compile", Compiling())
threading.Thread(target=lambda: call("sum", x=np.ones(3, np.float16))).start()
begun.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(call("max", x=np.int8([1, 5])) != 5))
print(os.wait()[1])
"""
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "0"


def test_onnx_runtime_works_after_a_fork():
    code = """
import os, signal, numpy as np
from opserve_kernels import call
x = np.ones((1 << 12, 1 << 9), np.float32)
call("sum", x=x, dims=1, backend="ort-cpu")
if os.fork() == 0:
    signal.alarm(60)
    raise SystemExit(int(call("sum", x=x, dims=1, backend="ort-cpu")[-1] != 512))
print(os.wait()[1])
"""
    assert python(code) == "0"


@pytest.mark.thorough
def test_it_works_with_nowhere_to_cache(unwritable_install):
    assert python(COUNT_COMPILES, **unwritable_install, XDG_CACHE_HOME=os.devnull, HOME=os.devnull) == "4.5 True"


@pytest.mark.thorough
def test_fp16_needs_no_particular_cpu():
    code = """
import numpy as np, opserve_kernels
x = np.arange(2**16, dtype=np.uint16).view(np.float16)
print((opserve_kernels.call("equal", x=x, y=x.astype(np.float32)) == ~np.isnan(x)).all())
"""
    assert python(code, NUMBA_CPU_NAME="generic") == "True"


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
    assert (_machine.usable_cores.__wrapped__(), _machine.usable_memory.__wrapped__()) == (3, 1000)


def test_a_result_is_not_reused_while_any_view_of_it_lives():
    def result(value):
        return call("full", shape=[1 << 10, 1 << 10], value=value, datatype="INT32")

    views = [
        result(0)[5:7].T,
        memoryview(result(1)),
        np.ndarray(4, np.int32, result(2).data),
        result(3).view(np.uint32),
    ]
    addresses = {result(9).ctypes.data for _ in range(8)}
    assert [np.unique(view).tolist() for view in views] == [[0], [1], [2], [3]]
    assert len(addresses) == 1


def test_a_remembered_call_is_told_from_one_that_only_looks_alike():
    x = np.float32([[1, 2], [3, 4]])
    for _ in range(3):
        assert [np.signbit(call("multiply", x=x, y=zero)).all() for zero in (0.0, -0.0)] == [False, True]
        assert [call("sum", x=each, dims=[1]).tolist() for each in (x, x.T, x.astype(">f4"))] == [
            [3, 7],
            [4, 6],
            [3, 7],
        ]
        assert [call("sum", x=x, dims=np.array([axis])).tolist() for axis in (0, 1)] == [[4, 6], [3, 7]]
        assert [len(call("segment_sum", data=x, segment_ids=np.array([0, last]))) for last in (0, 5)] == [1, 6]
        assert call("gather", x=x, indices=np.array([1])).tolist() == [[3, 4]]
        assert call("cast", x=x, datatype="INT8").sum() == 10
        for op, bad in (("sum", {"dims": [True]}), ("gather", {"indices": np.array([2])})):
            with pytest.raises(opserve_kernels.InvalidArgumentError):
                call(op, x=x, **bad)
        with pytest.raises(opserve_kernels.InvalidArgumentError):
            call("cast", x=x * 100, datatype="INT8")


@pytest.mark.thorough
def test_the_pool_works_after_a_fork():
    code = """
import os, numpy as np
from opserve_kernels import call
x = np.ones(1 << 22, np.int8)
call("sum", x=x)
if os.fork() == 0:
    os._exit(int(call("sum", x=x) != x.size))
print(os.wait()[1])
"""
    assert python(code) == "0"


@pytest.mark.parametrize("length", [2, 3, 16])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
@pytest.mark.thorough
def test_many_short_rows(dtype, length):
    x = np.random.default_rng(0).integers(-100, 100, (50_001, length)).astype(dtype)
    for op in ("sum", "max", "argmin", "any"):
        where = {"axis" if op == "argmin" else "dims": 1}
        np.testing.assert_array_equal(call(op, x=x, **where), getattr(x.astype(int), op)(1))
    np.testing.assert_array_equal(call("less_than", x=x[7], y=x), x[7] < x)


@pytest.mark.thorough
def test_indexed_access_to_a_table_that_misses_the_cache():
    rng = np.random.default_rng(0)
    for width in (1, 5, 100):
        x = rng.integers(9, size=(1_500_000 // width, width)).astype(np.float32)
        rows = rng.integers(len(x), size=len(x) // 32 * 16)
        added, replaced, updates = x.copy(), x.copy(), x[rows] + 1
        np.add.at(added, rows, updates)
        replaced[rows] = updates
        for op, expected in (("scatter_nd_add", added), ("scatter_nd_update", replaced)):
            np.testing.assert_array_equal(call(op, x=x, index=rows[:, None] - len(x), updates=updates), expected)
        np.testing.assert_array_equal(call("gather", x=x, indices=rows), x[rows])
        bags = call("embedding_bag", x=x, indices=rows, offsets=np.arange(0, len(rows), 16))
        np.testing.assert_array_equal(bags, x[rows].reshape(-1, 16, width).sum(1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.bool_])
@pytest.mark.parametrize("rows", [1, 3, 5001])
@pytest.mark.thorough
def test_rows_of_a_tensor_that_misses_the_cache(dtype, rows):
    length = (17 << 20) // np.dtype(dtype).itemsize // rows | 1
    x = np.zeros((rows, length), dtype)
    x[:, 0], x[:, -1], x[:, length // 2] = np.arange(rows) % 3, np.arange(rows) % 5, 1
    np.testing.assert_array_equal(call("sum", x=x, dims=1), x[:, [0, -1, length // 2]].astype(int).sum(1))
    np.testing.assert_array_equal(call("max", x=x, dims=1), x[:, [0, -1, length // 2]].max(1))


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float64])
@pytest.mark.thorough
def test_one_value_decides_a_short_row_of_a_tensor_that_misses_the_cache(dtype):
    length = 301
    rows = np.arange((17 << 20) // np.dtype(dtype).itemsize // length | 1)
    marked = rows % 3 != 1
    x = np.zeros((rows.size, length), bool)
    x[rows, rows % length] = marked
    np.testing.assert_array_equal(call("any", x=x.astype(dtype), dims=1), marked)
    np.testing.assert_array_equal(call("all", x=(~x).astype(dtype), dims=1), ~marked)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
@pytest.mark.thorough
def test_the_first_of_equal_values_wins_at_every_position(dtype):
    x = np.triu(np.ones((2100, 2100), dtype))
    np.testing.assert_array_equal(call("argmax", x=x, axis=1), np.arange(2100))
    np.testing.assert_array_equal(call("argmin", x=-x, axis=1), np.arange(2100))


@pytest.mark.parametrize("columns", [2, 3, 64, 200, 2049])
@pytest.mark.parametrize(("dtype", "value"), [(np.int8, -128), (np.uint8, 255), (np.bool_, 1), (np.float32, 3)])
@pytest.mark.thorough
def test_column_sums_never_outgrow_their_partial_type(dtype, value, columns):
    np.testing.assert_array_equal(call("sum", x=np.full((4999, columns), value, dtype), dims=0), 4999 * value)


def test_a_sleeping_helper_is_woken_for_every_job():
    code = """
import time, numpy as np
from opserve_kernels import call
from opserve_kernels._native.job_state import ASLEEP, JOB_STATE
from opserve_kernels._native.pool import _pool
x = np.ones(1 << 22, np.int8)
call("sum", x=x)
clock, worked = time.pthread_getcpuclockid(_pool._threads[0].ident), []
for _ in range(20):
    while not JOB_STATE[ASLEEP]:
        time.sleep(0.001)
    time.sleep(0.005)
    before = time.clock_gettime_ns(clock)
    call("sum", x=x)
    while not JOB_STATE[ASLEEP]:
        time.sleep(0.001)
    worked.append(time.clock_gettime_ns(clock) > before)
print(all(worked))
"""
    assert python(code) == "True"
