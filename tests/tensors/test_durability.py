"""The data folder: restarts, crashes, damage and a full disk."""

import http.client
import itertools
import random
import resource
import shutil
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.server import OPSERVE, Server, binary_request, run_cli

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
LOST = (OSError, http.client.HTTPException)


def add(server, name, index, updates, key=None):
    body, headers = binary_request({"index": np.array(index), "updates": updates}, {"x": f"@{name}"})
    return server.post("/v2/ops/scatter_nd_add_", body, headers | ({"Idempotency-Key": key} if key else {}))


def contents(server):
    listed = server.get("/v2/tensors").json["tensors"]
    return [(metadata, server.fetch(metadata["name"]).tobytes()) for metadata in listed]


def test_everything_is_the_same_after_a_kill(tmp_path):
    rng = np.random.default_rng(0)
    with Server("--data", tmp_path / "new" / "data") as server:
        for name, dtype in {"a": bfloat16, "A": np.complex64, "b": np.int8, "c": np.float32}.items():
            server.put(name, rng.normal(size=(7, 3, 2)).astype(dtype))
            for index in ([[1], [-6], [2]], [[0, 2, 1]], np.zeros((2, 0), int), np.zeros((0, 1), int)):
                shape = (len(index), *(7, 3, 2)[np.shape(index)[1] :])
                assert add(server, name, index, (rng.normal(size=shape) * 9).astype(dtype)).status == 200
        server.op("less_", x="@c", y=0)
        server.op("scatter_nd_update_", x="@c", index=np.array([0, 0, 0]), updates=True)
        server.put("scalar", np.array(1.5))
        server.put("empty", np.zeros((2, 0)))
        assert add(server, "empty", [[1]], np.zeros((1, 0))).status == 200
        server.op("full", shape=[3_000_000], value=0.0, out="@parts")
        add(server, "parts", np.arange(600_000)[:, None] * 5, rng.random(600_000))
        deleted_at = server.delete("b").version
        earlier_reply = add(server, "scalar", np.zeros(0, int), np.array(1.0), key="k")
        before = contents(server)
        server.kill()
    with Server("--data", tmp_path / "new" / "data") as server:
        assert add(server, "scalar", np.zeros(0, int), np.array(1.0), key="k").body == earlier_reply.body
        assert contents(server) == before
        assert server.put("b", np.zeros(1)).version > deleted_at


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_a_folder_of_each_format_opens(tmp_path, fixture):
    """Both hold the same tensors. That of format 2 was left by a kill, with its writes still in the WAL."""
    shutil.copytree(fixture, tmp_path / "data")
    with Server("--data", tmp_path / "data") as server:
        listed = server.get("/v2/tensors").json["tensors"]
        assert [tuple(metadata.values()) for metadata in listed] == [
            ("flags", "BOOL", [], 1),
            ("halves", "BF16", [2], 2),
            ("table", "FP32", [3, 2], 3),
        ]
        assert server.fetch("table").tolist() == [[10, 21], [2, 3], [4, -1]]
        assert server.fetch("halves").tolist() == [1.5, 0.25]
        assert server.fetch("flags")
        assert server.put("gone", np.zeros(1)).version == 3
        assert add(server, "table", [[1]], np.float32([[1, 1]])).version == 4
        before = contents(server)
        server.kill()
    assert (tmp_path / "data/FORMAT").read_text() == "4\n"
    with Server("--data", tmp_path / "data") as server:
        assert contents(server) == before


def test_a_migration_that_was_cut_off_is_finished(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "data")
    (folder / "FORMAT").write_text("2\n")
    with Server("--data", folder) as server:
        assert add(server, "table", [[1]], np.float32([[1, 1]])).version == 4
        assert server.fetch("table").tolist() == [[10, 21], [3, 4], [4, -1]]
        assert (folder / "catalogue.sqlite-wal").exists()
        assert not list(folder.glob("*-shm"))  # A network file system has no shared memory.


def test_a_start_that_fails_migrates_nothing(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "data")
    assert run_cli("serve", "--port", 0, "--data", folder, "--max-memory-bytes", 10).returncode == 1
    for file in ("FORMAT", "catalogue.sqlite"):
        assert (folder / file).read_bytes() == (FORMAT_1 / file).read_bytes()


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_write_that_sqlite_would_drop_in_silence_stops_the_start(tmp_path, damage):
    folder = shutil.copytree(FORMAT_2, tmp_path / "data")
    wal = folder / "catalogue.sqlite-wal"
    wal.write_bytes(damage(wal.read_bytes()))
    done = run_cli("serve", "--port", 0, "--data", folder)
    assert (done.returncode, str(wal) in done.stderr, "version 3 of 'table'" in done.stderr) == (1, True, True)


