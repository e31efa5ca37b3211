"""`opserve bench`, held against what the server itself has counted."""

import json
import ssl

import numpy as np
import pytest
from click.testing import CliRunner

from opserve._cli import main
from opserve._cli.bench import command
from tests.operations.test_timings import SLEEPER
from tests.support import hub_folders, models
from tests.support.server import Server, self_signed, step

PICKY = """
import opserve

@opserve.model(inputs={"text": ("BYTES", [-1])}, outputs={"same": ("BYTES", [-1])})
def picky(text):
    if "bad" in str(text[0]):
        raise opserve.InvalidArgumentError("no bad words")
    return {"same": text}
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    hub = tmp_path_factory.mktemp("hub")
    models.fill_folder(folder)
    models.settings(folder / "double.onnx", max_batch_size=16)
    for name, code in (("sleeper", SLEEPER), ("picky", PICKY)):
        (folder / name).mkdir()
        (folder / name / "model.py").write_text(code)
    for source in (hub_folders.encoder(hub / "embedder"), hub_folders.image_classifier(hub / "colours")):
        main(["import", str(source), "--models", str(folder)], standalone_mode=False)
    keeper = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1]}],
        "steps": [step("s", "abs", x="$x", out="@kept")],
    }
    (folder / "keeper.pipeline.json").write_text(json.dumps(keeper))
    with Server("--models", folder, "--allow-code", "--root-path", "/ml") as server:
        yield server


@pytest.fixture
def bench(served):
    def run(*words, code=0, concurrency="2"):
        flags = ["--url", f"{served.url}/ml/", "--seconds", "0.3", "--concurrency", concurrency]
        done = CliRunner().invoke(main, ["bench", *flags, *map(str, words)], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return json.loads(done.stdout) if "--json" in words else done.output

    return run


def test_the_figures_are_those_of_a_model_of_known_speed(served, bench):
    one, four = bench("sleeper", "--input", "x=0.05", "--json", concurrency="1,4")["results"]
    for result in (one, four):  # The model takes one call at a time, and 50 ms for each.
        assert 0 < result["requests_per_second"] <= 20
        assert 50 <= result["p50_ms"] <= result["p90_ms"] <= result["p99_ms"] <= 1000 * result["seconds"]
        assert (result["errors"], result["client_is_limit"]) == (0, False)
    assert four["p99_ms"] >= 150
    assert bench("double", "--batch-size", 3, "--json", concurrency="1")["results"][0]["mean_batch"] == 3
    counted = served.metrics()["requests_total", "model", "sleeper", "200", "1"]
    assert 0 < counted - one["requests"] - four["requests"] <= 12  # The others warmed the model up.


@pytest.mark.parametrize(
    ("words", "inputs"),
    [
        (["embedder"], "text BYTES [1]"),
        (["colours", "--batch-size", 2], "image BYTES [2]"),
        (["outer", "--shape", "b=1x5"], "a FP32 [1, 1], b FP32 [1, 5]"),
        (["brain", "--input", "x=[1, 2]"], "x BF16 [2], i INT64 [1]"),
        (["versioned", "--model-version", 2], "x FP32 [1]"),
        (["scalar"], "x FP32 []"),
    ],
)
def test_inputs_follow_the_signature(bench, words, inputs):
    assert f"Each request has {inputs}\n" in bench(*words)


def test_inputs_from_files_and_errors_under_load(bench, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(9))
    assert "x FP32 [9]" in bench("double", "--input", f"x={tmp_path}/x.npy")
    (tmp_path / "lines.txt").write_bytes("\ufeffgood\r\n\r\nbad\r\n".encode())
    [result] = bench("picky", "--input", f"text={tmp_path}/lines.txt", "--json", code=1)["results"]
    assert abs(result["errors"] - result["requests"]) <= 1
    assert "no bad words" in result["first_error"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["absent"], 1, "absent"),
        (["double", "--input", "y=1"], 2, "no input 'y'"),
        (["double", "--input", "x=many"], 1, "a .npy file"),
        (["double", "--shape", "x=2,2"], 1, "It was sent x FP32 [2, 2]"),
        (["double", "--concurrency", "0"], 2, "--concurrency"),
        (["scalar", "--batch-size", 2], 2, "would change nothing"),
    ],
)
def test_what_is_refused(bench, words, code, message):
    assert message in bench(*words, code=code)


def test_a_model_that_writes_is_called_only_if_allowed(served, bench):
    assert "--allow-writes" in bench("keeper", code=1)
    assert served.get("/v2/tensors/kept").status == 404
    bench("keeper", "--allow-writes")
    assert served.get("/v2/tensors/kept").status == 200


def test_it_says_when_it_is_the_limit(bench, monkeypatch):
    monkeypatch.setattr(command, "_CLIENT_LIMIT", 0.001)
    assert "At 2, this client was the limit" in bench("double")


@pytest.mark.thorough
def test_with_tls_and_a_key(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(certificate))
    with Server("--ssl-certfile", certificate, "--ssl-keyfile", key, "--api-key", "secret") as server:
        flags = ["--url", f"https://{server.address}", "--api-key", "secret", "--seconds", "0.2", "--json"]
        done = CliRunner().invoke(main, ["bench", "ops.abs", "--shape", "x=300000", *flags])
    assert [result["errors"] for result in json.loads(done.stdout)["results"]] == [0, 0, 0]
