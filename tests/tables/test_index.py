"""An index only proposes rows. Its answers are held against NumPy's, across writes, filters and restarts."""

import sys

import numpy as np
import pytest

from opserve_client import Client, InvalidArgumentError, NotFoundError, OpserveError, UnsupportedError
from tests.support.server import InProcess, Server, wait_until
from tests.support.tables import Remote

ROWS = 20_000
WIDTH = 32
COLUMNS = {"vector": ("FP32", [WIDTH]), "group": ("INT32", [])}


def clustered(rng, count):
    centres = np.random.default_rng(7).standard_normal((200, WIDTH))
    return (centres[rng.integers(200, size=count)] + 0.5 * rng.standard_normal((count, WIDTH))).astype(np.float32)


class Indexed:
    """A table, and its rows by key. The key of row `n` is `n`, or its digits."""

    def __init__(self, client, name, metric="cosine", key_type=int):
        self.rng = np.random.default_rng(0)
        self.metric = metric
        self.key_type = key_type
        self.vectors = clustered(self.rng, ROWS)
        self.groups = self.rng.integers(100, size=ROWS)
        self.is_there = np.ones(ROWS, bool)
        self.table = client.create_table(name, COLUMNS, key_type)
        for rows in np.split(np.arange(ROWS), 4):
            self.replace(rows, self.vectors[rows])

    def keys(self, rows):
        return rows.astype(self.key_type)

    def replace(self, rows, vectors):
        self.vectors[rows] = vectors
        self.is_there[rows] = True
        self.table.upsert(self.keys(rows), {"vector": vectors, "group": self.groups[rows]})

    def delete(self, rows):
        self.is_there[rows] = False
        self.table.delete(self.keys(rows))

    def scores(self, queries):
        x = self.vectors.astype(float)
        products = queries @ x.T
        if self.metric == "l2":
            return (queries**2).sum(1)[:, None] - 2 * products + (x**2).sum(1)
        return products / np.outer(*(np.linalg.norm(each, axis=1) for each in (queries, x))) ** (
            self.metric == "cosine"
        )

    def recall(self, below=100, k=10):
        """Check that every hit exists, passes and has its exact score. Return the share of the best that were found."""
        queries = clustered(self.rng, 50)
        hits = self.table.search(queries, k=k, metric=self.metric, filter=[("group", "<", below)])
        rows = hits["keys"].astype(int)
        passes = self.is_there & (self.groups < below)
        scores = self.scores(queries.astype(float))
        assert rows.shape == (50, min(k, passes.sum()))
        assert passes[rows].all()
        assert all(len(set(line)) == len(line) for line in rows)
        np.testing.assert_allclose(hits["scores"], np.take_along_axis(scores, rows, 1), rtol=1e-4, atol=1e-4)
        best = np.where(passes, scores if self.metric == "l2" else -scores, np.inf).argsort(1)[:, : rows.shape[1]]
        return np.mean([np.isin(wanted, found).mean() for wanted, found in zip(best, rows, strict=True)])


def uses_index(server, name, **parameters):
    reply = Remote(server, name).verb("search", queries=clustered(np.random.default_rng(1), 1), **parameters)
    return "faiss" in reply.json["parameters"]["backend"]


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


@pytest.mark.parametrize(("metric", "key_type"), [("cosine", int), ("l2", str), ("dot", int)])
def test_recall_holds_across_filters_and_writes(server, client, name, metric, key_type):
    rows = Indexed(client, name, metric, key_type)
    described = rows.table.create_index("vector", metric=metric).indexes["vector"]
    assert (described["state"], described["rows"]) == ("ready", ROWS)
    assert 0.95 <= described["measured_recall"] <= 1
    assert uses_index(server, name, metric=metric)
    assert not uses_index(server, name, metric=metric, exact=True)
    assert min(rows.recall(), rows.recall(below=30), rows.recall(k=100)) >= 0.95
    assert rows.recall(below=1, k=500) == 1
    for _ in range(6):
        changed = rows.rng.permutation(ROWS)[:3000]
        rows.delete(changed[:1000])
        rows.replace(changed[1000:], clustered(rows.rng, 2000))
        assert rows.recall(below=60) >= 0.95
    rows.table.create_index("vector", metric=metric)
    assert uses_index(server, name, metric=metric)
    assert rows.recall() >= 0.95
    rows.table.drop_index("vector")
    assert not uses_index(server, name, metric=metric)


