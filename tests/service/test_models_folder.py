"""What people put in a models folder is served, or else named with what would make it load."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy

from tests.support import models
from tests.support.server import InProcess, Server, model_step, run_cli, step

X = np.float32([1, 2])
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
NEGATED = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
    "steps": [model_step("m", "model", x="$x"), step("n", "multiply", x="$m", y=-1)],
    "outputs": {"y": "$n"},
}


def fill(folder, files):
    """A number is a model that multiplies by it, a dict is JSON, and None is an empty folder."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, int):
            (models.scale_as_ort if path.suffix == ".ort" else models.scale)(path, content)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def factor(server, name):
    return server.infer(name, x=X).outputs["y"][0]


def unavailable(server):
    return {row["name"]: row["reason"] for row in server.post("/v2/repository/index").json if row["state"] != "READY"}


def is_ready(server):
    return server.get("/v2/health/ready").status == 200


def test_a_model_is_served_where_the_folder_leaves_no_doubt(tmp_path):
    files = {
        "zoo/zoo.onnx": 2,
        "zoo/draft.onnx": 9,
        "det/1/best.onnx": 9,
        "det/2/Best.ONNX": 3,
        "net.ort": 5,
        "hub/onnx/model.onnx": 4,
        "hub/onnx/model_q4.onnx": 9,
        "triton/1/model.ort": 6,
        "lone/any.onnx": 7,
        "both/a.onnx": 8,
        "both/a.ort": 9,
        "unsure/a.onnx": 9,
        "unsure/b.onnx": 9,
    }
    with InProcess(models=fill(tmp_path, files)) as server:
        names = ["zoo", "det", "hub", "net", "triton", "lone", "both"]
        assert [factor(server, name) for name in names] == [2, 3, 4, 5, 6, 7, 8]
        found = unavailable(server)
    assert set(found) == {"zoo/draft.onnx", "hub/onnx/model_q4.onnx", "both/a.ort", "unsure"}
    assert "unsure/a.onnx and unsure/b.onnx" in found["unsure"]


def test_a_standard_name_wins_over_an_inferred_one(tmp_path):
    files = {"net.onnx": 2, "net.ort": 9, "net/net.onnx": 9, "det/1/model.onnx": 3, "det/2/best.onnx": 9}
    with Server("--models", fill(tmp_path, files)) as server:
        assert (factor(server, "net"), factor(server, "det")) == (2, 3)
        assert set(unavailable(server)) == {"net.ort", "net/net.onnx", "det/2/best.onnx"}
        assert "net.ort" in server.log


def test_one_ort_file(tmp_path):
    with InProcess(models=fill(tmp_path, {"net.ort": 5}) / "net.ort") as server:
        assert factor(server, "net") == 5


def test_nothing_that_looks_like_a_model_or_table_is_skipped_in_silence(tmp_path):
    weights = safetensors.numpy.save({"w": X})
    files = {
        "good/1/model.onnx": 2,
        "good/02/model.onnx": 9,
        "good/3": None,
        "good/lookup.npy": "",
        "good/a.bin": "",
        "tagged/v1/model.onnx": 9,
        "team/vision/net/model.onnx": 9,
        "pipeline.json": NEGATED,
        "net.pt": "",
        "packed.tar.gz": "",
        "arrays.npz": "",
        "bare/config.pbtxt": "",
        "engine/1/model.plan": "",
        "bert/model.safetensors": weights,
        "bert/config.json": {},
        "big.safetensors": POINTER,
        "lfs.onnx": POINTER,
        "README.md": "",
        "._good.onnx": "",
        "good.onnx.bak": "",
        "__MACOSX/a.onnx": "",
        "lost+found": None,
    }
    advice = {
        "good/02/model.onnx": "no leading zero",
        "good/3": "put a model.onnx",
        "good/lookup.npy": "the top of the models folder",
        "tagged": "'v1' is not a version",
        "team": "team/vision/net/model.onnx: to serve it, move it",
        "pipeline": "NAME.pipeline.json",
        "net": "export it to ONNX",
        "packed.tar": "unpack",
        "arrays": "save it as .npy",
        "bare": "put a model.onnx",
        "engine": "export it to ONNX",
        "bert": "export it to ONNX",
        "big": "git lfs pull",
        "lfs": "git lfs pull",
    }
    with Server("--models", fill(tmp_path, files)) as server:
        found = unavailable(server)
        assert set(found) == set(advice)
        for name, words in advice.items():
            assert words in found[name]
            assert repr(found[name]) in server.log
        assert server.infer("bert", x=X).is_error(404, "not_found", "export it to ONNX")
        np.save(tmp_path / "late.npy", X)
        assert unavailable(server)["late"] == "late.npy: not loaded"