class Ledger:
    """Write n adds 1 to cell n of `seen`, and to a column of it that spans the table: a torn write breaks their sum."""

    ROWS, WIDTH = 4096, 512

    def __init__(self, marks):
        self.MARKS, self._numbers = np.arange(0, self.ROWS, self.ROWS // marks), itertools.count()
        self.acknowledged, self.unsure = set(), set()

    def write(self, server, number):
        self.unsure.add(number)
        updates = np.zeros((1 + len(self.MARKS), self.WIDTH), np.int32)
        updates[0, 1 + number // self.ROWS] = updates[1:, 0] = 1
        index = np.append(number % self.ROWS, self.MARKS)[:, None]
        assert add(server, "seen", index, updates, key=str(number)).status == 200
        self.acknowledged.add(number)
        self.unsure.remove(number)

    def keep_writing(self, server):
        with suppress(*LOST):
            while True:
                self.write(server, next(self._numbers))

    def read(self, server):
        due = set(self.acknowledged)
        reply = server.get("/v2/tensors/seen")
        cells = reply.out[:, 1:].T.ravel()
        present = set(np.flatnonzero(cells).tolist())
        assert cells.max() <= 1
        assert due <= present
        assert set(reply.out[self.MARKS, 0].tolist()) == {len(present)}
        assert reply.headers["Opserve-Versions"] == f"seen:{1 + len(present)}"
        return present

    def keep_reading(self, server):
        with suppress(*LOST):
            while True:
                self.read(server)


def keep_replacing(server, acknowledged):
    with suppress(*LOST):
        while True:
            assert server.put("whole", np.full(1000, acknowledged[-1] + 1)).status == 200
            acknowledged.append(acknowledged[-1] + 1)


def half_written_checkpoints(snapshots):
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size > 1 << 20 for path in snapshots.iterdir()) - 1
    return 0


@pytest.mark.thorough
@pytest.mark.parametrize(("writers", "marks"), [(3, 256), (16, 32)], ids=["large writes", "group commit"])
def test_no_acknowledged_write_is_lost_to_sigkill(tmp_path, writers, marks):
    ledger, replaced, chance, killed_in_checkpoints = Ledger(marks), [0], random.Random(0), 0
    with Server("--data", tmp_path) as server:
        server.op("full", shape=[Ledger.ROWS, Ledger.WIDTH], value=0, datatype="INT32", out="@seen")
        server.put("whole", np.full(1000, 0))
    for kill in range(24):
        with Server("--data", tmp_path) as server, ThreadPoolExecutor(writers + 2) as threads:
            assert ledger.read(server) <= ledger.acknowledged | ledger.unsure
            for number in list(ledger.unsure):
                ledger.write(server, number)
            assert ledger.read(server) == ledger.acknowledged
            assert np.unique(server.fetch("whole")).tolist() in ([replaced[-1]], [replaced[-1] + 1])
            ledger.write(server, next(ledger._numbers))  # The kernels are loaded before the clock starts.
            work = [threads.submit(task, server) for task in (*[ledger.keep_writing] * writers, ledger.keep_reading)]
            work.append(threads.submit(keep_replacing, server, replaced))
            time.sleep(chance.uniform(0.05, 0.4))
            deadline = time.monotonic() + 20
            while kill % 2 and half_written_checkpoints(tmp_path / "snapshots") < 1 and time.monotonic() < deadline:
                time.sleep(0.0005)
            server.kill()
            killed_in_checkpoints += half_written_checkpoints(tmp_path / "snapshots") > 0
            for each in work:
                each.result()
    with Server("--data", tmp_path) as server:
        assert ledger.acknowledged <= ledger.read(server)
    assert killed_in_checkpoints >= 3
    assert len(ledger.acknowledged) > 100


@pytest.mark.thorough
def test_checkpoints_bound_the_folder(tmp_path):
    index, ones = np.arange(256)[:, None], np.ones((256, 1024), np.float32)
    with Server("--data", tmp_path) as server:
        server.put("t", ones * 0)
        for _ in range(200):
            add(server, "t", index, ones)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 40 << 20  # The log alone would be 200 MiB.
    with Server("--data", tmp_path) as server:
        assert (server.fetch("t") == 200).all()


@pytest.mark.thorough
def test_writers_that_outrun_the_checkpoint_wait_for_it(tmp_path):
    def folder_bytes():
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in tmp_path.rglob("*"))
        return 0

    def write(number):
        assert add(server, "t", np.arange(2048)[:, None] + number % 8 * 2048, np.ones((2048, 1024), "f4")).status == 200

    sizes = []
    with Server("--data", tmp_path) as server, ThreadPoolExecutor(4) as writers:
        server.op("full", shape=[16384, 1024], value=0, datatype="FP32", out="@t")
        writes = [writers.submit(write, number) for number in range(64)]
        while not all(each.done() for each in writes):
            sizes.append(folder_bytes())
            time.sleep(0.002)
        assert [each.exception() for each in writes] == [None] * 64
        assert server.op("min", x="@t").out == server.op("max", x="@t").out == 8
    assert 2 << 26 < max(sizes) < 3.1 * (1 << 26)  # The rest is SQLite's journal, and the reserve.


