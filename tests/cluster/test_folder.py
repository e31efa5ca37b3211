"""Starting and stopping shards, their folder's format, and a table that is larger than any of them."""

import shutil
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.cluster import Cluster, shards_of, wait_until_ready
from tests.support.server import run_cli, wait_until
from tests.support.tables import Remote, docs_table

FIXTURE = Path(__file__).with_name("format_1")


def refusal(cluster, *flags):
    done = cluster.run("serve", *cluster.flags(*flags))
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_stop_keeps_the_data_and_another_number_of_shards_is_refused(ray, tmp_path):
    with Cluster(ray, tmp_path / "shards") as cluster, cluster.front() as front:
        docs = docs_table(front, "docs")
        before = docs.contents()
        assert "has 2 shards, not 3. To change the number, save each table" in refusal(cluster, "--shards", 3)
        assert f"running on --shard-data {cluster.folder}" in refusal(cluster, "--shard-data", tmp_path / "other")
        assert cluster.stop().stdout == "stopped 2 shards\n"
        wait_until(lambda: [shard["state"] for shard in shards_of(front)] == ["stopped"] * 2)
        assert front.get(docs.path).is_error(503, "overloaded", "is stopped")
        assert "has 2 shards, not 1. To change the number, save each table" in refusal(cluster, "--shards", 1)
        with cluster.front():
            pass
        wait_until_ready(front)
        assert docs.contents() == before
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["cluster.json", "shard-0", "shard-1"]


def test_a_folder_of_format_1_opens(ray, tmp_path):
    """A lookup finds a key only on the shard that the hash names, so this holds the hash too."""
    with Cluster(ray, shutil.copytree(FIXTURE, tmp_path / "shards")) as cluster, cluster.front() as front:
        keys = np.array([-(2**63), -1, *range(20), 2**63 - 1])
        found = Remote(front, "docs").verb("lookup", keys=keys).outputs
        assert found["columns.year"].tolist() == list(range(2000, 2023))
        assert found["columns.vector"].tolist() == [[n, -n] for n in range(23)]


def test_a_shard_never_starts_empty_in_place_of_lost_data(ray, tmp_path):
    with Cluster(ray, shutil.copytree(FIXTURE, tmp_path / "shards")) as cluster:
        (cluster.folder / "cluster.json").rename(tmp_path / "record")
        assert "cluster.json is damaged or missing" in refusal(cluster)
        (tmp_path / "record").rename(cluster.folder / "cluster.json")
        (cluster.folder / "shard-1").rename(tmp_path / "aside")
        with cluster.front() as front:
            assert front.get("/v2/tables").is_error(503, "overloaded", "shard-1 is damaged or missing")
            (tmp_path / "aside").rename(cluster.folder / "shard-1")
            assert sum(shard["rows"] for shard in wait_until_ready(front)) == 23


def test_an_address_that_is_no_cluster_is_refused(ray, tmp_path):
    for address, words in [("local", "HOST:PORT"), ("ray://127.0.0.1:1", "HOST:PORT"), ("127.0.0.1:1", "cannot join")]:
        assert words in refusal(Cluster(ray, tmp_path), "--ray", address)


def is_idle(server):
    used = server.cpu_seconds()
    time.sleep(2)
    return server.cpu_seconds() < used + 0.1


def test_a_table_three_times_a_shards_memory_goes_through_a_small_front(ray, tmp_path):
    shard_bytes, front_bytes, rows, rng = 64 << 20, 48 << 20, 200_000, np.random.default_rng(0)
    vectors, keys = rng.standard_normal((rows, 256), np.float32), rng.permutation(rows)
    assert vectors.nbytes > 3 * shard_bytes
    save_file({"key": keys, "vector": vectors}, tmp_path / "in.safetensors")

    def move(command, file, server):
        done = run_cli(command, "big", tmp_path / file, "--table", "--url", server.url)
        assert done.returncode == 0, done.stderr

    with (
        Cluster(ray, tmp_path / "shards", 5, shard_bytes) as cluster,
        cluster.front("--max-memory-bytes", front_bytes) as front,
    ):
        wait_until(lambda: is_idle(front))  # It loads its kernels after it starts.
        idle = front.memory()
        move("put", "in.safetensors", front)
        best = np.argsort(-(vectors[:3] @ vectors.T))[:, :10]
        assert Remote(front, "big").found(vectors[:3]) == keys[best].tolist()
        move("get", "out.safetensors", front)
        assert front.memory("VmHWM") - idle < front_bytes
        assert front.get("/v2/tables/big/rows", {"Accept": "application/json"}).is_error(413, "too_large")
    loaded = load_file(tmp_path / "out.safetensors")
    assert np.array_equal(loaded["vector"][loaded["key"].argsort()], vectors[keys.argsort()])
