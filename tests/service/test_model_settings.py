"""The file in which a model's owner sets how it is served."""

import json

import numpy as np
import pytest

from tests.support import models
from tests.support.server import InProcess, Server

ROWS = "g (float[n, t] x) => (float[n, t] y) { y = Neg(x) }"
X = np.float32([1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("settings")


@pytest.fixture(scope="module")
def loader(folder):
    with Server("--models", folder) as server:
        yield server


def load(server, name):
    return server.post(f"/v2/repository/models/{name}/load")


def reasons(server, name):
    return " ".join(row["reason"] for row in server.post("/v2/repository/index").json if row["name"] == name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_batchsize": 4}, "max_batch_size"),
        ({"max_batch_size": -1}, "max_batch_size must be greater"),
        ({"max_batch_size": True}, "max_batch_size must be a number"),
        ({"max_batch_size": 2.5}, "max_batch_size must be"),
        ({"max_delay_ms": "soon"}, "max_delay_ms must be"),
        ({"threads": 0}, "threads must be"),
        ({"versions": {"newest": 1}}, "versions must be a list"),
        ({"versions": [2]}, "has only [1]"),
        ({"file": "../other.onnx"}, "within the model's folder"),
        ({"file": "other.onnx"}, "name the file 'other.onnx'"),
        ({"pad": {"z": 0}}, "pad names 'z'"),
        ({"pad": {"x": "zero"}}, "no FP32 value"),
        ({"pad": {"x": 0}, "trim": ["x"]}, "trim names 'x'"),
        ([], "object"),
    ],
)
def test_a_wrong_setting_stops_the_load_and_is_named(loader, folder, name, settings, words):
    models.save(folder / f"{name}.onnx", ROWS)
    (folder / f"{name}.opserve.json").write_text(json.dumps(settings))
    assert load(loader, name).is_invalid(words)
    assert words in reasons(loader, name)


@pytest.mark.parametrize("shape", ["n, u", "n, ?", ""])
def test_padding_that_could_leak_stops_the_load(loader, folder, name, shape):
    path = folder / f"{name}.onnx"
    models.save(path, f"g (float[n, t] x, int64[k] to) => (float[{shape}] y) {{ y = Reshape(x, to) }}")
    models.settings(path, max_batch_size=4, pad={"x": 0})
    assert load(loader, name).is_invalid("'y'", "trim")
    models.settings(path, max_batch_size=4, pad={"x": 0}, trim=["y"])
    assert load(loader, name).status == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("versions", "served"), [([1, 3], ["1", "3"]), ({"latest": 2}, ["3", "10"])])
def test_file_and_versions(loader, folder, name, encoding, versions, served):
    for version in (1, 2, 3, 10):
        models.scale(folder / name / str(version) / "model.onnx", -1)
        models.scale(folder / name / str(version) / "best.onnx", version)
    text = json.dumps({"file": "best.onnx", "versions": versions}, indent=2).replace("\n", "\r\n")
    (folder / name / "opserve.json").write_bytes(text.encode(encoding))
    assert load(loader, name).status == 200
    assert loader.get(f"/v2/models/{name}").json["versions"] == served
    assert loader.infer(name, x=X).outputs["y"] == int(served[-1])
    assert loader.metrics()["model_loaded", name, "3"] == 1
    loader.post(f"/v2/repository/models/{name}/unload")
    assert loader.metrics()["model_loaded", name, "3"] == 0


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("g (float[n, 2] x) => (uint8[n, 2] y) { y, s, z = DynamicQuantizeLinear(x) }", "scales by the whole batch"),
        ("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }", "no input has a variable axis 0"),
    ],
)
def test_batching_that_cannot_work_is_warned_of(loader, folder, name, graph, words):
    models.save(path := folder / f"{name}.onnx", graph)
    assert (load(loader, name).status, reasons(loader, name)) == (200, "")
    models.settings(path, max_batch_size=8)
    assert load(loader, name).status == 200
    assert words in reasons(loader, name)
    assert words in loader.log


def test_settings_that_would_have_no_effect_are_reported(loader, folder, name):
    (folder / f"{name}.opserve.json").write_text('{"max_batch_size": 8}')
    assert "belong to no model" in loader.post("/v2/repository/index").body.decode()
    (folder / f"{name}.pipeline.json").write_text('{"inputs": [], "steps": []}')
    assert load(loader, name).is_invalid("max_batch_size is no setting of a pipeline")


@pytest.mark.parametrize(("file", "given"), [("opserve.json", ""), ("model.opserve.json", "model.onnx")])
def test_a_model_under_a_given_name_finds_its_settings(tmp_path, file, given):
    models.scale(tmp_path / "model.onnx", 2)
    (tmp_path / file).write_text('{"max_batch_size": 2, "max_delay_ms": 60000}')
    with InProcess(models=tmp_path / given, model_name="m") as server:
        assert server.infer("m", x=X, timeout=50_000).is_error(504, "timeout")
