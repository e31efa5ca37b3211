"""Ops that `--ops` adds, and libraries of ops for ONNX Runtime."""

import shutil
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pandas as pd
import pytest

import opserve
from opserve._runtime.errors import StartupError
from opserve_client import InvalidArgumentError, NotFoundError, UnsupportedError
from tests.support import models
from tests.support.server import InProcess, Server, npy, run_cli
from tools.generate import ROOT

OPS = '''
from collections.abc import Sequence
from typing import Literal, NamedTuple
import numpy as np, opserve

@opserve.op
def clipped_sum(x: np.ndarray, limit: float = 1.0) -> np.ndarray:
    """The sum of the values, each held to the limit."""
    return np.minimum(x, limit).sum()

class Seen(NamedTuple):
    address: np.ndarray
    told: np.ndarray

@opserve.op
def seen(x: np.ndarray, y: np.ndarray | None = None, *, axis: int, dims: Sequence[int] = (1,), zeros: bool = False,
         mode: Literal["Up", "down"] = "down", word: str | None = None) -> Seen:
    return Seen(x.ctypes.data, repr((x.flags.writeable, y is None, axis, dims, zeros, mode, word)))

@opserve.op
def same(x: np.ndarray, fails: bool = False):
    if fails:
        x += 1
    return x
'''
X = np.float32([0.5, 3, 4])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("ops") / "own.py"
    path.write_text(OPS)
    return path


@pytest.fixture(scope="module")
def served(file):
    with InProcess(ops=[file, ROOT / "examples/moving_average.py"]) as server:
        yield server


def test_it_is_called_in_every_way_that_an_op_is(served):
    client = served.client
    resident = client.put("x", X)
    assert client.call("clipped_sum", x=X, limit=2) == client.call("clipped_sum", x=resident, limit=2) == 4.5
    assert client.call("clipped_sum", x=[0.5, 3]) == 1.5
    assert client.call("clipped_sum", x=resident * 2) == 3
    assert (client.lazy_call("clipped_sum", x=resident + 1, limit=4) * 2).item() == 19
    assert (
        served.post("/v2/ops/clipped_sum?limit=3", npy(X)).out
        == served.infer("ops.clipped_sum", x=X, limit=3).out
        == 6.5
    )
    assert client.call("sum", x=X) == client.lazy_call("sum", x=X).item() == 7.5


def test_its_result_can_be_stored_and_is_its_own(served):
    client = served.client
    source = client.put("source", np.int16([1, 2]))
    stored = client.call("same", x=source, out="copy")
    source[0] = 9
    assert (stored.datatype, stored.shape, stored.numpy().tolist()) == ("INT16", (2,), [1, 2])
    with pytest.raises(InvalidArgumentError, match="BYTES"):
        client.call("same", x=["a"], out="text")


def test_annotations_give_its_arguments_and_a_resident_tensor_is_not_copied(served):
    client = served.client
    resident = client.put("big", np.ones(1 << 16))
    first = client.call("seen", x=resident, axis=2)
    second = client.call("seen", x=resident, y=X, axis=-1, dims=[0, 2], zeros=True, mode="Up", word="é")
    assert first["told"].item().decode() == "(False, True, 2, (1,), False, 'down', None)"
    assert second["told"].item().decode() == "(False, False, -1, (0, 2), True, 'Up', 'é')"
    assert (
        first["address"] == second["address"] == client.lazy_call("seen", output="address", x=resident, axis=0).item()
    )
    for arguments, words in (
        ({}, "axis"),
        ({"axis": 0.5}, "integer"),
        ({"axis": 0, "mode": "up"}, "one of Up, down"),
        ({"axis": 0, "wrod": "a"}, "word"),
    ):
        with pytest.raises(InvalidArgumentError, match=words):
            client.call("seen", x=X, **arguments)
    with pytest.raises(UnsupportedError, match="native"):
        client.call("same", x=X, backend="ort-cpu")