def test_an_index_that_is_ready_after_a_large_write_is_used(server, client, name):
    """These writes are too few to train the index again, but too many for a search to scan beside it."""
    rows = Indexed(client, name)
    rows.table.create_index("vector", metric="cosine")
    rows.delete(np.arange(6000))
    rows.replace(np.arange(6000, 8000), clustered(rows.rng, 2000))
    described = rows.table.create_index("vector", metric="cosine").indexes["vector"]
    assert (described["state"], described["rows"]) == ("ready", ROWS - 6000)
    assert uses_index(server, name, metric="cosine")


def test_a_write_is_found_by_the_next_search_while_the_index_is_built_and_after(client, name):
    rows = Indexed(client, name, "l2")
    rows.table.create_index("vector", metric="l2", wait=False)
    turns_after = 0
    while turns_after < 100:
        row, gone = rows.rng.permutation(ROWS)[:2]
        vector = 3 * rows.rng.standard_normal((1, WIDTH), np.float32)  # This is far from all that it was trained on.
        rows.replace(np.array([row]), vector)
        rows.delete(np.array([gone]))
        found = rows.table.search(np.vstack([vector, rows.vectors[gone]]), k=1, metric="l2")["keys"]
        assert (found[0, 0], found[1, 0] == gone) == (row, False)
        turns_after += client.table(name).indexes["vector"]["state"] == "ready"


def test_rows_and_queries_that_an_index_cannot_take_are_scored_exactly(client, name):
    rows = Indexed(client, name, "dot")
    odd = np.zeros((3, WIDTH), np.float32)
    odd[:2, 0] = 1e30, np.nan
    rows.replace(np.arange(3), odd)
    rows.table.create_index("vector")
    for query in (np.ones(WIDTH), np.zeros(WIDTH), np.full(WIDTH, np.nan)):
        found, exact = (rows.table.search(query, k=1, exact=is_exact) for is_exact in (False, True))
        np.testing.assert_equal(found, exact)


def test_an_index_survives_a_kill_and_a_damaged_one_is_built_again(tmp_path):
    with Server("--data", tmp_path) as server, Client(server.url) as client:
        rows = Indexed(client, "t")
        rows.table.create_index("vector", metric="cosine")
        rows.delete(np.arange(500))
        rows.replace(np.arange(400, 900), clustered(rows.rng, 500))
        server.kill()
    [file] = (tmp_path / "indexes").iterdir()
    for damage in (None, lambda: file.write_bytes(file.read_bytes()[:-999]), file.unlink):
        if damage:
            damage()
        written = file.exists() and file.stat().st_mtime_ns
        with Server("--data", tmp_path) as server, Client(server.url) as client:
            rows.table = client.table("t")
            assert rows.recall() >= 0.95
            wait_until(lambda: client.table("t").indexes["vector"]["state"] == "ready")
            assert uses_index(server, "t", metric="cosine")
            assert rows.recall() >= 0.95
            assert (file.stat().st_mtime_ns == written) == (damage is None)
            if damage == file.unlink:
                rows.table.drop()
                server.wait_for("memory_used_bytes", 0)
                wait_until(lambda: not file.exists())


def test_an_index_that_does_not_fit_the_budget_says_so_and_searches_stay_exact():
    with InProcess(max_memory_bytes=9 << 20) as server:
        rows = Indexed(server.client, "t")
        with pytest.raises(OpserveError, match="max-memory-bytes"):
            rows.table.create_index("vector", metric="cosine")
        assert rows.recall() == 1


def test_what_is_refused(client, name):
    table = client.create_table(name, COLUMNS)
    for arguments, words in ((["group"], "vectors"), (["vector", "cos"], "metric"), (["vector", "l2", 1.5], "recall")):
        with pytest.raises(InvalidArgumentError, match=words):
            table.create_index(*arguments)
    with pytest.raises(NotFoundError, match="no index"):
        table.drop_index("vector")


def test_without_faiss_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.delitem(sys.modules, "opserve._tables.index.faiss_index", raising=False)
    with InProcess() as server, pytest.raises(UnsupportedError, match="pip install faiss-cpu"):
        server.client.create_table("t", COLUMNS).create_index("vector")
