"""Models that are Python functions: their loading, their inputs and outputs, and their failures."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import InvalidArgumentError
from tests.service.test_batching import together
from tests.support import models
from tests.support.python_models import VECTOR, write_model
from tests.support.server import InProcess, Server, model_step, step, wait_until

X = np.float32([1, 2])


def index(server):
    return {
        (row["name"], row["version"]): (row["state"], row["reason"]) for row in server.post("/v2/repository/index").json
    }


def test_nothing_runs_without_the_flag(tmp_path):
    write_model(tmp_path / "m", "return {'y': x}", top=f"open({str(tmp_path / 'ran')!r}, 'w')")
    with InProcess(models=tmp_path) as server:
        assert "--allow-code" in index(server)["m", "1"][1]
        assert server.post("/v2/repository/models/m/load").is_invalid("--allow-code")
    assert not (tmp_path / "ran").exists()


def test_it_is_a_model_like_any_other(tmp_path):
    inputs = f'{{"x": {VECTOR}, "name": ("BYTES", [1]), "times": ("INT64", [])}}'
    body = "return {'y': x * np.float64(times), 'greeting': ['hé ' + name[0].decode()]}"
    write_model(tmp_path / "m", body, "x, name, times=2", inputs, f'{{"y": {VECTOR}, "greeting": ("BYTES", [-1])}}')
    (tmp_path / "m/weights.pt").touch()
    with InProcess(models=tmp_path, allow_code=True) as server:
        client = server.client
        assert index(server) == {("m", "1"): ("READY", "")}
        got = client.infer("m", {"x": X, "name": ["a"]})
        np.testing.assert_array_equal(got["y"], 2 * X, strict=True)
        assert got["greeting"].tolist() == ["hé a".encode()]
        resident = client.put("x", X)
        assert client.lazy_infer("m", {"x": resident, "name": ["a"], "times": 3})["y"].sum().item() == 9
        with pytest.raises(InvalidArgumentError, match="must be FP32"):
            client.infer("m", {"x": np.ones(2), "name": ["a"]})
        assert client.model_metadata("m")["platform"] == "opserve_python"
        assert server.get("/v2/models/m/config").json["input"][0] == {
            "name": "x",
            "data_type": "TYPE_FP32",
            "dims": [-1],
        }
        assert server.get("/v2/models/m/stats").json["model_stats"][0]["execution_count"] == 2


def test_each_version_is_a_package_that_only_a_load_changes(tmp_path):
    def answers():
        return [server.client.infer("m", {"x": X}, version=version)["y"][0] for version in (1, 2, 3)]

    models.scale(tmp_path / "m/1/model.onnx", 1)
    for version in (2, 3):
        write_model(
            tmp_path / f"m/{version}",
            "from .deep.late import B\nreturn {'y': x * utils.A + B}",
            top="from . import utils",
        )
        (tmp_path / f"m/{version}/utils.py").write_text(f"A = {version}")
        (tmp_path / f"m/{version}/deep").mkdir()
        (tmp_path / f"m/{version}/deep/late.py").write_text("B = 10")
    with InProcess(models=tmp_path, allow_code=True) as server:
        (tmp_path / "m/3/utils.py").write_text("A = 4")
        (tmp_path / "m/3/deep/late.py").write_text("B = 20")
        assert answers() == [1, 12, 13]
        server.client.load_model("m")
        assert answers() == [1, 12, 24]
        assert not [*tmp_path.rglob("__pycache__")]


def test_an_unloaded_model_leaves_no_module_or_thread(tmp_path):
    def leftovers():
        gc.collect()
        modules = [each for each in list(sys.modules.values()) if str(tmp_path) in str(vars(each).get("__file__"))]
        return len(modules), len({*threading.enumerate()} & own_threads)

    write_model(tmp_path / "m", "return {'y': x}")
    before = set(threading.enumerate())
    with InProcess(models=tmp_path, allow_code=True) as server:
        server.infer("m", x=X)
        own_threads = {each for each in threading.enumerate() if each.name == "opserve-code"} - before
        assert leftovers() == (1, 1)
        server.client.unload_model("m")
        wait_until(lambda: leftovers() == (0, 0))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top": "import absent"}, "ModuleNotFoundError at model.py, line 3"),
        ({"top": "x = = 1"}, "SyntaxError at model.py, line 3"),
        ({"top": "raise SystemExit(3)"}, "SystemExit at model.py, line 3"),
        ({"top": "while True: pass", "max_seconds": 1}, "was at model.py, line 3"),
        ({"arguments": "z"}, "line 4: the function's arguments are not the declared inputs"),
        ({"inputs": '{"x": ("FLOAT", [-1])}'}, "datatype must be one of"),
        ({"inputs": '{"x": "FP32"}'}, "must be declared as"),
        ({"top": "class TritonPythonModel: pass"}, "docs/python.md"),
        (
            {"top": "opserve = type('o', (), {'model': lambda **_: print})"},
            "one function with @opserve.model, but has 0",
        ),
        ({"threads": 2}, "threads is a setting of ONNX models only"),
    ],
)
def test_a_file_that_does_not_load_harms_no_other(tmp_path, options, words):
    write_model(tmp_path / "bad", "return {'y': x}", **options)
    write_model(tmp_path / "good", "return {'y': x}")
    with InProcess(models=tmp_path, allow_code=True) as server:
        assert words in index(server)["bad", "1"][1]
        assert server.infer("good", x=X).outputs["y"].tolist() == [1, 2]


FAILURES = {
    "raises": ("raise KeyError('private')", 500, "raised KeyError at model.py, line 6"),
    "exits": ("raise SystemExit", 500, "raised SystemExit at model.py, line 6"),
    "writes": ("x += 1", 500, "raised ValueError at model.py, line 6"),
    "refuses": ("raise opserve.InvalidArgumentError('x is too small')", 400, "x is too small"),
    "none": ("pass", 500, "model.py, line 4, returned a NoneType"),
    "lacks": ("return {'z': x}", 500, "returned no 'y'"),
    "shape": ("return {'y': [[1]]}", 500, "with the shape [1, 1], in place of [-1]"),
    "fraction": ("return {'y': x / 3}", 500, "not INT8"),
    "overflow": ("return {'y': [300]}", 500, "not INT8"),
    "text": ("return {'y': ['1']}", 500, "not INT8"),
}


def test_a_call_that_fails_says_where_and_keeps_its_message_for_the_log(tmp_path):
    for name, (body, _, _) in FAILURES.items():
        write_model(tmp_path / name, body, outputs='{"y": ("INT8", [-1])}')
    server = Server("--models", tmp_path, "--allow-code")
    try:
        for name, (_, status, words) in FAILURES.items():
            reply = server.infer(name, x=X)
            assert (reply.status, words in reply.json["error"], b"private" in reply.body) == (status, True, False), (
                reply.body
            )
        wait_until(lambda: "raise KeyError('private')" in server.log and "exception=\"'private'\"" in server.log)
    finally:
        server.kill()


def test_its_outputs_are_not_its_own_memory(tmp_path):
    write_model(tmp_path / "m", "kept[:] = x\nreturn {'y': kept}", top="kept = np.zeros(2, np.float32)")
    steps = [model_step("a", "m", x="$x"), step("b", "add", x="$x", y=5), model_step("c", "m", x="$b")]
    with InProcess(models=tmp_path, allow_code=True) as server:
        outputs = server.pipeline(steps, {"a": "$a", "c": "$c"}, x=X).outputs
    assert (outputs["a"].tolist(), outputs["c"].tolist()) == ([1, 2], [6, 7])


def test_one_call_at_a_time_unless_more_are_allowed(tmp_path):
    body = "running.append(1)\ntime.sleep(0.01)\ncount = len(running)\nrunning.pop()\nreturn {'y': [count]}"
    write_model(tmp_path / "one", body, top="running = []")
    top = "import threading; both = threading.Barrier(2, timeout=50)"
    write_model(tmp_path / "two", "return {'y': [both.wait()]}", top=top, max_concurrency=2)
    with InProcess(models=tmp_path, allow_code=True) as server, ThreadPoolExecutor(8) as callers:
        assert {*callers.map(lambda _: server.infer("one", x=X).outputs["y"][0], range(16))} == {1}
        assert {*callers.map(lambda _: server.infer("two", x=X).outputs["y"][0], range(2))} == {0, 1}


def test_a_merged_run_happens_once_and_fails_all_its_members(tmp_path):
    body = """
        calls.append(1)
        if (x < 0).any():
            raise opserve.InvalidArgumentError(f"{x} has a secret")
        return {'y': x + 100 * len(calls)}
    """
    write_model(tmp_path / "m", body, top="calls = []", max_batch_size=3, max_delay_ms=60_000)
    with InProcess(models=tmp_path, allow_code=True) as server:

        def call(value):
            return server.infer("m", x=np.float32([value]))

        replies, _ = together(server, "m", call, [1, -7, 3])
        assert all(reply.is_invalid("a batch of several requests") and b"secret" not in reply.body for reply in replies)
        replies, counted = together(server, "m", call, [1, 2, 3])
        assert ([reply.outputs["y"][0] for reply in replies], counted) == ([201, 202, 203], [3, 1])
        assert server.infer("m", x=np.zeros(7, np.float32)).outputs["y"].tolist() == [300] * 7


def test_a_loop_that_never_ends_is_interrupted(tmp_path):
    write_model(tmp_path / "m", "while x[0] < 0: pass\nreturn {'y': x}", max_seconds=1)
    with InProcess(models=tmp_path, allow_code=True) as server:
        assert server.infer("m", x=-X).is_error(504, "timeout", "max_seconds (1)", "model.py, line 6")
        wait_until(lambda: server.infer("m", x=X).status == 200)


def test_a_call_that_never_returns_harms_no_other_model_nor_the_stop(tmp_path):
    for name, seconds in (("stuck", 2), ("patient", 3000)):
        write_model(tmp_path / name, "time.sleep(9999 if x[0] < 0 else 0)\nreturn {'y': x}", max_seconds=seconds)
    models.scale(tmp_path / "double.onnx", 2)
    with Server("--models", tmp_path, "--allow-code") as server, ThreadPoolExecutor(2) as callers:
        server.put("t", -X)
        assert server.infer("patient", x="@t", timeout=1e6).is_error(504, "timeout", "at model.py, line 6")
        assert server.put("t", X).status == 200  # The call that goes on holds no lock.

        replies = list(callers.map(lambda _: server.infer("stuck", x=-X), range(2)))
        assert sorted((reply.status, "model.py, line 6" in reply.json["error"]) for reply in replies) == [
            (503, True),
            (504, True),
        ]
        assert server.infer("stuck", x=X).is_error(503, "overloaded", "line 6")
        assert index(server)["stuck", "1"][0] == "UNAVAILABLE"
        assert server.infer("double", x=X).outputs["y"].tolist() == [2, 4]
        assert server.metrics()["requests_queued",] == 0
        assert server.post("/v2/repository/models/stuck/load").status == 200
        assert server.infer("stuck", x=X).status == 200
    assert server.process.returncode == 0
