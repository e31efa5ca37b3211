"""Triton's ensembles, which load as saved pipelines."""

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from onnx import TensorProto, helper, save
from tritonclient.grpc import model_config_pb2

from tests.support import models
from tests.support.server import InProcess, Server
from tests.support.triton import Triton

X = np.float32([1, 5, 2])
# Exporters give such names, and they pass into the configs.
ODD_INPUT, ODD_OUTPUT = "input.1", "head/Conv_7/Sigmoid:0"


def step(model, inputs, outputs, version=-1):
    maps = [("input_map", inputs), ("output_map", outputs)]
    pairs = [f'{kind} {{ key: "{key}" value: "{value}" }},' for kind, each in maps for key, value in each.items()]
    return f'{{ model_name: "{model}" model_version: {version} {" ".join(pairs)} }}'


def ensemble(*steps, takes="in", gives="out"):
    return f"""platform: "ensemble"
    input [{{ name: "{takes}" data_type: TYPE_FP32 dims: [-1] }}]
    output [{{ name: "{gives}" data_type: TYPE_FP32 dims: [-1] label_filename: "labels.txt" }}]
    ensemble_scheduling {{ step [{", ".join(steps)}] }}"""


DIAMOND = [
    step("two", {"a": "doubled", "b": "tenfold"}, {"sum": "out"}),
    step("versioned", {"x": "in"}, {"y": "tenfold"}),
    step("versioned", {"x": "in"}, {"y": "doubled"}, version=2),
]
ENSEMBLES = {
    "diamond": ensemble(*DIAMOND),
    "nested": ensemble(step("diamond", {"in": "in"}, {"out": "half"}), step("double", {"x": "half"}, {"y": "out"})),
    "odd": ensemble(
        step("odd.net-1", {ODD_INPUT: "images.raw:0"}, {ODD_OUTPUT: "307"}),
        step("double", {"x": "307"}, {"y": "the result"}),
        takes="images.raw:0",
        gives="the result",
    ),
    "cycle": ensemble(step("double", {"x": "out"}, {"y": "a"}), step("double", {"x": "a"}, {"y": "out"})),
    "dangling": ensemble(step("double", {"x": "nowhere"}, {"y": "out"})),
    "twice": ensemble(*[step("double", {"x": "in"}, {"y": "out"})] * 2),
    "lacking": ensemble(step("preprocess", {"x": "in"}, {"y": "out"})),
    "misnamed": ensemble(step("double", {"x": "in"}, {"z": "out"})),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    models.fill_folder(root)
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"])] for name in (ODD_INPUT, ODD_OUTPUT)]
    graph = helper.make_graph([helper.make_node("Neg", [ODD_INPUT], [ODD_OUTPUT])], "odd", *ports)
    save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), root / "odd.net-1.onnx")
    for name, config in ENSEMBLES.items():
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text(config)
        (root / name / "labels.txt").write_text("a\nb\nc\n")
    (root / "nested" / "1").rmdir()  # Git keeps no empty folder.
    with Server("--models", root, "--grpc-port", 0) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def client(repository, request):
    with Triton(repository, request.param) as client:
        yield client


def test_steps_run_in_the_order_that_their_tensors_need(client):
    assert client.run("diamond", {"in": X}).as_numpy("out").tolist() == [12, 60, 24]
    assert client.run("diamond", {"in": X}, ["out"], class_count=1).as_numpy("out").tolist() == [b"60.000000:1:b"]


def test_an_ensemble_may_call_another(client):
    assert client.run("nested", {"in": X}).as_numpy("out").tolist() == [24, 120, 48]


def test_names_may_hold_any_characters(client):
    assert client.run("odd", {"images.raw:0": X}).as_numpy("the result").tolist() == [-2, -10, -4]


def test_its_metadata_and_config_are_the_files(client):
    assert client.get_model_metadata("diamond")["platform"] == "ensemble"
    reported = json_format.ParseDict(client.config("diamond"), model_config_pb2.ModelConfig())
    written = f'name: "diamond" version_policy {{ all {{}} }} {ENSEMBLES["diamond"]}'
    assert reported == text_format.Parse(written, model_config_pb2.ModelConfig())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cycle", "form a cycle"),
        ("dangling", "'nowhere' is no input"),
        ("twice", "two sources for the tensor 'out'"),
        ("lacking", "no model 'preprocess'"),
        ("misnamed", "double.z' names no one output"),
    ],
)
def test_one_that_cannot_run_is_not_ready_and_says_why(repository, name, words):
    (row,) = [row for row in repository.post("/v2/repository/index").json if row["name"] == name]
    assert (row["state"], words in row["reason"]) == ("UNAVAILABLE", True), row
    assert words in repository.infer(name, **{"in": X}).json["error"]


def test_an_optional_input_that_is_left_out_takes_the_inner_models_default(tmp_path):
    graph = "g (float[n] x, float[1] k) => (float[n] y) { y = Mul(x, k) }"
    models.save(tmp_path / "scaled.onnx", graph, {"k": np.float32([3])})
    config = ensemble(step("scaled", {"x": "in", "k": "factor"}, {"y": "out"})).replace(
        'label_filename: "labels.txt"', ""
    )
    optional = 'input { name: "factor" data_type: TYPE_FP32 dims: 1 optional: true }'
    for name, text in {"outer": config + optional, "reshaped": config + optional.replace("1", "1 reshape {}")}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.pbtxt").write_text(text)
    with InProcess(models=tmp_path) as server:
        assert server.infer("outer", **{"in": X}).out.tolist() == [3, 15, 6]
        assert server.infer("outer", **{"in": X}, factor=np.float32([2])).out.tolist() == [2, 10, 4]
        assert server.infer("outer", factor=np.float32([2])).is_invalid("'in'")
        assert server.infer("reshaped", **{"in": X}).is_error(404, "not_found", "reshape is not offered")