def test_a_hint_is_no_failure(tmp_path):
    files = {"bert/model.safetensors": POINTER, "bert/config.json": {}, "net.pt": "", "loop": None}
    (fill(tmp_path, files) / "loop/again").symlink_to(tmp_path / "loop")
    with Server("--models", tmp_path, "--strict-readiness") as server:
        assert is_ready(server)


def test_a_folder_that_cannot_be_read_is_named_and_is_no_model(tmp_path):
    fill(tmp_path, {"a.onnx": 2, "private/model.onnx": 9})
    (tmp_path / "private").chmod(0)
    # Root reads everything, unless it gives up the capabilities for that.
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    if unprivileged and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv for this")
    command = [*unprivileged, sys.executable, "-m", "opserve"]
    with Server("--models", tmp_path, "--model-name", "m", "--strict-readiness", command=command) as server:
        assert (factor(server, "m"), is_ready(server)) == (2, True)
        assert "cannot be read" in unavailable(server)["private"]


@pytest.mark.parametrize(
    ("files", "expected", "skipped"),
    [
        ({"model.onnx": 2, "m.pipeline.json": NEGATED}, -2, set()),
        ({"1/model.onnx": 2, "m/1/pipeline.json": NEGATED}, -2, set()),
        ({"pipeline.json": NEGATED, "model.ort": 2}, -2, set()),
        ({"model.onnx": 2, "other.pipeline.json": NEGATED, "draft.onnx": 9}, 2, {"other", "draft"}),
        ({"net.onnx": 2, "net.ort": 9, "extra/extra.onnx": 9}, 2, {"net", "extra"}),
        ({"4/best.onnx": 2, "3/best.onnx": 9}, 2, set()),
    ],
)
@pytest.mark.thorough
def test_what_a_given_name_leads_to(tmp_path, files, expected, skipped):
    with Server("--models", fill(tmp_path, files), "--model-name", "m", "--strict-readiness") as server:
        assert (factor(server, "m"), set(unavailable(server)), is_ready(server)) == (expected, skipped, True)


def test_a_given_name_without_a_model_stops_the_start_with_the_hint(tmp_path):
    fill(tmp_path, {"model.safetensors": "", "config.json": {}})
    done = run_cli("serve", "--port", 0, "--models", tmp_path, "--model-name", "m")
    assert (done.returncode, "export it to ONNX" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("files", "flags", "at_first"),
    [
        ({"m.onnx": "cut"}, ["--model-name", "m"], False),
        ({"m.onnx": POINTER}, [], False),
        ({"m.onnx": "cut", "other.onnx": 2}, [], True),
        ({"m.onnx": "cut", "other.onnx": 2}, ["--strict-readiness"], False),
        ({"model.onnx": "cut", "m.pipeline.json": NEGATED}, ["--model-name", "m"], False),
    ],
)
def test_readiness_is_judged_at_the_start_and_only_rises(tmp_path, files, flags, at_first):
    broken = next(iter(files))
    load = f"/v2/repository/models/{broken.removesuffix('.onnx')}/load"
    with Server("--models", fill(tmp_path, files), *flags) as server:
        assert (is_ready(server), server.get("/v2/health/live").status) == (at_first, 200)
        fill(tmp_path, {broken: 2})
        assert (server.post(load).status, is_ready(server)) == (200, True)
        fill(tmp_path, {broken: "cut"})
        assert (server.post(load).status, is_ready(server)) == (400, True)
        assert (server.post(load.replace("/load", "/unload")).status, is_ready(server)) == (200, True)
