"""What a table takes of the budget, and its place in the data folder."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.documents import Documents
from tests.support.server import Server, run_cli
from tests.support.tables import DOCS, Remote

FORMAT_3 = Path(__file__).with_name("format_3")
BUDGET, WIDTH, BATCH = 64 << 20, 128, 500


def upsert_batch(table, number):
    keys = np.arange(number * BATCH, (number + 1) * BATCH)
    return table.verb("upsert", {"v": np.full((BATCH, WIDTH), number, np.float32)}, keys=keys)


@pytest.mark.parametrize("is_durable", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_small_upserts_fill_the_budget_and_deleted_rows_make_room(tmp_path, is_durable):
    flags = "--max-memory-bytes", BUDGET, *(["--data", tmp_path] * is_durable)
    with Server(*flags) as server:
        table = Remote(server, "t", {"v": {"datatype": "FP32", "shape": [WIDTH]}})
        full_at = next(number for number in itertools.count() if upsert_batch(table, number).status != 200)
        assert upsert_batch(table, full_at).is_error(413, "too_large", "--max-memory-bytes")
        assert server.get(table.path).json["rows"] == full_at * BATCH > 0.85 * BUDGET / (4 * WIDTH)
        for first in range(0, 10 * BATCH, BATCH):
            assert table.verb("delete", keys=np.arange(first, first + BATCH)).status == 200
        for key in range(0, 10 * BATCH, 50):  # So little is left that only a small body fits.
            assert (
                table.verb("upsert", {"v": np.ones((50, WIDTH), np.float32)}, keys=-np.arange(key, key + 50) - 1).status
                == 200
            )
        last = table.verb("lookup", keys=np.array([full_at * BATCH - 1, -1])).outputs["columns.v"]
        assert last[:, 0].tolist() == [full_at - 1, 1]
        if not is_durable:
            server.send("DELETE", table.path)
            server.wait_for("memory_used_bytes", 0)
            return
    with Server(*flags) as server:
        assert server.get(table.path).json["rows"] == full_at * BATCH
    done = run_cli("serve", "--port", 0, "--data", tmp_path, "--max-memory-bytes", BUDGET // 2)
    assert (done.returncode, "the stored table 't' does not fit" in done.stderr) == (1, True)


def test_text_fills_the_budget_and_a_deleted_tenant_makes_room():
    def upsert(tenant, number):
        records = [{"key": f"{tenant}/{number}/{at}", "text": f"{number} {at} " + "é" * 2000} for at in range(100)]
        return table.upsert(records)

    with Server("--max-memory-bytes", BUDGET) as server:
        table = Documents(server, "t", columns={"text": {"datatype": "BYTES"}}, key_datatype="BYTES")
        counts = []
        for tenant in "abc":
            counts.append(next(number for number in itertools.count() if upsert(tenant, number).status != 200))
            assert upsert(tenant, counts[-1]).is_error(413, "too_large", "--max-memory-bytes")
            deleted = table.verb("delete", filter=[["key", "starts with", tenant]]).json["parameters"]["deleted"]
            assert deleted == 100 * counts[-1]
            assert server.metrics()["memory_used_bytes",] < BUDGET // 32
        assert 0.75 * BUDGET < 100 * 4000 * min(counts) <= 100 * 4000 * max(counts) < BUDGET
        server.send("DELETE", table.path)
        server.wait_for("memory_used_bytes", 0)


def test_a_table_that_is_dropped_and_made_again_has_none_of_its_old_rows(tmp_path):
    with Server("--data", tmp_path) as server:
        Remote(server, "t", DOCS).verb("upsert", {"year": np.array([1])}, keys=np.array([1]))
        server.send("DELETE", "/v2/tables/t")
        Remote(server, "t", {"other": {"datatype": "BOOL"}}).verb("upsert", keys=np.array([2]))
        server.kill()
    with Server("--data", tmp_path) as server:
        assert Remote(server, "t").contents() == {2: {"other": False}}
    assert len(list((tmp_path / "snapshots").iterdir())) == 1


def test_a_folder_of_format_3_opens(tmp_path):
    """It was left by a kill. `docs` has a snapshot with rows, and every kind of write in its log."""
    folder = shutil.copytree(FORMAT_3, tmp_path / "copy")
    with Server("--data", folder / "data", "--models", folder / "models") as server:
        assert Remote(server, "docs").contents() == {
            -5: {"vector": [1.5, 2], "year": 0},
            7: {"vector": [0, 0], "year": 1999},
            2**63 - 1: {"vector": [5, 6.5], "year": 2003},
        }
        assert Remote(server, "seen").contents() == {2**64 - 1: {"flags": [[True], [False]]}}
        assert [table["name"] for table in server.get("/v2/tables").json["tables"]] == ["docs", "seen"]
        assert server.fetch("docs").tolist() == [1, 12]
        found = server.infer("recent", query=np.float32([1, 0]), since=np.int32([1900])).outputs
        assert {name: each.tolist() for name, each in found.items()} == {"keys": [2**63 - 1, 7], "years": [2003, 1999]}


def test_a_folder_of_format_4_opens(tmp_path):
    """It was left by a kill. Its snapshot has texts and nulls, and its log a delete, a new column and an index."""
    epoch = "1970-01-01T00:00:00.000000Z"
    blank = {"vector": [0, 0], "text": "", "tags": [], "seen": epoch, "stars": None, "due date": None}
    with Server("--data", shutil.copytree(FORMAT_3.with_name("format_4") / "data", tmp_path / "data")) as server:
        assert Documents(server, "docs").records() == [
            blank | {"key": "", "text": "Hello"},
            blank | {"key": "$new", "vector": [0, -1], "tags": ["z"], "due date": "1969-12-31T00:00:00.000000Z"},
            blank
            | {"key": "faq/é", "vector": [1, 2], "text": "Hello", "tags": ["a", "b,c"]}
            | {"seen": "2026-01-31T09:30:00.000000Z"},
        ]
        index = server.get("/v2/tables/docs").json["indexes"]["vector"]
        assert (index["metric"], index["recall"]) == ("l2", 0.9)


@pytest.mark.thorough
def test_a_damaged_snapshot_of_a_table_stops_the_start(tmp_path):
    folder = shutil.copytree(FORMAT_3 / "data", tmp_path / "data")
    path = max((folder / "snapshots").iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    done = run_cli("serve", "--port", 0, "--data", folder)
    assert (done.returncode, f"{path} is damaged" in done.stderr) == (1, True)
