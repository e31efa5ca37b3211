"""On a new install, ready means that what is loaded answers without waiting for the compiler."""

import os

import numpy as np
import pytest

from tests.support import hub_folders
from tests.support.server import Server, run_cli, wait_until
from tests.support.tables import Remote, docs_table

pytestmark = pytest.mark.thorough


def compiles(server):
    return server.log.count("compiling the loop")


def settled_compiles(server):
    """Count them once the log has caught up with the requests so far."""
    marks = server.log.count("/mark")
    server.get("/mark")
    wait_until(lambda: server.log.count("/mark") > marks)
    return compiles(server)


def embed(server):
    for text in ("cat", ["the cat sat"] * 3, ["dog " * 40] * 20):
        assert server.post("/v1/embeddings", {"model": "mean", "input": text}).status == 200


@pytest.fixture
def folder(tmp_path):
    done = run_cli("import", hub_folders.encoder(tmp_path / "mean"), "--models", tmp_path / "models")
    assert done.returncode == 0, done.stderr
    return tmp_path / "models"


def test_saved_pipelines_and_stored_tables_are_compiled_before_ready(tmp_path, folder):
    with Server("--data", tmp_path / "data") as server:
        docs_table(server, "docs")
    with Server("--models", folder, "--data", tmp_path / "data", env={"NUMBA_CACHE_DIR": str(tmp_path)}) as server:
        at_ready, table = compiles(server), Remote(server, "docs")
        assert at_ready == server.log.count("compiled the loop") > 0
        embed(server)
        assert table.found([1, 0], k=2, filter=[["year", ">=", 2020], ["year", "<", 2024]], columns="year") == [41, 20]
        assert (
            table.verb("upsert", {"vector": np.ones((1, 2)), "year": np.array([7])}, keys=np.array([1])).status == 200
        )
        assert settled_compiles(server) == at_ready
        assert server.get("/v2/models/mean.model/stats").json["model_stats"][0]["inference_count"] == 24


def test_a_new_tables_loops_are_compiled_unasked(tmp_path):
    with Server(env={"NUMBA_CACHE_DIR": str(tmp_path)}) as server:
        Remote(server, "t", {"v": {"datatype": "FP16", "shape": [4]}})
        wait_until(lambda: "compiled the loop nearest_loops.scan_loop" in server.log)
        priorities = {os.getpriority(os.PRIO_PROCESS, child) for child in server.children()}
        assert priorities == {os.getpriority(os.PRIO_PROCESS, 0), 19}


def test_warm_compiles_what_a_folder_needs(tmp_path, folder):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert "mean, version 1" in run_cli("warm", "--models", folder, env=os.environ | cache).stdout
    with Server("--models", folder, env=cache) as server:
        embed(server)
        assert settled_compiles(server) == 0
