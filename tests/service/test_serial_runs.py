"""Under a backlog, a padded model gives each core a run of its own."""

import threading

import numpy as np
import pytest

from opserve._models.onnx_model import OnnxModel
from opserve_client import InvalidArgumentError
from opserve_kernels._machine import usable_cores
from tests.service.test_batching import ENCODER, TABLE
from tests.support import models
from tests.support.server import InProcess

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")
LENGTHS = np.array([200, 3, 100, 198, 4, 101] * 2)
MASK = (np.arange(200) < LENGTHS[:, None]).astype(np.float32)
IDS = np.where(MASK, np.random.default_rng(0).integers(7, size=MASK.shape), 7)


def serve(folder, **settings):
    models.save(folder / "m.onnx", ENCODER, {"table": TABLE, "last": np.array([2]), "middle": np.array([1])})
    models.settings(folder / "m.onnx", max_batch_size=64, pad={"ids": 7, "mask": 0}, **settings)
    return InProcess(models=folder, threads=2)


def pooled(server, ids, mask):
    return server.client.infer("m", {"ids": ids, "mask": mask}, outputs=["pooled"])["pooled"]


@pytest.fixture
def runs(monkeypatch):
    """Whether each run was serial. The first two that are wait for each other, so they must be side by side."""
    found = []
    run = OnnxModel.run
    meeting = threading.Barrier(2, timeout=60)
    places = threading.Semaphore(2)

    def watched(*arguments):
        found.append(arguments[-1])
        if arguments[-1] and places.acquire(blocking=False):
            meeting.wait()
        return run(*arguments)

    monkeypatch.setattr(OnnxModel, "run", watched)
    return found


def test_parts_run_side_by_side_and_a_lone_run_takes_all_cores(tmp_path, runs):
    ids = np.tile(IDS, (3, 1))
    mask = np.tile(MASK, (3, 1))
    with serve(tmp_path) as server:
        np.testing.assert_array_equal(pooled(server, ids, mask), (TABLE[ids] * mask[..., None]).sum(1))
        assert runs.count(True) >= 2
        runs.clear()
        np.testing.assert_array_equal(pooled(server, ids[:1], mask[:1]), TABLE[ids[:1]].sum(1))
        assert runs == [False]


@pytest.mark.parametrize("settings", [{"threads": 2}, {"max_concurrency": 1}])
def test_a_model_with_its_own_limits_keeps_them(tmp_path, runs, settings):
    with serve(tmp_path, **settings) as server:
        pooled(server, IDS, MASK)
    assert set(runs) == {False}


@pytest.mark.parametrize("row", range(3))
def test_a_part_that_fails_leaves_nothing_queued_or_held(tmp_path, row):
    ids = np.tile(IDS, (9, 1))
    ids[row, 0] = 99
    with serve(tmp_path) as server:
        body = {"ids": ids, "mask": np.tile(MASK, (9, 1))}
        with pytest.raises(InvalidArgumentError, match="99"):
            server.client.infer("m", body, outputs=["pooled"])
        metrics = server.metrics()
        assert (metrics["requests_queued",], metrics["memory_request_bytes",]) == (0, 0)
        np.testing.assert_array_equal(pooled(server, IDS, MASK), (TABLE[IDS] * MASK[..., None]).sum(1))
