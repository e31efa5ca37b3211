"""The model repository, and running models."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support import models
from tests.support.server import HEADER_LENGTH, InProcess, Server, json_tensor, npy, run_cli

X = np.float32([1, 2])


def index(server, body=None):
    return {(row["name"], row["version"]): row for row in server.post("/v2/repository/index", body).json}


def manage(server, name, action):
    return server.post(f"/v2/repository/models/{name}/{action}")


@pytest.mark.parametrize(
    ("model", "factor", "version"),
    [("double", 2, "1"), ("triple", 3, "1"), ("versioned", 10, "10"), ("versioned/versions/2", 2, "2")],
)
def test_layouts_and_versions(server, model, factor, version):
    reply = server.infer(model, x=X)
    assert reply.outputs["y"].tolist() == [factor, 2 * factor]
    assert (reply.json["model_version"], reply.json["parameters"]) == (version, {"backend": "ort-cpu"})


def test_metadata(server):
    metadata = server.get("/v2/models/versioned").json
    assert metadata["versions"] == ["1", "2", "10"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1]}]
    assert server.get("/v2/models/text/config").json["input"] == [
        {"name": "a", "data_type": "TYPE_STRING", "dims": [-1]}
    ]
    assert server.get("/v2/models/versioned/versions/2/ready").status == 200
    assert server.get("/v2/models/versioned/versions/3/ready").is_error(404, "not_found", "[1, 2, 10]")
    assert server.infer("duble", x=X).is_error(404, "not_found", "did you mean 'double'")


def test_a_broken_model_is_reported(server):
    row = index(server)["broken", "1"]
    assert (row["state"], "Error parsing message" in row["reason"]) == ("UNAVAILABLE", True)
    assert ("broken", "1") not in index(server, {"ready": True})
    assert server.infer("broken", x=X).is_error(404, "not_found", "Error parsing message")


def test_inputs_are_checked(server):
    assert server.infer("scalar", x=X).is_invalid("'x' must be FP32 []", "[2]")
    assert server.infer("double", x=X.astype(float)).is_invalid("must be FP32", "not FP64")
    assert server.infer("two", a=X).is_invalid("needs the input 'b'")
    assert server.infer("double", x=X, xx=X).is_invalid("no input 'xx'")
    assert server.infer("two", a=X, b=np.float32([1, 2, 3])).is_invalid("failed on these inputs")
    assert server.infer("scalar", x=np.array(3, np.float32)).outputs["y"].tolist() == -3
    assert server.infer("any_rank", x=X[None]).outputs["y"].tolist() == [[-1, -2]]


def test_an_output_that_cannot_fit_is_refused_first(server):
    long = np.zeros(2**20, np.float32)
    assert server.infer("outer", a=long[:, None], b=long[None]).is_error(413, "too_large", "'y'")


def test_choosing_outputs_and_their_form(server):
    inputs = [json_tensor("a", [1, 5]), json_tensor("b", [2, 2])]
    assert list(server.post("/v2/models/two/infer", {"inputs": inputs, "outputs": [{"name": "less"}]}).outputs) == [
        "less"
    ]
    outputs = [{"name": "less"}, {"name": "sum", "parameters": {"binary_data": True}}]
    reply = server.post("/v2/models/two/infer", {"inputs": inputs, "outputs": outputs})
    assert (reply.json["outputs"][0]["data"], reply.outputs["sum"].tolist()) == ([True, False], [3, 7])
    archive = np.load(
        io.BytesIO(server.post("/v2/models/two/infer", {"inputs": inputs}, {"Accept": "application/x-npy"}).body)
    )
    assert {name: archive[name].tolist() for name in archive} == {"sum": [3, 7], "less": [True, False]}


def test_npy_and_raw_requests(server):
    assert server.post("/v2/models/double/infer", npy(X)).out.tolist() == [2, 4]
    assert server.post("/v2/models/double/infer", X.tobytes(), {HEADER_LENGTH: 0}).outputs["y"].tolist() == [2, 4]
    assert server.post("/v2/models/double/infer", b"12345", {HEADER_LENGTH: 0}).is_invalid("5 were sent")
    assert server.post("/v2/models/two/infer", X.tobytes(), {HEADER_LENGTH: 0}).is_invalid("one input")


def test_text(server):
    path = "/v2/models/text/infer"
    assert server.post(path, {"inputs": [json_tensor("a", ["né", ""], "BYTES")]}).json["outputs"][0]["data"] == [
        "néné",
        "",
    ]
    assert server.post(path, npy(np.array(["ab"])), {"Accept": "application/json"}).json["outputs"][0]["data"] == [
        "abab"
    ]
    assert server.post(path, b"\xff", {HEADER_LENGTH: 0}).is_invalid("UTF-8")


def test_bf16(server):
    x = np.array([1.5, -2], bfloat16)
    assert server.infer("brain", x=x, i=np.array([1, 1, 0])).outputs["y"].tobytes() == x[[1, 1, 0]].tobytes()
    assert server.infer("widen", x=x).outputs["y"].tolist() == [1.5, -2]


def test_names_that_cannot_be_served(tmp_path):
    for path in (
        "twice.onnx",
        "twice/model.onnx",
        "ops.sum.onnx",
        "a b.onnx",
        "Loud.ONNX",
        "nested/1/model.onnx/model.onnx",
    ):
        models.scale(tmp_path / path, 2)
    (tmp_path / "notes.txt").touch()
    with InProcess(models=tmp_path) as server:
        rows = index(server)
    assert {name for (name, _), row in rows.items() if row["state"] == "READY"} == {"Loud", "nested"}
    assert "twice/model.onnx and twice.onnx" in rows["twice", ""]["reason"]
    assert "may not start with 'ops.'" in rows["ops.sum", ""]["reason"]
    assert "must match" in rows["a b", ""]["reason"]
    assert len(rows) == 5


@pytest.mark.parametrize("path", ["model.onnx", "anything at all.onnx", "3/model.onnx"])
def test_one_model_under_a_given_name(tmp_path, path):
    models.scale(tmp_path / path, 2)
    with InProcess(models=tmp_path, model_name="mine") as server:
        assert server.infer("mine", x=X).outputs["y"].tolist() == [2, 4]


def test_a_name_for_several_models_is_refused(tmp_path):
    models.scale(tmp_path / "a.onnx", 2)
    models.scale(tmp_path / "b.onnx", 2)
    done = run_cli("serve", "--port", 0, "--models", tmp_path, "--model-name", "mine")
    assert (done.returncode, "a.onnx and b.onnx" in done.stderr) == (1, True)


def test_external_weights(tmp_path):
    for name in ("whole", "partial"):
        options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
        models.linear(tmp_path / "models" / name / "model.onnx", np.eye(2, dtype=np.float32) * 5, **options)
    (tmp_path / "models/partial/weights.bin").unlink()
    with Server("--models", "models", cwd=tmp_path) as server:
        assert server.infer("whole", x=X[None]).outputs["y"].tolist() == [[5, 10]]
        assert "weights.bin" in index(server)["partial", "1"]["reason"]


def test_load_reload_and_unload(tmp_path):
    with InProcess(models=tmp_path) as server:
        assert manage(server, "late", "load").is_error(404, "not_found")
        models.scale(tmp_path / "late.onnx", 2)
        assert index(server)["late", "1"]["reason"] == "not loaded"
        assert manage(server, "late", "load").status == 200
        (tmp_path / "late.onnx").write_bytes(b"damaged")
        assert manage(server, "late", "load").is_invalid("did not load")
        assert server.infer("late", x=X).outputs["y"].tolist() == [2, 4]
        upload = {"parameters": {"file:1/model.onnx": "AAAA"}}
        assert server.post("/v2/repository/models/late/load", upload).is_error(400, "unsupported")
        assert manage(server, "late", "unload").status == 200
        assert server.infer("late", x=X).is_error(404, "not_found", "unloaded")


def test_a_reload_never_interrupts(tmp_path):
    models.scale(tmp_path / "m.onnx", 1)
    done = threading.Event()
    with InProcess(models=tmp_path) as server, ThreadPoolExecutor(1) as caller:

        def keep_calling():
            answers = []
            while not done.is_set():
                answers.append(server.infer("m", x=X).outputs["y"].tolist())
            return answers

        pending = caller.submit(keep_calling)
        try:
            for factor in range(2, 22):
                models.scale(tmp_path / "m.onnx", factor)
                assert manage(server, "m", "load").status == 200
                assert server.infer("m", x=X).outputs["y"][0] == factor
        finally:
            done.set()
        answers = pending.result()
    assert answers == sorted(answers)
    assert all(second == 2 * first for first, second in answers)
    assert len({first for first, _ in answers}) > 1


@pytest.mark.thorough
def test_memory_levels_off_across_loads(tmp_path):
    models.linear(tmp_path / "m.onnx", np.ones((2500, 2000), np.float32))
    with Server("--models", tmp_path) as server:
        used = []
        for _ in range(30):
            assert manage(server, "m", "load").status == 200
            assert server.infer("m", x=np.ones((1, 2500), np.float32)).outputs["y"][0, 0] == 2500
            assert manage(server, "m", "unload").status == 200
            used.append(server.memory())
    assert used[-1] - max(used[:10]) < 100e6  # A leak of the model would add 400 MB.
