"""A Triton model repository, served as it is."""

import codecs
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from opserve._storage.formats.protocol import message_class
from tests.support import models
from tests.support.server import Server, json_tensor
from tests.support.triton import Triton

X = np.float32([1, 2])
PINNED = "version_policy: { specific: { versions: [1, 2] } }\n"
SPELLINGS = {
    "plain": PINNED.encode(),
    "comments": b'# version_policy { all {} }\nversion_policy { # "why\n specific { versions: [1, # one\n 2] } }#',
    "crlf": b"version_policy {\r\n  specific {\r\n    versions: [ 1, 2 ]\r\n  }\r\n}\r\n",
    "bom": codecs.BOM_UTF8 + PINNED.encode(),
    "latin1_comment": b"# caf\xe9\n" + PINNED.encode(),
    "repeated": b"version_policy < specific < versions: 1, versions : 2; > >",
    "lists": b"input [{ name: 'x' data_type: TYPE_FP32 dims: [-1] }], output: { name: 'y', dims: -1 }"
    + PINNED.encode(),
}
UNKNOWN = """
optimization { execution_accelerators { cpu_execution_accelerator [{ name: "x" }]
  gpu_execution_accelerator: [{ name: "tensorrt"
  parameters { key: "precision_mode" value: "FP16" } }] } }
instance_group [{ count: 1 kind: KIND_GPU gpus: [0, 1] }]
dynamic_batching { preferred_batch_size: [4, 8] }
parameters { key: "execution_mode" value: { string_value: "0" } }
model_transaction_policy { decoupled: false }
"""
REFUSED = {
    "unclosed": (PINNED + "\ninstance_group {", "line 3"),
    "unquoted": (PINNED + "\ninput [ { name: x } ]", "line 3"),
    "future": (PINNED + "from_the_future: 1", "line 2"),
    "repeated_policy": (PINNED + "version_policy { all {} }", "line 2"),
    "absent": ("version_policy { specific { versions: [2, 9] } }", "[9]"),
    "missing_file": ('default_model_filename: "net.onnx"', "'net.onnx'"),
    "python_around_onnx": ('backend: "python"', "the back end 'python'"),
    "python_runtime": ('runtime: "model.py"', "runtime"),
    "stateful": ("sequence_batching { oldest { max_candidate_sequences: 2 } }", "sequence_batching"),
    "ragged": ('input { name: "x" dims: -1 allow_ragged_batch: true }', "input.allow_ragged_batch"),
    "counted": ('batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" source_input: "x" }', "batch_input"),
    "by_card": ('cc_model_filenames { key: "7.5" value: "other.onnx" }', "cc_model_filenames"),
    "decoupled": ("model_transaction_policy { decoupled: true }", "decoupled"),
    "encrypted": ('model_repository_agents { agents { name: "decrypt" } }', "agents"),
    "not_an_ensemble": ('platform: "ensemble"', "defines an ensemble"),
    "other_input": ('input { name: "z" dims: -1 }', "the input 'z'"),
    "other_type": ('output { name: "y" data_type: TYPE_FP16 dims: -1 }', "as FP16, but it is FP32"),
    "other_shape": ('input { name: "x" dims: [2, 2] reshape { shape: 5 } }', "does not lead to"),
    "no_labels": ('output { name: "y" dims: -1 label_filename: "absent.txt" }', "absent.txt"),
    "bad_threads": ('parameters { key: "intra_op_thread_count" value { string_value: "many" } }', "threads"),
}
TENSORS = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output { name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt" }
"""
WEIGHTS = np.float32([[1, 0, 3], [0, 2, 0]])
RESHAPE = """
input { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [2, 1, 1] reshape { shape: [1, 2] } }
output { name: "y" data_type: TYPE_FP32 dims: [1, 3, 1, 1] reshape { shape: [1, 3] } }
"""
WARM_UP = 'model_warmup { name: "%s" inputs { key: "x" value { data_type: TYPE_FP32 dims: %d %s } } }'


def versioned(folder, config, name="model.onnx"):
    """Write three versions, of which each multiplies by its number."""
    for version in (1, 2, 3):
        models.scale(folder / str(version) / name, version)
    (folder / "config.pbtxt").write_bytes(config if isinstance(config, bytes) else config.encode())


def linear(folder, config):
    models.linear(folder / "1" / "model.onnx", WEIGHTS)
    (folder / "config.pbtxt").write_text(config)
    (folder / "labels.txt").write_bytes(codecs.BOM_UTF8 + "cat\r\ncafé: noir\r\n".encode())


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    configs = {
        **SPELLINGS,
        "empty": "",
        "latest": "version_policy { latest { num_versions: 2 } }",
        **{name: config for name, (config, _) in REFUSED.items()},
        "unknown": "max_batch_size: 2" + UNKNOWN + PINNED,
        "overruled": PINNED + "instance_group { count: 5 }",
        "tuned": 'instance_group [{ count: 2 }, { count: 1 }] parameters { key: "intra_op_thread_count"'
        ' value { string_value: "1" } }',
    }
    for name, config in configs.items():
        versioned(root / name, config)
    (root / "overruled" / "opserve.json").write_text('{"versions": [1]}')
    versioned(root / "renamed", 'default_model_filename: "net.onnx"', "net.onnx")
    models.scale(root / "renamed" / "3" / "model.onnx", -1)
    linear(root / "unbatched", TENSORS)
    linear(root / "batched", TENSORS + "dynamic_batching { max_queue_delay_microseconds: 60000000 }")
    linear(root / "reshaped", RESHAPE)
    linear(
        root / "warm", TENSORS + WARM_UP % ("zeros", 2, "zero_data: true") + WARM_UP % ("wide", 5, "random_data: true")
    )
    linear(root / "escaping", TENSORS.replace("labels.txt", "../batched/labels.txt"))
    (root / "python_around_onnx" / "1" / "model.py").write_text("")
    two = "two (float[n] x) => (float[n] y, float[n] inner) { inner = Abs(x) y = Neg(inner) }"
    models.save(root / "one_of_two" / "1" / "model.onnx", two)
    (root / "one_of_two" / "config.pbtxt").write_text('output { name: "y" data_type: TYPE_FP32 dims: -1 }')
    (root / "python" / "1").mkdir(parents=True)
    (root / "python" / "1" / "model.py").write_text("")
    (root / "python" / "config.pbtxt").write_text('backend: "python"')
    with Server("--models", root, "--grpc-port", 0) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def client(repository, request):
    with Triton(repository, request.param) as client:
        yield client


def reasons(server, name):
    return " ".join({row["reason"] for row in server.post("/v2/repository/index").json if row["name"] == name})


def served(server, name):
    return server.get(f"/v2/models/{name}").json["versions"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_pinned_version_is_served_however_the_file_is_written(repository, name):
    assert repository.infer(name, x=X).outputs["y"].tolist() == [2, 4]
    assert repository.tensors(f"/v2/models/{name}/versions/3/infer", x=X).is_error(404, "not_found", "[1, 2]")
    assert reasons(repository, name) == ""


def test_the_other_version_policies(repository):
    assert served(repository, "empty") == ["1", "2", "3"]
    assert served(repository, "latest") == ["2", "3"]


def test_the_default_model_filename(repository):
    assert repository.infer("renamed", x=X).outputs["y"].tolist() == [3, 6]


def test_what_is_ignored_is_listed_in_one_warning(repository):
    assert served(repository, "unknown") == ["1", "2"]
    (warning,) = re.findall(r"model 'unknown': .*", repository.log)
    ignored = "instance_group.gpus, instance_group.kind, dynamic_batching.preferred_batch_size, optimization"
    for text in (warning, reasons(repository, "unknown")):
        assert f"{ignored}, the parameter execution_mode" in text


@pytest.mark.parametrize("name", REFUSED)
def test_a_config_that_cannot_be_honoured_stops_its_model(repository, name):
    words = REFUSED[name][1]
    assert repository.infer(name, x=X).is_error(404, "not_found", words)
    assert words in reasons(repository, name)
    assert repository.get("/v2/health/ready").status == 200


def test_every_field_of_tritons_schema_is_known():
    def fields(message):
        for field in message.fields:
            yield field.full_name, field.number, field.type, field.containing_oneof and field.containing_oneof.name
            yield from ((value.name, value.number) for value in (field.enum_type.values if field.enum_type else ()))
            yield from fields(field.message_type) if field.message_type else ()

    ours = message_class("inference.ModelConfig").DESCRIPTOR
    assert set(fields(ours)) == set(fields(model_config_pb2.ModelConfig.DESCRIPTOR))


def test_only_the_listed_outputs_are_served(repository):
    assert list(repository.infer("one_of_two", x=X).outputs) == ["y"]
    assert [port["name"] for port in repository.get("/v2/models/one_of_two").json["outputs"]] == ["y"]
    request = {"inputs": [json_tensor("x", [1])], "outputs": [{"name": "inner"}]}
    assert repository.post("/v2/models/one_of_two/infer", request).is_invalid("no output 'inner'")


def test_strict_readiness_counts_a_file_that_does_not_parse(tmp_path):
    versioned(tmp_path / "net", "version_policy {")
    with Server("--models", tmp_path, "--strict-readiness") as server:
        assert server.get("/v2/health/ready").status != 200
        (tmp_path / "net" / "config.pbtxt").write_text(PINNED)
        assert server.post("/v2/repository/models/net/load").status == 200
        assert (server.get("/v2/health/ready").status, served(server, "net")) == (200, ["1", "2"])


def test_what_is_not_offered_is_named(repository):
    assert repository.infer("python", x=X).is_error(404, "not_found", "the back end 'python'")
    assert "the back end 'python'" in reasons(repository, "python")


def test_opserve_json_wins_where_both_speak(client):
    config = client.config("overruled")
    assert list(map(int, config["version_policy"]["specific"]["versions"])) == [1]
    assert config["instance_group"][0]["count"] == 5


def test_the_config_in_force_has_tritons_form(client):
    """Triton's own message must take it, and HTTP and gRPC must agree."""
    expected = f"""name: "batched" platform: "onnxruntime_onnx" backend: "onnxruntime" version_policy {{ all {{}} }}
        {TENSORS} dynamic_batching {{ max_queue_delay_microseconds: 60000000 }} instance_group {{ count: 1 }}"""
    reported = json_format.Parse(json.dumps(client.config("batched")), model_config_pb2.ModelConfig())
    reported.ClearField("parameters")
    assert reported == text_format.Parse(expected, model_config_pb2.ModelConfig())
    tuned = client.config("tuned")
    assert (tuned["max_batch_size"], tuned["instance_group"][0]["count"]) == (0, 3)
    assert tuned["parameters"] == {"intra_op_thread_count": {"string_value": "1"}}
    assert "dynamic_batching" not in client.config("unbatched")


@pytest.mark.parametrize(("name", "runs"), [("batched", 1), ("unbatched", 4)])
def test_requests_are_merged_only_with_dynamic_batching(repository, name, runs):
    def executions():
        return repository.get(f"/v2/models/{name}/stats").json["model_stats"][0]["execution_count"]

    before, rows = executions(), np.arange(8, dtype=np.float32).reshape(4, 1, 2)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: repository.infer(name, x=x).outputs["y"], rows))
    assert np.array_equal(answers, rows @ WEIGHTS)
    assert executions() - before == runs


