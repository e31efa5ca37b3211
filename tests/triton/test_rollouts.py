"""Starting up, and loading what changes in the models folder."""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import models
from tests.support.server import Server, wait_until
from tests.support.triton import Triton
from tests.triton.test_ensembles import ensemble, step

ONE = np.float32([1])


def answer(server, name, port="x"):
    reply = server.infer(name, **{port: ONE})
    return next(iter(reply.outputs.values())).item() if reply.status == 200 else None


def test_the_ports_are_live_but_not_ready_while_models_load(tmp_path):
    models.scale(tmp_path / "net" / "1" / "model.onnx", 2)
    sample = 'inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 input_data_file: "slow" } }'
    (tmp_path / "net" / "config.pbtxt").write_text(f"model_warmup {{ {sample} }}")
    (slow := tmp_path / "net" / "warmup" / "slow").parent.mkdir()
    os.mkfifo(slow)  # The load lasts until the test writes to it.
    server = Server("--models", tmp_path, "--grpc-port", 0, started="loading the models, while")
    with server, Triton(server, "http") as http, Triton(server, "grpc") as grpc, ThreadPoolExecutor() as pool:
        early = [pool.submit(answer, server, "net"), pool.submit(grpc.run, "net", {"x": ONE})]
        try:
            server.wait_for("requests_in_flight", 2)
            assert [(each.is_server_live(), each.is_server_ready()) for each in (http, grpc)] == [(True, False)] * 2
        finally:
            slow.write_bytes(ONE.tobytes())
        assert (early[0].result(), early[1].result().as_numpy("y").item()) == (2, 2)
        assert grpc.is_server_ready()
        assert re.search(r"loaded version 1 of model 'net' in [\d.]+ s", server.log)


@pytest.fixture(scope="module")
def polled(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    models.scale(root / "steady.onnx", 7)
    with Server("--models", root, "--poll-seconds", 0.1) as server:
        yield server, root
        assert server.log.count("of model 'steady'") == 1


def test_polling_follows_versions_configs_and_removal(polled):
    server, root = polled
    models.scale(root / "net" / "1" / "model.onnx", 1)
    wait_until(lambda: answer(server, "net") == 1)
    models.scale(root / "net" / "2" / "model.onnx", 2)
    wait_until(lambda: answer(server, "net") == 2)
    (root / "net" / "config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
    wait_until(lambda: answer(server, "net") == 1)
    shutil.rmtree(root / "net")
    wait_until(lambda: answer(server, "net") is None)
    assert "unloaded 'net'" in server.log


def test_a_damaged_update_leaves_the_old_model_served(polled):
    server, root = polled
    models.scale(root / "kept.onnx", 3)
    wait_until(lambda: answer(server, "kept") == 3)
    (root / "kept.onnx").write_bytes(b"half a file")
    wait_until(lambda: "a change to 'kept' is not served" in server.log)
    assert answer(server, "kept") == 3
    models.scale(root / "kept.onnx", 4)
    wait_until(lambda: answer(server, "kept") == 4)


def test_an_ensemble_that_comes_before_its_model_loads_with_it(polled):
    server, root = polled
    (root / "early").mkdir()
    (root / "early" / "labels.txt").write_text("first\n")
    (root / "early" / "config.pbtxt").write_text(ensemble(step("late", {"x": "in"}, {"y": "out"})))
    wait_until(lambda: "a change to 'early' is not served" in server.log)
    models.scale(root / "late.onnx", 5)
    wait_until(lambda: answer(server, "early", "in") == 5)


def test_polling_loads_tables_too(polled):
    server, root = polled
    np.save(root / "rows.npy", ONE)
    wait_until(lambda: server.get("/v2/tensors/rows").status == 200)
    assert server.fetch("rows").tolist() == [1]


@pytest.mark.thorough
def test_a_file_is_not_loaded_while_it_is_being_copied(tmp_path):
    models.scale(source := tmp_path / ".source", 6)
    with Server("--models", tmp_path, "--poll-seconds", 1) as server:
        with (tmp_path / "copied.onnx").open("wb", buffering=0) as file:
            for byte in (data := source.read_bytes()):
                file.write(bytes([byte]))
                time.sleep(2.5 / len(data))
        wait_until(lambda: answer(server, "copied") == 6)
        assert "did not load" not in server.log
