"""A cluster gives the answers of one server, and says plainly what it does not offer."""

import hashlib
import json
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.grpc as triton
from ml_dtypes import bfloat16

from opserve_client import Client
from tests.fuzzing.http_inputs import table_verb
from tests.support.cluster import home_of, keys_of, shards_of
from tests.support.documents import Documents
from tests.support.server import Caller, Server, datatype
from tests.support.tables import DOCS, Remote, docs_table
from tests.support.traces import TRACE_ID, TRACEPARENT, Collector
from tests.tables import test_index
from tools.generate import ROOT

ONE = np.array([1])


@pytest.fixture(scope="module")
def alone():
    with Server() as running:
        yield running


@pytest.fixture(scope="module")
def other_front(cluster, server):
    with cluster.front(
        "--api-key", "writer", "--read-key", "reader", headers={"Authorization": "Bearer writer"}
    ) as front:
        yield front


def twins(servers, name, keys, values):
    tables = [Remote(each, name, {"v": {"datatype": datatype(values), "shape": values.shape[1:]}}) for each in servers]
    for table in tables:
        assert table.verb("upsert", {"v": values}, keys=keys).status == 200
    return tables


def assert_agree(tables, verb, **arguments):
    ours, theirs = (table.verb(verb, **arguments) for table in tables)
    if theirs.status != 200:
        assert (ours.status, ours.json) == (theirs.status, theirs.json)
        return
    assert list(ours.outputs) == list(theirs.outputs)
    for output, expected in theirs.outputs.items():
        found = ours.outputs[output]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        wide = float if found.dtype == bfloat16 else found.dtype
        np.testing.assert_array_equal(found.astype(wide), expected.astype(wide), f"{output} of {arguments}")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, np.int8, np.int64, np.uint64, np.complex64])
