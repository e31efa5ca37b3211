"""Tiny models run on the event loop, and any whose work a caller's values decide never do."""

import threading

import numpy as np
import pytest

from opserve._models import quick_runs
from opserve._models.onnx_model import OnnxModel
from tests.support import models
from tests.support.server import InProcess

ONE = np.ones(1, np.float32)


@pytest.fixture
def places(monkeypatch):
    """Where each run of a model has been. Every run counts as quick, however busy the machine is."""
    found = []
    run = OnnxModel.run

    def watched(*arguments):
        found.append("thread" if threading.current_thread().name.startswith("opserve-work") else "loop")
        return run(*arguments)

    monkeypatch.setattr(OnnxModel, "run", watched)
    monkeypatch.setattr(quick_runs, "QUICK_SECONDS", 100)
    monkeypatch.setattr(quick_runs, "_SLOW_SECONDS", 100)
    return found


def test_only_a_shape_that_has_proved_quick_runs_on_the_loop(tmp_path, places, monkeypatch):
    models.scale(tmp_path / "m.onnx", 2)
    with InProcess(models=tmp_path) as server:
        for size in (1, 1, 2, 1, 1 << 15, 1 << 15):
            assert server.infer("m", x=np.ones(size, np.float32)).outputs["y"].tolist() == [2] * size
        assert places == ["thread", "loop", "thread", "loop", "thread", "thread"]
        [statistics] = server.get("/v2/models/m/stats").json["model_stats"]
        assert statistics["execution_count"] == statistics["inference_stats"]["success"]["count"] == 6

        monkeypatch.setattr(quick_runs, "_SLOW_SECONDS", -1)
        server.infer("m", x=ONE)
        server.infer("m", x=ONE)
        assert places[6:] == ["loop", "thread"]


def test_loops_batches_and_limited_models_keep_their_queue(tmp_path, places):
    models.counter(tmp_path / "counter.onnx")
    for name, setting in (("batched", "max_batch_size"), ("limited", "max_concurrency")):
        models.scale(tmp_path / f"{name}.onnx", 2)
        models.settings(tmp_path / f"{name}.onnx", **{setting: 2})
    with InProcess(models=tmp_path) as server:
        for _ in range(2):
            assert server.infer("counter", x=ONE, steps=np.ones(1, np.int64)).outputs["y"] == 2
            assert server.infer("batched", x=ONE).outputs["y"] == server.infer("limited", x=ONE).outputs["y"] == 2
    assert places == ["thread"] * 6