def test_it_is_listed_and_only_in_its_own_app(served, file):
    assert served.get("/v2/ops/clipped_sum").json["parameters"][0]["default"] == 1
    assert "clipped_sum" in [op["name"] for op in served.get("/v2/ops").json["ops"]]
    assert served.get("/v2/models/ops.seen").json["outputs"][1]["name"] == "told"
    assert "held to the limit" in served.get("/openapi.json").json["paths"]["/v2/ops/clipped_sum"]["post"]["summary"]
    assert "held to the limit" in run_cli("ops", "--ops", file).stdout
    assert "3.5" in run_cli("call", "clipped_sum", "x=[0.5,9]", "limit=3", "--ops", file, "--url", served.url).stdout
    with InProcess() as other, pytest.raises(NotFoundError):
        other.client.call("clipped_sum", x=X)


def test_a_failure_names_its_line_and_changes_nothing(file):
    server = Server("--ops", file, "--backend", "ort-cpu")
    try:
        server.put("x", X)
        assert server.op("same", x="@x", fails=True).is_error(500, "internal", "ValueError at own.py, line 23")
        assert server.op("same", x="@x").out.tolist() == X.tolist()
    finally:
        server.kill()


def test_the_numba_example(served):
    x = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    expected = pd.DataFrame(x.T).ewm(alpha=0.2, adjust=False).mean().to_numpy().T
    np.testing.assert_allclose(served.client.call("moving_average", x=x, alpha=0.2), expected, atol=1e-6)
    assert served.client.call("moving_average", x=[2, 4]).tolist() == [2, 3]
    for arguments, words in (({"x": x, "alpha": 0}, "alpha must be"), ({"x": np.ones(2)}, "it takes FP32")):
        with pytest.raises(InvalidArgumentError, match=words):
            served.client.call("moving_average", **arguments)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def sum(x: np.ndarray): pass", "line 2: an op needs a lower-case name that no built-in op has"),
        ("def own(x): pass", "x needs the annotation"),
        ("def own(x: np.ndarray, out: int): pass", "out is a control"),
        ("def same(x: np.ndarray): pass", "so has an earlier module"),
    ],
)
def test_a_wrong_declaration_stops_the_start(tmp_path, file, text, words):
    (tmp_path / "bad.py").write_text(f"import numpy as np, opserve\n@opserve.op\n{text}")
    with pytest.raises(StartupError, match=words), opserve.testing.serve(ops=[file, tmp_path / "bad.py"]):
        pass


def test_a_module_is_found_by_its_name():
    with InProcess(ops="examples.moving_average") as server:
        assert server.get("/v2/ops/moving_average").status == 200


def test_a_real_library_of_ops_for_onnx_runtime(tmp_path):
    [library] = Path(distribution("onnxruntime-extensions").locate_file("onnxruntime_extensions")).glob("*.so")
    shutil.copyfile(library, tmp_path / "extensions.so")
    graph = "g (string[n] a) => (string[n] b) { b = ai.onnx.contrib.StringUpper(a) }"
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.contrib": 1]> {graph}'),
        tmp_path / "m.onnx",
    )
    models.settings(tmp_path / "m.onnx", custom_op_libraries=["extensions.so"])
    with InProcess(models=tmp_path) as server:
        assert server.get("/v2/models/m").is_error(404, "not_found", "--allow-code")
    with Server("--models", tmp_path, "--allow-code") as server:
        (tmp_path / "extensions.so").write_bytes(b"overwritten")
        assert server.post("/v1/models/m:predict", {"instances": ["abc", "de"]}).json == {"predictions": ["ABC", "DE"]}
        assert server.post("/v2/repository/models/m/load").is_invalid("extensions.so")
        (tmp_path / "extensions.so").unlink()
        assert server.post("/v2/repository/models/m/load").is_invalid("does not lie beside")