def test_bags(server, alone, name, dtype):
    """Sums are exact in FP32, but not in 16 bits. Those of 64-bit integers wrap."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (60, 2, 2), dtype)
    else:
        values = rng.integers(-2000, 2000, (60, 2, 2)).astype(dtype)
        values[:3, 0, 0] = np.array([np.nan, np.inf, -np.inf]).astype(dtype)
    tables = twins([server, alone], name, np.arange(60), values)
    for mode in ("sum", "mean", "min", "max"):
        for shape, offsets in [((40,), [0, 1, 1, 5, 30, 40]), ((9, 3), [0, 4, 4]), ((7, 4), None), ((0,), [0, 0])]:
            for most, missing in ((60, "error"), (120, "skip"), (120, "error")):
                keys = rng.integers(most, size=shape)
                assert_agree(tables, "bag", keys=keys, offsets=offsets, mode=mode, missing=missing)
    keys = rng.integers(70, size=(5, 6))
    assert_agree(tables, "bag", keys=keys, weights=rng.integers(-3, 4, keys.shape), missing="skip")
    for keys, offsets in [
        (np.zeros((3, 0), int), None),
        (np.zeros(0, int), []),
        (ONE, []),
        (ONE, [0, 2]),
        (ONE[0], [0]),
    ]:
        assert_agree(tables, "bag", keys=np.asarray(keys), offsets=offsets)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_searches_and_lookups(server, alone, name, dtype):
    """Many rows tie. The bytes give whole scores that differ by less than FP32 can tell."""
    rng = np.random.default_rng(1)
    values, queries = (rng.integers(2, size=(count, 2000)).astype(dtype) for count in (300, 4))
    values[:, 4:], queries[:, 4:] = (255, 255) if dtype == np.uint8 else (0, 0)
    if dtype == np.float32:
        values[:5, 0], queries[0, 1] = [np.nan, np.nan, np.inf, -np.inf, -0.0], np.nan
    keys = rng.integers(-(2**63), 2**63, 300)
    tables = twins([server, alone], name, keys, values)
    for metric in ("dot", "cosine", "l2"):
        for k in (0, 1, 40, 1000):
            for asked in (queries, queries[1], queries[:0]):
                assert_agree(tables, "search", queries=asked, k=k, metric=metric, columns="v" * (k == 40))
    for shape in ((), (0,), (50,), (2, 3, 4)):
        for missing in ("error", "zero"):
            assert_agree(tables, "lookup", keys=np.asarray(rng.choice([*keys[:9], 1], shape)), missing=missing)


def test_mangled_requests_fare_as_on_one_server(server, alone):
    tables = [docs_table(each, "fuzzed") for each in (server, alone)]
    for seed in range(3000):
        path, body, _ = table_verb(random.Random(seed))
        path, body = path.replace("/docs/", "/fuzzed/"), body.replace(b'"docs"', b'"fuzzed"')
        ours = server.post(path, body, key := {"Idempotency-Key": f"fuzz {seed}"})
        if "take no if_version" in ours.json.get("error", ""):
            continue
        theirs = alone.post(path, body, key)
        assert ours.status == theirs.status, (body, ours.body, theirs.body)
        if "version" not in ours.json.get("parameters", {}):  # A write's output is its version, which differs.
            assert ours.json.get("outputs") == theirs.json.get("outputs"), body
    np.testing.assert_equal(*(table.contents() for table in tables))


def test_the_example_of_the_tables_page_runs_unchanged(server):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/tables.md").read_text(), re.DOTALL | re.MULTILINE)
    code = "".join(blocks).replace(":8000", f":{server.port}")
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == re.findall("# -> (.*)", code)


def test_a_table_is_made_described_and_dropped_through_any_front(server, other_front, name):
    docs = docs_table(server, name)
    described = server.get(docs.path).json
    assert (described["rows"], described["columns"]) == (5, DOCS)
    assert other_front.send("PUT", docs.path, {"columns": dict(reversed(DOCS.items()))}).json == described
    assert described in other_front.get("/v2/tables").json["tables"]
    assert other_front.send("PUT", docs.path, {"columns": {}}).is_error(409, "conflict", "a column 'vector'")
    assert Remote(other_front, name).verb("delete", keys=np.array([10])).version == described["version"] + 1
    assert docs.verb("delete", keys=ONE[:0]).version == described["version"] + 2
    assert other_front.send("DELETE", docs.path).status == 200
    for reply in (docs.verb("upsert", keys=ONE), server.get(f"{docs.path}/rows"), server.send("DELETE", docs.path)):
        assert reply.is_error(404, "not_found", f"no table {name!r}")


def test_a_front_notices_that_a_name_has_another_schema_now(server, other_front, name):
    table, value = docs_table(server, name), np.array([2**24 + 1])
    for column, kind in [("year", "FP32"), ("year", "INT64"), ("month", "INT32")]:
        other_front.send("DELETE", table.path)
        Remote(other_front, name, {column: {"datatype": kind}})
        assert table.verb("upsert", {column: np.float64(value)}, keys=ONE).status == 200
        assert table.contents() == {1: {column: 2**24 + (kind != "FP32")}}


def test_what_a_cluster_refuses(server, other_front, name):
    docs, keys = docs_table(server, name), np.arange(20)
    before = docs.contents()
    assert docs.verb("add", {"year": 1}, keys=keys).is_invalid("Idempotency-Key")
    assert docs.verb("delete", keys=keys, if_version=1).is_error(400, "unsupported", "if_version")
    assert server.send("DELETE", f"{docs.path}?if_version=1").is_error(400, "unsupported", "if_version")
    assert docs.verb("upsert", {"year": keys << 27}, keys=keys).is_invalid("columns.year[16]")
    reader = {"Authorization": "Bearer reader"}
    assert Remote(other_front, name).verb("delete", headers=reader, keys=keys).is_error(403, "forbidden")
    assert docs.contents() == before


def test_a_shard_takes_only_its_own_key_and_epoch(server, other_front):
    for shard in shards_of(server):
        direct = Caller()
        direct.host = shard["host"]
        direct.port = shard["port"]
        direct._headers = {"opserve-epoch": str(shard["epoch"])}
        for headers in ({}, {"Authorization": "Bearer writer"}):
            assert direct.get("/v2/tables", headers).is_error(401, "unauthenticated")
        assert direct.get("/v2/health/live").status == 200
        assert direct.get("/v2/health/live", {"opserve-epoch": "99"}).is_error(503, "overloaded", "epoch")


def test_a_pipeline_that_reads_what_it_writes_is_not_run_again_by_a_retry(server, other_front, name):
    docs = docs_table(server, name)
    steps = [
        {"name": "best", "table": name, "op": "search", "args": {"queries": [1, 0], "k": 2}},
        {"name": "gone", "table": name, "op": "delete", "args": {"keys": "$best.keys"}},
    ]
    for front in (server, other_front, server):
        assert front.pipeline(steps, {"keys": "$best.keys"}, None, {"Idempotency-Key": name}).outputs[
            "keys"
        ].tolist() == [50, 40]
    assert sorted(docs.contents()) == [10, 20, 41]
    assert server.pipeline(steps, None, None, {"Idempotency-Key": name}).is_error(409, "conflict", name)


def test_grpc_and_stored_results(server, name):
    docs = docs_table(server, name)
    with triton.InferenceServerClient(server.grpc_address) as client:
        queries = triton.InferInput("queries", [1, 2], "FP32").set_data_from_numpy(np.float32([[1, 0]]))
        found = client.infer(f"_tables.{name}.search", [queries], parameters={"k": 2})
        assert found.as_numpy("keys").tolist() == [[50, 40]]
    steps = [
        {"name": "rows", "table": name, "op": "lookup", "args": {"keys": [10, 20]}},
        {"name": "kept", "op": "abs", "args": {"x": "$rows.columns.vector", "out": f"@{name}"}},
    ]
    assert server.pipeline(steps).status == 200
    assert server.fetch(name).tolist() == [[1, 0], [2, 1]]
    assert sorted(
        json.loads(server.get(f"{docs.path}/rows", {"Accept": "application/json"}).body)["outputs"][0]["data"]
    ) == [10, 20, 40, 41, 50]


def test_keys_lie_where_the_hash_says_and_the_metrics_go_by_shard(server, name):
    table, keys = Remote(server, name, {}), [*keys_of(1, 3, 7), -1, 2**63 - 1]
    before, metrics = shards_of(server), server.metrics()
    assert table.verb("upsert", keys=np.array(keys)).status == 200
    after, later = shards_of(server), server.metrics()
    assert len({shard["node"] for shard in after}) == 2
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        assert new["rows"] - old["rows"] == [home_of(key, 3) for key in keys].count(number)
        assert (later["shard_rows", str(number)], later["shard_ready", str(number)]) == (new["rows"], 1)
    assert later["shard_sent_bytes_total", "1"] > metrics["shard_sent_bytes_total", "1"] + 7 * 8


def test_watching_a_cluster_does_not_count_as_its_traffic(server):
    def traffic():
        counted = "shard_(sent_bytes|received_bytes|request_seconds)"
        return {key: value for key, value in server.metrics().items() if re.match(counted, key[0])}

    before = traffic()
    assert ("shard_sent_bytes_total", "0") in before
    shards_of(server)
    assert traffic() == before


def test_the_bytes_of_a_search_do_not_grow_with_the_table(server, name):
    def moved():
        return sum(value for (metric, *_), value in server.metrics().items() if re.match("shard_.*bytes_total", metric))

    table, rng, costs = Remote(server, name, DOCS), np.random.default_rng(0), []
    for rows in (300, 300_000):
        assert table.verb("upsert", {"vector": rng.random((rows, 2))}, keys=np.arange(rows)).status == 200
        before = moved()
        assert len(table.found([1, 0], filter=[["year", "==", 0]])) == 10
        costs.append(moved() - before)
    assert abs(costs[1] - costs[0]) < 100 < costs[0]  # Some numbers in the headers have more digits.


def test_text_keys_are_spread_by_the_documented_hash(server, name):
    keys = [f"é/{number}" for number in range(90)]
    before = [shard["rows"] for shard in shards_of(server)]
    Documents(server, name, columns={}, key_datatype="BYTES").upsert([{"key": key} for key in keys])
    digests = [hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys]
    homes = [home_of(int.from_bytes(digest, "little"), 3) for digest in digests]
    added = [shard["rows"] - rows for shard, rows in zip(shards_of(server), before, strict=True)]
    assert added == [homes.count(shard) for shard in range(3)]


def test_each_shard_keeps_an_index(server, name, monkeypatch):
    monkeypatch.setattr(test_index, "ROWS", 36_000)
    with Client(server.url) as client:
        rows = test_index.Indexed(client, name, key_type=str)
        described = rows.table.create_index("vector", metric="cosine").indexes["vector"]
        assert (described["state"], described["rows"]) == ("ready", 36_000)
        assert test_index.uses_index(server, name, metric="cosine")
        rows.delete(np.arange(1000))
        rows.replace(np.arange(900, 2000), test_index.clustered(rows.rng, 1100))
        assert min(rows.recall(), rows.recall(below=30)) >= 0.95
        assert rows.table.drop_index("vector").indexes == {}


def test_timings_traces_and_metrics_have_the_shards(cluster, name):
    with Collector() as collector:
        variables = cluster.ray.environment | collector.variables
        with Server(*cluster.flags(), env=variables) as front:
            reply = docs_table(front, name).verb("count", None, {"traceparent": TRACEPARENT}, timings=True)
            assert front.metrics()["table_rows", name] == 5
            assert front.get("/v2/status").json["tables"]["count"] >= 1
    assert all(f"shard.{number};dur=" in reply.headers["server-timing"] for number in range(3))
    traced = [span.name for span in collector.spans if span.trace_id.hex() == TRACE_ID]
    assert sorted(traced) == ["shard 0", "shard 1", "shard 2", "table count"]
