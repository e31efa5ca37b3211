"""A table is held against a dict, through random verbs, restarts, kills, checkpoints and downloads."""

import http.client
import operator
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tests.support.server import Reply, Server
from tests.support.tables import Remote, as_dict

# The filler makes the log grow fast enough for checkpoints, and a download longer than the sockets' buffers.
COLUMNS = {"vector": ("FP16", [5]), "count": ("INT8", [2, 2]), "year": ("INT32", []), "filler": ("UINT8", [60_000])}
SCHEMA = {name: {"datatype": datatype, "shape": shape} for name, (datatype, shape) in COLUMNS.items()}
DTYPES = {"vector": np.float16, "count": np.int8, "year": np.int32, "filler": np.uint8}
OPERATORS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
OPERATORS |= {"in": lambda value, members: value in members, "not in": lambda value, members: value not in members}
LOST = (OSError, http.client.HTTPException)


def zeros():
    return {name: np.zeros(shape, DTYPES[name]) for name, (_, shape) in COLUMNS.items()}


class Model:
    """Values are small whole numbers, so that every sum is exact and many scores tie."""

    def __init__(self, seed, key_type):
        self.rng, self.rows, self.writes = np.random.default_rng(seed), {}, 0
        ends = np.iinfo(key_type)
        self.pool = np.array([ends.min, ends.max, ends.max - 1, *(n << 40 for n in range(1, 400))], key_type)

    def keys(self, *shape):
        return self.rng.choice(self.pool, shape)

    def random_write(self):
        rng, self.writes = self.rng, self.writes + 1
        verb, keys = rng.choice(["upsert", "upsert", "add", "delete"]), self.keys(rng.choice([0, 1, 7, 90]))
        names = [name for name in COLUMNS if verb != "delete" and rng.random() < 0.6]
        values = {
            name: rng.integers(-3, 4, (len(keys), *COLUMNS[name][1]), np.int8).astype(DTYPES[name]) for name in names
        }
        return str(verb), keys, values, {"Idempotency-Key": f"{self.pool.dtype} {self.writes}"}

    def apply(self, verb, keys, values, headers):
        for at, key in enumerate(keys.tolist()):
            row = self.rows.pop(key, None) or zeros()
            if verb != "delete":
                self.rows[key] = row | {name: each[at] + row[name] * (verb == "add") for name, each in values.items()}

    def check_download(self, outputs, rows):
        assert sorted(outputs["keys"].tolist()) == sorted(rows)
        for at, key in enumerate(outputs["keys"].tolist()):
            assert all(np.array_equal(outputs[f"columns.{name}"][at], rows[key][name]) for name in COLUMNS)

    def check_reads(self, table):
        rng, rows, keys = self.rng, self.rows, self.keys(3, 4)
        picked = [[rows.get(key) for key in line] for line in keys.tolist()]
        found = table.verb("lookup", keys=keys, missing="zero", columns="count,year").outputs
        assert found["found"].tolist() == [[row is not None for row in line] for line in picked]
        for name in ("count", "year"):
            assert np.array_equal(
                found[f"columns.{name}"], [[(row or zeros())[name] for row in line] for line in picked]
            )
        bags = table.verb("bag", keys=keys.ravel(), offsets=np.array([0, 4, 8]), column="count", missing="skip").out
        assert bags.tolist() == found["columns.count"].sum(1, np.int64).tolist()

        word, k, query = rng.choice(list(OPERATORS)), int(rng.choice([1, 5, 500])), rng.integers(-2, 3, 5)
        column = rng.choice(["key", "year"])
        members = (self.keys(150) if column == "key" else rng.integers(-2, 3, 2)).tolist()
        value, metric = members if "in" in word else members[0], rng.choice(["dot", "l2"])
        passing = [key for key, row in rows.items() if OPERATORS[word](key if column == "key" else row["year"], value)]
        vectors = {key: rows[key]["vector"].astype(float) for key in passing}
        costs = {key: ((each - query) ** 2).sum() if metric == "l2" else -each @ query for key, each in vectors.items()}
        best = sorted(passing, key=lambda key: (costs[key], key))[:k]
        settings = {
            "column": "vector",
            "k": k,
            "metric": metric,
            "filter": [[column, word, value]],
            "columns": ["year"],
        }
        hits = table.verb("search", queries=np.float32(query), **settings).outputs
        assert hits["keys"].tolist() == best
        assert hits["scores"].tolist() == [costs[key] * (1 if metric == "l2" else -1) for key in best]
        assert hits["columns.year"].tolist() == [rows[key]["year"] for key in best]