@pytest.mark.thorough
def test_a_checkpoint_finishes_with_no_memory_to_spare(tmp_path):
    index, ones = np.arange(0, 8192, 32)[:, None], np.ones((256, 1024), np.float32)

    def add_when_there_is_room(n):
        while (status := add(server, "t", index + n % 32, ones).status) == 503:
            time.sleep(0.01)
        return status

    # The tensor has 32 MiB, and one write needs 3.
    with Server("--data", tmp_path, "--max-memory-bytes", 36 << 20) as server, ThreadPoolExecutor(4) as threads:
        server.op("full", shape=[8192, 1024], value=0, datatype="FP32", out="@t")
        [first] = (tmp_path / "snapshots").iterdir()
        assert set(threads.map(add_when_there_is_room, range(96))) == {200}
        deadline = time.monotonic() + 60
        while first.exists():
            assert time.monotonic() < deadline, "no checkpoint finished"
            time.sleep(0.05)
    with Server("--data", tmp_path) as server:
        assert (server.fetch("t") == 3).all()


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def sql(statement):
    def run(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return run


@pytest.mark.parametrize(
    ("pattern", "damage", "words"),
    [
        ("FORMAT", lambda path: path.write_text("5\n"), "format 5"),
        ("FORMAT", lambda path: path.write_text("?"), "no format version"),
        ("FORMAT", Path.unlink, "there are snapshots"),
        ("snapshots/*", flip_last_byte, "checksum"),
        ("snapshots/*", lambda path: path.write_bytes(path.read_bytes()[:-1]), "wrong length"),
        ("snapshots/*", Path.unlink, "No such file"),
        ("catalogue.sqlite", Path.unlink, "unable to open"),
        ("catalogue.sqlite", lambda path: path.write_bytes(b""), "no such table"),
        ("catalogue.sqlite", lambda path: path.write_bytes(path.read_bytes()[:-20_000]), "malformed"),
        ("catalogue.sqlite", sql("DELETE FROM updates WHERE version = 3"), "version 3 of 'table'"),
        ("catalogue.sqlite", sql("UPDATE updates SET contents = zeroblob(length(contents))"), "checksum"),
    ],
)
@pytest.mark.thorough
def test_damage_stops_the_start_and_is_named(tmp_path, pattern, damage, words):
    folder = shutil.copytree(FORMAT_1, tmp_path / "data")
    damage(path := next(folder.glob(pattern)))
    snapshots = sorted(folder.glob("snapshots/*"))
    done = run_cli("serve", "--port", 0, "--data", folder)
    assert (done.returncode, str(path) in done.stderr, words in done.stderr) == (1, True, True), done.stderr
    assert sorted(folder.glob("snapshots/*")) == snapshots


@pytest.mark.thorough
def test_a_folder_serves_one_server_within_its_budget(tmp_path):
    with Server("--data", tmp_path) as server:
        server.put("t", np.zeros(1000))
        assert "another server" in run_cli("serve", "--port", 0, "--data", tmp_path).stderr
    assert "'t' needs 8000 bytes" in run_cli("serve", "--port", 0, "--data", tmp_path, "--max-memory-bytes", 100).stderr


def fill_with_writes(server):
    """Update until the disk refuses, and check that the refusal changed nothing."""
    index, ones = np.arange(100)[:, None], np.ones((100, 1000), np.float32)
    for applied in range(100):
        if (reply := add(server, "t", index, ones)).status != 200:
            assert reply.is_error(507, "storage_full")
            assert server.get("/v2/tensors/t/metadata").json["version"] == 1 + applied
            assert (server.fetch("t") == applied).all()
            return applied
    raise AssertionError("the disk never filled")


@pytest.mark.thorough
def test_a_full_disk(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    with Server("--data", tmp_path / "data", command=[*mounted, *OPSERVE]) as server:
        disk = Path(f"/proc/{server.process.pid}/root{tmp_path}")
        server.put("t", np.zeros((100, 1000), np.float32))
        server.put("spare", np.zeros(150_000))
        applied = fill_with_writes(server)
        with suppress(OSError):
            (disk / "filler").write_bytes(bytes(4 << 20))
        assert server.put("t", np.ones(10_000)).is_error(507, "storage_full")
        assert server.op("sum", x="@t").out == applied * 100_000
        assert server.delete("spare", {"Idempotency-Key": "k"}).status == 200
        assert add(server, "t", [[0]], np.zeros((1, 1000), np.float32)).status == 200
        before = contents(server)
        copy = shutil.copytree(disk / "data", tmp_path / "copy")
    with Server("--data", copy) as server:
        assert contents(server) == before


@pytest.mark.thorough
def test_a_limit_on_file_size_acts_as_a_full_disk(tmp_path):
    with Server("--data", tmp_path) as server:
        server.put("t", np.zeros((100, 1000), np.float32))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
        applied = fill_with_writes(server)
        assert server.put("big", np.zeros(1 << 20)).is_error(507, "storage_full")
        server.kill()
    with Server("--data", tmp_path) as server:
        assert (server.fetch("t") == applied).all()
        assert len(list(tmp_path.glob("snapshots/*"))) == 1