def test_reshape_is_honoured_and_the_models_own_shape_still_works(client):
    assert client.run("reshaped", {"x": X.reshape(2, 1, 1)}).as_numpy("y").tolist() == [[[[1]], [[4]], [[3]]]]
    assert client.run("reshaped", {"x": X[None]}).as_numpy("y").tolist() == [[1, 4, 3]]
    assert list(map(int, client.get_model_metadata("reshaped")["inputs"][0]["shape"])) == [2, 1, 1]
    assert client.config("reshaped")["input"][0]["format"] == "FORMAT_NCHW"
    with pytest.raises(InferenceServerException, match="'x'"):
        client.run("reshaped", {"x": X.reshape(1, 2, 1)})


def test_warm_up_samples_run_and_one_that_fails_is_named(repository):
    assert "model_warmup 'wide' failed" in reasons(repository, "warm")
    assert "zeros" not in reasons(repository, "warm")


def test_classes_carry_their_labels(client):
    classes = client.run("unbatched", {"x": np.float32([[1, 2], [1, 0]])}, ["y"], class_count=2).as_numpy("y")
    assert classes.tolist() == [["4.000000:1:café: noir".encode(), b"3.000000:2"], [b"3.000000:2", b"1.000000:0:cat"]]


def test_a_model_without_batches_has_its_classes_in_one_row(client):
    classes = client.run("reshaped", {"x": X.reshape(2, 1, 1)}, ["y"], class_count=9).as_numpy("y")
    assert classes.tolist() == [b"4.000000:1", b"3.000000:2", b"1.000000:0"]


def test_a_label_file_outside_the_folder_is_not_read(repository):
    assert repository.infer("escaping", x=X[None]).is_error(404, "not_found", "within the model's folder")


def test_the_list_of_models(repository):
    names = repository.get("/v2/models").json["models"]
    assert "plain" in names
    assert {"python", *REFUSED}.isdisjoint(names)