def send(table, verb, keys, values, headers):
    return table.verb(verb, values, headers, keys=keys).version


def write_during_a_download(table, model, count):
    """Begin a download, leave it unread while writes go on, and see that it has none of them."""
    connection, before = table.server.connect(), dict(model.rows)
    connection.request("GET", f"{table.path}/rows")
    response = connection.getresponse()
    for _ in range(count):
        send(table, *(write := model.random_write()))
        model.apply(*write)
        model.check_reads(table)
    model.check_download(Reply(response.status, response.headers, response.read()).outputs, before)
    connection.close()


@pytest.mark.parametrize("key_type", [np.int64, np.uint64])
def test_in_memory(server, name, key_type):
    table, model = Remote(server, name, SCHEMA, key_datatype=key_type.__name__), Model(1, key_type)
    for _ in range(4):
        write_during_a_download(table, model, 20)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (1, 2))])
def test_through_restarts_kills_and_checkpoints(tmp_path, seed):
    model, unsure, snapshots = Model(seed, np.int64), None, set()
    for life in range(5):
        with Server("--data", tmp_path) as server:
            table = Remote(server, "t", SCHEMA)
            if unsure is not None:  # It may have been made before the kill. Either way, it is now there once.
                send(table, *unsure)
                model.apply(*unsure)
            model.check_download(server.get(f"{table.path}/rows").outputs, model.rows)
            assert server.get(table.path).json["version"] == 1 + model.writes
            write_during_a_download(table, model, 25)
            unsure = None
            if life != 2:
                (killer := threading.Timer(model.rng.random() * 0.3, server.kill)).start()
                with suppress(*LOST):
                    while send(table, *(unsure := model.random_write())):
                        model.apply(*unsure)
                killer.join()
        snapshots |= {path.name for path in (tmp_path / "snapshots").iterdir()}
    assert len(snapshots) >= 4


def test_writers_that_share_commits_lose_nothing_and_readers_see_whole_writes(tmp_path):
    def write(caller):
        rng, versions = np.random.default_rng(caller), []
        for turn in range(30):
            keys, own = rng.permutation(6), np.array([100 + 30 * caller + turn])
            versions.append(table.verb("add", {"a": np.ones(6, int), "b": -np.ones(6, int)}, keys=keys).version)
            versions.append(table.verb("upsert", {"a": own, "b": -own}, keys=own).version)
            versions += [table.verb("delete", keys=own).version] if turn % 2 else []
        return versions

    with Server("--data", tmp_path) as server, ThreadPoolExecutor(8) as callers:
        table = Remote(server, "t", {name: {"datatype": "INT64"} for name in "ab"})
        writers = [callers.submit(write, caller) for caller in range(8)]
        while not all(writer.done() for writer in writers):
            rows = as_dict(server.get(f"{table.path}/rows").outputs)
            assert all(row["a"] == -row["b"] for row in rows.values())
            assert len({rows[key]["a"] for key in range(6) if key in rows}) <= 1
            time.sleep(0.01)
        assert sorted(version for writer in writers for version in writer.result()) == list(range(2, 602))
        server.kill()
    with Server("--data", tmp_path) as server:
        expected = dict.fromkeys(range(6), 240) | {key: key for key in range(100, 340, 2)}
        assert {key: row["a"] for key, row in Remote(server, "t").contents().items()} == expected
