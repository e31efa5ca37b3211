"""No file that a user overwrites can crash the server, or change a model's answers without a load."""

import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import models
from tests.support.server import Server, model_step, step, wait_until

WEIGHTS = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)
IDS = np.array([255])
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "convert_attribute": True}
LOOKUP = "g (int64[n] ids) => (float[n, 256] y) { y = Gather(w, ids) }"
BRANCHES = """g (int64[n] ids) => (float[n, 256] y) { n = Size(ids) some = Cast<to=9>(n) y = If(some) <
    then_branch = a () => (float[n, 256] p) { p = Gather(w, ids) },
    else_branch = b () => (float[n, 256] q) { q = Gather(w, ids) }> }"""


def test_a_model_keeps_its_weights_until_a_load(tmp_path):
    models.save(tmp_path / "main" / "model.onnx", LOOKUP, {"w": WEIGHTS}, **EXTERNAL)
    models.save(path := tmp_path / "branches" / "model.onnx", BRANCHES)
    model = onnx.load(path)
    for branch in model.graph.node[-1].attribute:
        branch.g.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, path, **EXTERNAL)
    models.scale_as_ort(tmp_path / "packed.ort", 2)
    with Server("--models", tmp_path) as server:
        assert str(tmp_path) not in Path(f"/proc/{server.process.pid}/maps").read_text()
        for name in ("main", "branches"):
            file = tmp_path / name / "weights.bin"
            size = file.stat().st_size
            for contents in (bytes(size), b""):
                file.write_bytes(contents)
                assert server.infer(name, ids=IDS).outputs["y"].tolist() == WEIGHTS[IDS].tolist()
            assert server.post(f"/v2/repository/models/{name}/load").is_invalid("weights.bin", "cut short")
            file.write_bytes(bytes(size))
            assert server.post(f"/v2/repository/models/{name}/load").status == 200
            assert not server.infer(name, ids=IDS).outputs["y"].any()


def test_weights_outside_the_models_folder_are_not_read(tmp_path):
    models.save(tmp_path / "models/net/model.onnx", LOOKUP, {"w": WEIGHTS}, **EXTERNAL)
    weights = tmp_path / "models/net/weights.bin"
    weights.symlink_to(weights.rename(tmp_path / "private"))
    with Server("--models", tmp_path / "models") as server:
        assert server.infer("net", ids=IDS).is_error(404, "not_found", "outside the model's folder")


@pytest.mark.thorough
def test_a_file_of_indices_may_change_while_it_is_read(tmp_path):
    count, stop = 1 << 21, threading.Event()
    np.save(tmp_path / "ids.npy", np.zeros(count, np.int64))
    models.save(tmp_path / "net.onnx", "g (int64[n] i) => (float[n] y) { y = Gather(w, i) }", {"w": WEIGHTS[0]})

    def flip():
        """Writes through a mapping leave the file's time as it is, so the server seldom sees them coming."""
        mapped = np.load(tmp_path / "ids.npy", "r+")
        while not stop.is_set():
            mapped[-1] ^= 1 << 40
            time.sleep(0.0005)

    x, values = np.ones((4, 1), np.float32), step("v", "cast", x="@ids", datatype="FP32")
    readers = [
        [step("r", "gather", x="$x", indices="@ids")],
        [step("r", "embedding_bag", x="$x", indices="@ids", offsets=[0])],
        [values, step("r", "segment_sum", data="$v", segment_ids="@ids", num_segments=2)],
        [step("r", "nonzero", x="@ids")],
        [model_step("r", "net", i="@ids")],
    ]
    with Server("--models", tmp_path) as server:
        (flipping := threading.Thread(target=flip)).start()
        try:
            for steps in readers * 25:
                reply = server.pipeline([*steps, step("s", "shape_of", x="$r")], {"out": "$s"}, x=x)
                assert reply.status in (200, 400, 409), (steps, reply.body)
        finally:
            stop.set()
            flipping.join()


def test_an_unloaded_model_stays_unloaded_until_its_files_change(tmp_path):
    with Server("--models", tmp_path, "--poll-seconds", 0.2) as server:
        models.scale(tmp_path / "net.onnx", 2)
        for action in ("load", "unload"):
            assert server.post(f"/v2/repository/models/net/{action}").status == 200
        models.scale(tmp_path / "later.onnx", 2)
        wait_until(lambda: server.get("/v2/models/later").status == 200)  # The folder has been polled since.
        assert server.get("/v2/models/net").is_error(404, "not_found", "unloaded")
        models.scale(tmp_path / "net.onnx", 3)
        wait_until(lambda: server.get("/v2/models/net").status == 200)
