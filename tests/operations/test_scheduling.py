"""Many callers at once: who waits for whom, and what happens when a caller leaves."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support import models
from tests.support.server import Server, binary_request, head, read_reply, run_cli, step, wait_until

FOR_EVER = 2**60
# This server writes each compile of its own, and each slow step on its event loop, to its log.
WATCHED = """
import sys, threading
from numba.core import event
from opserve._cli import main
from opserve_kernels._native.kernels import KERNELS

class Compiles(event.Listener):
    def on_start(self, _): print("compiled here", file=sys.stderr, flush=True)
    def on_end(self, _): pass

def add(out, x, y, kernel=KERNELS["add"]):
    if x.dtype != "float32":  # The warm-up adds those.
        place = "the loop" if threading.current_thread() is threading.main_thread() else "a thread"
        print("added on", place, file=sys.stderr, flush=True)
    kernel(out, x, y)

event.register("numba:compile", Compiles())
KERNELS["add"] = add
main()
"""


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counting")
    models.scale(folder / "double.onnx", 2)
    models.counter(folder / "counter.onnx")
    models.counter(folder / "pairs.onnx", steps_size=1)
    models.settings(folder / "pairs.onnx", max_batch_size=2, max_delay_ms=60_000)
    with Server("--models", folder, "--threads", 2) as server:
        yield server


def begin(server, path, inputs, **parameters):
    body, headers = binary_request(inputs, parameters)
    return server.socket(head("POST", path, content_length=len(body), **headers) + body)


def count_to(server, model, steps, **parameters):
    return begin(server, f"/v2/models/{model}/infer", {"x": np.float32([0]), "steps": np.array([steps])}, **parameters)


def is_idle(server):
    before = server.cpu_seconds()
    time.sleep(0.3)
    return server.cpu_seconds() - before < 0.05


@pytest.mark.thorough
def test_abandoned_endless_runs_leave_the_cpu_idle(counting):
    with ExitStack() as links:
        for _ in range(14):
            links.enter_context(count_to(counting, "counter", FOR_EVER))
        counting.wait_for("requests_queued", 12)  # Two cores bound the runs.
        assert counting.infer("double", x=np.float32([1])).outputs["y"] == 2
        assert counting.op("sum", x=np.ones(10**7, np.int64)).out == 10**7
        with count_to(counting, "counter", 1, timeout=50_000) as impatient:
            assert read_reply(impatient).is_error(504, "timeout")
    counting.wait_for("requests_in_flight", 0)
    wait_until(lambda: is_idle(counting))
    with count_to(counting, "counter", 3) as link:
        assert read_reply(link).outputs["y"] == 3


def test_a_timeout_does_not_stop_a_run(counting):
    with count_to(counting, "counter", FOR_EVER, timeout=200_000):
        counting.wait_for("requests_in_flight", 1)
        time.sleep(0.4)
        assert counting.metrics()["requests_in_flight",] == 1
    counting.wait_for("requests_in_flight", 0)


def test_a_merged_run_stops_only_when_all_its_callers_have_left(counting):
    with count_to(counting, "pairs", FOR_EVER):
        with count_to(counting, "pairs", FOR_EVER):
            counting.wait_for("requests_in_flight", 2)
            counting.wait_for("requests_queued", 0)
        time.sleep(0.3)
        assert counting.metrics()["requests_in_flight",] == 2
    counting.wait_for("requests_in_flight", 0)


def test_waiting_for_a_lock_delays_no_other_tensor_and_no_short_read(busy_server):
    with busy_server() as server:
        for name in ("t", "other"):
            server.put(name, np.ones(7))
        server.op("full", shape=[10**7], value=1.0, out="@large")
        assert server.op("sum", x="@t").out == 7
        [long_read] = server.occupy(1, "/v2/ops/is_empty?x=@t")
        writes = [server.begin("/v2/ops/full?shape=7&value=2.0&out=@t") for _ in range(30)]
        server.wait_for("requests_in_flight", 31)
        assert server.op("full", shape=[1], value=5, out="@other").status == 200
        assert server.op("sum", x="@other").out == 5
        assert server.op("sum", x="@t").out == 7  # It overtakes the writes.
        steps = [step("a", "sum", x="@t"), step("b", "sum", x="@large"), step("c", "add", x="$a", y="$b")]
        with ThreadPoolExecutor(1) as caller:
            slow = caller.submit(server.pipeline, steps, {"out": "$c"})
            server.wait_for("requests_in_flight", 32)
            time.sleep(0.5)
            server.release()
            assert slow.result().out == 14 + 10**7  # This one is not short, so it has waited for them.
        assert {read_reply(link).status for link in (long_read, *writes)} == {200}


def test_each_piece_of_work_runs_once_and_only_cheap_work_on_the_loop():
    def places(size):
        before = len(server.log)
        assert server.op("add", x=np.ones(size, np.int8), y=1).out.sum() == 2 * size
        return re.findall("added (on the loop|on a thread)", server.log[before:])

    with Server(command=[sys.executable, "-c", WATCHED]) as server:
        assert places(50_000) == ["on a thread"]  # Its loop may have had to be compiled.
        assert places(50_000) == ["on the loop"]
        assert places(9_000_000) + places(9_000_000) == ["on a thread"] * 2


def test_a_pipeline_is_judged_by_all_its_work():
    steps = [step(f"s{n + 1}", "add", x=f"$s{n}", y=1) for n in range(31)]
    with Server(command=[sys.executable, "-c", WATCHED]) as server:
        assert server.op("add", x=1, y=1).out == 2
        assert server.op("add", x=1, y=1).out == 2
        assert (before := server.log.count("added on the loop"))
        for _ in range(2):
            assert (server.pipeline(steps, {"out": "$s31"}, s0=np.zeros(20_000, np.float16)).out == 31).all()
        assert server.log.count("added on the loop") == before


@pytest.mark.thorough
def test_models_give_their_memory_back(tmp_path):
    graph = "g (float[n, 1] a, float[1, m] b) => (float y) { p = Mul(a, b) q = Add(p, p) y = ReduceMax<keepdims=0>(q) }"
    models.save(tmp_path / "m.onnx", graph)
    a = np.ones((7000, 1), np.float32)
    with Server("--models", tmp_path, "--max-memory-bytes", 1 << 28) as server, ThreadPoolExecutor(12) as callers:
        wait_until(lambda: is_idle(server))
        idle = server.memory()
        assert list(callers.map(lambda _: server.infer("m", a=a, b=a.T.copy()).outputs["y"], range(12))) == [2] * 12
        one_run = 2 * a.size**2 * 4
        assert idle + one_run / 4 < server.memory() < idle + 4 * one_run
        time.sleep(10)
        assert server.memory() < idle + (50 << 20)


@pytest.mark.thorough
@pytest.mark.parametrize("cache", ["writable", "not writable"])
def test_loops_are_compiled_in_another_process(tmp_path, cache):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path) if cache == "writable" else os.devnull}
    with Server(command=[sys.executable, "-c", WATCHED], env=environment) as server:
        assert server.op("sum", x=np.ones(10**6, np.int16)).out == 10**6
        assert "compiled here" not in server.log
        assert bool(list(tmp_path.rglob("*.nbc"))) == (cache == "writable")
        for compiler in server.children():
            os.kill(compiler, signal.SIGKILL)
        assert server.op("max", x=np.int16([1, 5])).out == 5
        assert server.op("min", x=np.int16([1, 5])).out == 1
        assert server.get("/v2/health/ready").status == 200


@pytest.mark.thorough
def test_warm_fills_the_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert "loops are ready" in run_cli("warm", "top_k", "--datatype", "fp32", env=environment).stdout
    before = sorted(tmp_path.rglob("*"))
    code = "import numpy, opserve_kernels; opserve_kernels.call('top_k', x=numpy.ones((99, 9999), 'f4'), k=5)"
    assert os.spawnve(os.P_WAIT, sys.executable, [sys.executable, "-c", code], environment) == 0
    assert sorted(tmp_path.rglob("*")) == before
    done = run_cli("warm", "logical_not", env=os.environ | {"NUMBA_CACHE_DIR": os.devnull})
    assert (done.returncode, "cannot be written" in done.stderr) == (1, True)
