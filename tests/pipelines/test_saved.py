"""Pipelines in the models folder."""

import json

import numpy as np
import pytest
import tritonclient.http as triton

from tests.support import models
from tests.support.server import InProcess, Server, model_step, npy, step

X = np.float32([3, 1, 2])
VECTOR = [{"name": "x", "datatype": "FP32", "shape": [-1]}]


def document(*steps, inputs=VECTOR, **outputs):
    body = {"format": 1, "inputs": inputs, "steps": steps, "outputs": outputs or {"y": f"${steps[-1]['name']}"}}
    return json.dumps(body, indent=1)


def reasons(server):
    return {row["name"]: row["reason"] for row in server.post("/v2/repository/index").json if row["state"] != "READY"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    models.scale(folder / "double.onnx", 2)
    best = document(
        model_step("m", "double", x="$x"), step("t", "top_k", x="$m", k=2), v="$t.values", i="$t.indices", all="$m"
    )
    files = {
        "best.pipeline.json": best,
        "Windows.Pipeline.JSON": "\ufeff" + best.replace("\n", "\r\n").replace("FP32", "fp32"),
        "total/1/pipeline.json": document(step("s", "sum", x="$x")),
        "total/2/pipeline.json": document(model_step("b", "best", x="$x"), step("s", "sum", x="$b.v")),
        "store.pipeline.json": document(step("w", "add", x="$x", y=1, out="@kept")),
        "comma.pipeline.json": best.replace('"format": 1,', '"format": 1,,'),
        "typo.pipeline.json": document(step("s", "sum", x="$x", keepdin=True)),
        "undeclared.pipeline.json": '{"steps": []}',
        "orphan.pipeline.json": document(model_step("m", "absent", x="$x")),
        "ping.pipeline.json": document(model_step("m", "pong", x="$x")),
        "pong.pipeline.json": document(model_step("m", "ping", x="$x")),
        "wide0.pipeline.json": document(step("s", "add", x="$x", y=1)),
        **{
            f"wide{n + 1}.pipeline.json": document(*(model_step(f"m{i}", f"wide{n}", x="$x") for i in range(10)))
            for n in range(3)
        },
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())
    with Server("--models", folder) as server:
        yield server


@pytest.mark.parametrize("model", ["best", "Windows"])
def test_tritonclient_calls_one_as_a_model(saved, model):
    with triton.InferenceServerClient(saved.address) as client:
        assert client.get_model_metadata(model)["outputs"] == [
            {"name": "v", "datatype": "FP32", "shape": [2]},
            {"name": "i", "datatype": "INT64", "shape": [2]},
            {"name": "all", "datatype": "FP32", "shape": [-1]},
        ]
        x = triton.InferInput("x", [3], "FP32").set_data_from_numpy(X)
        result = client.infer(model, [x], outputs=[triton.InferRequestedOutput("i")])
    assert (result.as_numpy("i").tolist(), result.as_numpy("v")) == ([0, 2], None)


def test_versions_nesting_and_declared_inputs(saved):
    assert saved.post("/v2/models/total/versions/1/infer", npy(X)).out == 6
    assert saved.post("/v2/models/total/infer", npy(X)).out == 10
    assert saved.infer("total", x=X[None]).is_invalid("'x' must be FP32 [-1]")
    assert saved.infer("total", x=X[:1]).is_invalid("step 'b': step 't': k is 2")
    assert saved.pipeline([model_step("p", "total", x="$x")], {"y": "$p"}, x=X.astype(float)).is_invalid(
        "step 'p'", "FP64"
    )


def test_one_may_write_and_take_resident_inputs(saved):
    assert saved.infer("store", x=X).status == 200
    assert saved.infer("store", x="@kept").outputs["y"].tolist() == saved.fetch("kept").tolist() == [5, 3, 4]


def test_faults_are_reported_with_their_place(saved):
    found = reasons(saved)
    assert set(found) == {"comma", "typo", "undeclared", "orphan", "ping", "pong", "wide3"}
    assert "line 2 column 14" in found["comma"]
    assert "step 's': sum has no argument 'keepdin'" in found["typo"]
    assert "must declare its inputs" in found["undeclared"]
    assert "step 'm': there is no model 'absent'" in found["orphan"]
    assert "cycle: ping/1 -> pong/1 -> ping/1" in found["ping"]
    assert "limit of 256" in found["wide3"]
    assert saved.infer("ping", x=X).is_invalid("cycle")
    assert saved.get("/v2/models/ping/ready").is_error(404, "not_found", "cycle")


def test_reloading(tmp_path):
    def load(name, text):
        (tmp_path / f"{name}.pipeline.json").write_text(text)
        return server.post(f"/v2/repository/models/{name}/load")

    with InProcess(models=tmp_path) as server:
        assert load("inner", document(step("s", "sum", x="$x"))).status == 200
        assert load("outer", document(model_step("m", "inner", x="$x"))).status == 200
        assert load("inner", document(step("s", "max", x="$x"))).status == 200
        assert load("inner", document(model_step("m", "outer", x="$x"))).is_invalid("cycle")
        assert server.infer("outer", x=X).outputs["y"] == 3
        server.post("/v2/repository/models/inner/unload")
        assert "unloaded" in reasons(server)["outer"]


def test_a_pipeline_that_no_request_could_run_is_reported(tmp_path):
    pixels = [{"name": "x", "datatype": "UINT8", "shape": [-1]}]
    files = {
        "direct": document(model_step("m", "double", x="$x"), inputs=pixels),
        "later": document(step("s", "add", x="$x", y=1), model_step("m", "double", x="$s"), inputs=pixels),
        "after": document(model_step("m", "double", x="$x"), step("b", "bitwise_not", x="$m")),
        "matrix": document(model_step("m", "double", x="$x"), inputs=[VECTOR[0] | {"shape": [-1, 3]}]),
        "picky": document(step("r", "reshape", x="$x", shape=[11, -1]), step("g", "gather", x="@later", indices=0)),
        "mean": document(step("s", "subtract", x="$x", y=[0.485, 0.456, 0.406])),
    }
    models.scale(tmp_path / "double.onnx", 2)
    for name, text in files.items():
        (tmp_path / f"{name}.pipeline.json").write_text(text)
    with Server("--models", tmp_path) as server:
        found = reasons(server)
        assert set(found) == {"direct", "later", "after", "matrix"}
        assert "step 'm': input 'x' must be FP32 [-1], not UINT8" in found["later"]
        assert all(f"pipeline '{name}' cannot run" in server.log for name in found)
        assert server.post("/v2/repository/models/direct/load").is_invalid("not UINT8")
        expected = X - np.float32([0.485, 0.456, 0.406])
        np.testing.assert_array_equal(server.infer("mean", x=X).outputs["y"], expected, strict=True)


def test_a_model_that_breaks_a_pipeline_says_so_and_the_pipeline_recovers(tmp_path):
    def manage(name, action):
        return server.post(f"/v2/repository/models/{name}/{action}")

    models.scale(tmp_path / "net/1/model.onnx", 2)
    (tmp_path / "p.pipeline.json").write_text(document(model_step("m", "net", x="$x"), y="$m.y"))
    with Server("--models", tmp_path) as server:
        models.save(tmp_path / "net/2/model.onnx", "renamed (float[n] x) => (float[n] z) { z = Neg(x) }")
        [warning] = manage("net", "load").json["warnings"]
        assert "pipeline 'p' cannot run" in warning
        assert all("'$m.y' names no one output" in text for text in (warning, reasons(server)["p"], server.log))
        assert "unloaded" in manage("net", "unload").json["warnings"][0]
        assert manage("p", "load").is_invalid("unloaded")
        models.scale(tmp_path / "net/2/model.onnx", 3)
        assert manage("net", "load").json == {}
        assert {(row["state"], row["reason"]) for row in server.post("/v2/repository/index").json} == {("READY", "")}
