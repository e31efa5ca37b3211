"""The routes and verbs of a keyed table, and what they refuse."""

import io
import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.server import Server, datatype, json_tensor, npy
from tests.support.tables import DOCS, Remote, docs_table

ONE = np.array([1])


@pytest.fixture
def docs(server, name):
    return docs_table(server, name)


def test_a_table_is_made_described_and_dropped(server, name):
    path = f"/v2/tables/{name}"
    made = server.send("PUT", path, {"columns": DOCS}).json
    counts = {"rows": 0, "bytes": made["bytes"], "version": made["version"]}
    assert made == {"name": name, "key_datatype": "INT64", "columns": DOCS, **counts}
    same = {"columns": {"year": {"datatype": "int32"}, "vector": {"datatype": "fp32", "shape": [2.0]}}}
    assert server.send("PUT", path, b"\xef\xbb\xbf" + json.dumps(same).encode()).json == made == server.get(path).json
    assert made in server.get("/v2/tables").json["tables"]
    for other, words in [
        ({"columns": DOCS, "key_datatype": "UINT64"}, "keys are INT64"),
        ({"columns": {"year": DOCS["year"]}}, "a column 'vector'"),
        ({"columns": DOCS | {"year": {"datatype": "INT8"}}}, "'year' is INT32 []"),
    ]:
        assert server.send("PUT", path, other).is_error(409, "conflict", words)
    assert server.put(name, ONE).status == 200  # Tensors have names of their own.
    assert server.send("DELETE", f"{path}?if_version=0").is_error(409, "conflict")
    dropped_at = server.send("DELETE", path).version
    for reply in (server.get(path), server.get(f"{path}/rows"), server.send("DELETE", path)):
        assert reply.is_error(404, "not_found", name)
    assert Remote(server, name).verb("upsert", keys=ONE).is_error(404, "not_found", "no table")
    assert server.send("PUT", path, {"columns": {}}).json["version"] > dropped_at
    assert server.fetch(name) == 1


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({}, "columns is missing"),
        ({"columns": [1]}, "must be an object"),
        ({"colums": {}}, "did you mean 'columns'"),
        ({"columns": {"key": DOCS["year"]}}, "'key'"),
        ({"columns": {"a,b": DOCS["year"]}}, "'a,b'"),
        ({"columns": {"a\n": DOCS["year"]}}, "printable characters"),
        ({"columns": {"a": {"datatype": "TEXT"}}}, "'TEXT'"),
        ({"columns": {"a": {"datatype": "BYTES", "shape": [3]}}}, "[-1] for a list"),
        ({"columns": {"a": {"datatype": "FP32", "shape": [-1]}}}, "only BYTES"),
        ({"columns": {"a": {"datatype": "TIMESTAMP", "shape": [2]}}}, "must be []"),
        ({"columns": {"a": {"datatype": "FP32", "shape": [2], "nullable": True}}}, "is nullable"),
        ({"columns": {"a": {"datatype": "FP32", "shape": [-1, 3]}}}, "positive sizes"),
        ({"columns": {"a": {"datatype": "FP32", "shape": [0]}}}, "positive sizes"),
        ({"columns": DOCS, "key_datatype": "INT32"}, "UINT64, INT64"),
    ],
)
def test_a_bad_schema_is_refused(server, name, schema, words):
    assert server.send("PUT", f"/v2/tables/{name}", json.dumps(schema)).is_invalid(words)
    assert server.get(f"/v2/tables/{name}").status == 404


def test_limits_and_names(server, docs):
    for columns in ({"a": {"datatype": "FP64", "shape": [2**40]}}, {f"c{n}": DOCS["year"] for n in range(257)}):
        assert server.send("PUT", "/v2/tables/huge", {"columns": columns}).is_error(413, "too_large", "limit")
    assert server.send("PUT", "/v2/tables/_x", {"columns": DOCS}).is_invalid("cannot name a table")
    stored = f"_tables.{docs.name}"  # No route for tensors reaches a table.
    for reply in (server.put(stored, ONE), server.delete(stored), server.op("abs", x=ONE, out=f"@{stored}")):
        assert reply.is_invalid("cannot name a tensor")
    assert docs.verb("serch").is_error(404, "not_found", "did you mean 'search'")
    assert len(docs.contents()) == 5


def test_writes(docs):
    version = docs.verb("upsert", {"year": np.array([1, 2, 3])}, keys=np.uint8([10, 7, 10])).version
    assert (
        docs.verb("add", {"vector": np.float64([[1, 1], [2, 2], [3, 3]])}, keys=np.array([8, 8, 10])).version
        == version + 1
    )
    assert docs.verb("delete", keys=np.array([[20, 40], [41, 999]]), if_version=version).is_error(409, "conflict")
    assert docs.verb("delete", keys=np.array([[20, 40], [41, 999]]), if_version=version + 1).status == 200
    assert docs.verb("add", {"year": 5}, keys=[50, 9]).status == 200
    assert docs.contents() == {
        7: {"vector": [0, 0], "year": 2},
        8: {"vector": [3, 3], "year": 0},
        9: {"vector": [0, 0], "year": 5},
        10: {"vector": [4, 3], "year": 3},
        50: {"vector": [5, 5], "year": 2024},
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs the tensor 'keys'"),
        ({"keys": np.float32([1])}, "must be integers"),
        ({"keys": np.uint64([1, 2**63])}, "keys[1] is 9223372036854775808"),
        ({"keys": [1.5]}, "do not fit INT64"),
        ({"keys": "ten"}, "'ten'"),
        ({"keys": ONE, "columns.yeer": ONE}, "did you mean 'year'"),
        ({"keys": ONE, "columns.key": ONE}, "no column 'key'"),
        ({"keys": ONE, "year": ONE}, "columns.NAME"),
        ({"keys": ONE, "columns.year": np.array([2**31])}, "does not fit INT32"),
        ({"keys": ONE, "columns.year": np.array([0.5])}, "does not fit INT32"),
        ({"keys": ONE, "columns.year": np.array([np.nan])}, "does not fit INT32"),
        ({"keys": ONE, "columns.year": np.array([1, 2])}, "must have shape [1]"),
        ({"keys": ONE, "columns.year": {"a": 1}}, "columns.year"),
        ({"keys": ONE, "columns.vector": np.array([[1, 2**24 + 1]])}, "columns.vector[0, 1]"),
        ({"keys": ONE, "columns.vector": np.array([[1, 1e300]])}, "does not fit FP32"),
        ({"keys": ONE, "columns.vector": np.array([[1, 1j]])}, "COMPLEX128"),
        ({"keys": ONE, "columns.vector": [[1], [1, 2]]}, "columns.vector"),
        ({"keys": ONE, "out": "@x"}, "no out"),
    ],
)
def test_a_bad_write_changes_nothing(docs, arguments, words):
    before = docs.contents(), docs.server.get(docs.path).json
    assert docs.verb("upsert", **arguments).is_invalid(words)
    assert (docs.contents(), docs.server.get(docs.path).json) == before


def test_every_datatype_is_kept_exactly(server, name):
    kinds = [bool, np.uint16, np.uint64, np.int8, np.float16, bfloat16, np.float64, np.complex64]
    values = {f"c{n}": np.array([[3, 0], [1, 7]]).astype(kind) for n, kind in enumerate(kinds)}
    table = Remote(
        server, name, {column: {"datatype": datatype(each), "shape": [2]} for column, each in values.items()}
    )
    table.verb("upsert", values, keys=np.array([5, -5]))
    found = table.verb("lookup", keys=np.array([[-5], [6]]), missing="ZERO").outputs
    for column, each in values.items():
        assert (found[f"columns.{column}"].dtype, found[f"columns.{column}"].tolist()) == (
            each.dtype,
            [[each[1].tolist()], [[0, 0]]],
        )
    assert table.verb("upsert", {"c4": np.array([[0.1, np.inf]])}, keys=ONE).status == 200
    assert table.verb("lookup", keys=1, columns="c4").outputs["columns.c4"].tolist() == [np.float16(0.1), np.inf]
    assert table.verb("bag", keys=np.array([[5]])).is_invalid("'column'", "c1, c2")


def test_lookups_and_bags(docs):
    assert docs.verb("lookup", keys=np.array([10, 11, 12])).is_error(404, "not_found", "keys[1] is 11", "2 of 3")
    assert list(docs.verb("lookup", keys=np.array([10]), columns=[]).outputs) == ["found"]
    keys, offsets = np.array([10, 50, 3, 20]), np.array([0, 3, 3])
    assert docs.verb("bag", keys=keys, offsets=offsets).is_error(404, "not_found", "missing=skip")
    assert docs.verb("bag", keys=keys, offsets=offsets, missing="skip", mode="mean").out.tolist() == [
        [3, 2.5],
        [0, 0],
        [2, -1],
    ]
    weighted = docs.verb("bag", keys=keys, offsets=offsets, weights=np.array([2.0, 1, 9, -1]), missing="skip").out
    assert weighted.tolist() == [[7, 5], [0, 0], [-2, 1]]
    years = docs.verb("bag", keys=np.array([[10, 50]]), column="year").out
    assert (years.dtype, years.tolist()) == (np.int64, [4009])
    assert docs.verb("bag", keys=np.array([10])).is_invalid("offsets")
    assert docs.verb("bag", keys=np.array([10]), offsets=np.array([1])).is_invalid("offsets must start with 0")


def test_an_empty_table_answers(server, name):
    table = Remote(server, name, DOCS)
    assert table.verb("lookup", keys=ONE, missing="zero").outputs["columns.vector"].tolist() == [[0, 0]]
    assert table.verb("bag", keys=ONE[None], missing="skip").out.tolist() == [[0, 0]]
    hits = table.verb("search", queries=np.ones((3, 2)), filter=[["key", "in", [1]]], columns="vector").outputs
    assert [each.shape for each in hits.values()] == [(3, 0), (3, 0), (3, 0, 2)]
    assert (table.verb("delete", keys=ONE).status, table.contents()) == (200, {})


@pytest.mark.parametrize(
    ("conditions", "keys"),
    [
        ([], [50, 40, 41, 20, 10]),
        ([["year", ">=", 2020]], [40, 41, 20]),
        ('[["year", ">", 2019.5], ["key", "!=", "40"]]', [41, 20]),
        ([["year", "<", 2**70], ["year", "=", 1990]], [10]),
        ([["year", " NOT  IN ", [2020, 2021.0, 0.5, 2**40]]], [50, 40, 10]),
        ([["key", "in", [10, 20, 21]], ["year", "<=", "$limit"]], [10]),
        ([["key", "in", "$ids"]], [50, 20]),
        ([["year", "in", []]], []),
        ([["year", "==", "NaN"]], []),
    ],
)
def test_filters(docs, conditions, keys):
    tensors = {"limit": np.array([2019.5]), "ids": np.int16([20, 50, 7])}
    used = {name: each for name, each in tensors.items() if f"${name}" in str(conditions)}
    assert docs.found([1, 0], filter=conditions, **used) == keys


def test_a_filter_rounds_bare_numbers_to_a_float_column_and_keeps_keys_exact(server, name):
    table = Remote(server, name, DOCS | {"price": {"datatype": "FP16"}}, key_datatype="UINT64")
    keys = [2**64 - 1, 2**64 - 2, 3]
    table.verb("upsert", {"price": np.array([0.1, np.inf, np.nan])}, keys=np.uint64(keys))
    assert table.found([0, 0]) == keys[::-1]
    for condition, expected in [
        (["price", "==", 0.1], keys[:1]),
        (["price", "in", [0.1, 1e9]], keys[:1]),
        (["price", "not in", ["Infinity", "NaN"]], [3, keys[0]]),
        (["key", "==", keys[1]], [keys[1]]),
        (["key", "in", [keys[0], -1]], keys[:1]),
        (["key", ">", -1], keys[::-1]),
    ]:
        assert table.found([0, 0], filter=[condition]) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"filter": "year > 3"}, "list of [column, operator, value]"),
        ({"filter": "[" * 100_000}, "list of [column, operator, value]"),
        ({"filter": ["year", ">", 3]}, "filter[0]"),
        ({"filter": [["year", "~", 3]]}, "'~'"),
        ({"filter": [["year", [], 3]]}, "operator"),
        ({"filter": [["year", ">", None]]}, "None"),
        ({"filter": [["year", ">", [1]]]}, "must be a number"),
        ({"filter": [["year", "in", 3]]}, "needs a list"),
        ({"filter": [["year", ">", 1], ["yaer", ">", 3]]}, "filter[1]: the table has no column 'yaer'"),
        ({"filter": [["vector", ">", 3]]}, "shape []"),
        ({"filter": [["year", ">", "$absent"]]}, "'$absent'"),
        ({"filter": [["year", ">", "$two"]], "two": np.ones(2)}, "one value"),
        ({"column": "year"}, "'year' is not"),
        ({"columns": "title"}, "no column 'title'"),
        ({"k": -1}, "negative"),
        ({"metric": "l1"}, "dot, cosine, l2"),
        ({"queries": np.ones(3)}, "[count, 2] or [2]"),
    ],
)
def test_a_bad_search_is_named(docs, arguments, words):
    assert docs.verb("search", **{"queries": np.ones(2), **arguments}).is_invalid(words)


def test_other_body_forms_and_resident_arguments(server, docs):
    hits = np.load(io.BytesIO(server.post(f"{docs.path}/search?k=2&columns=year", npy(np.array([1, 0]))).body))
    assert (hits["keys"].tolist(), hits["columns.year"].tolist()) == ([50, 40], [2019, 2024])
    inputs = [json_tensor("keys", [3], "INT32"), json_tensor("columns.vector", [[9, 9]], "FP64")]
    assert server.post(f"{docs.path}/upsert", {"inputs": inputs}).status == 200
    assert server.post(f"{docs.path}/delete?keys=50").status == 200
    server.put(docs.name, np.array([3, 10]))
    assert docs.found([1, 0], filter=[["key", "in", f"@{docs.name}"]]) == [3, 10]
    assert docs.verb("lookup", keys=f"@{docs.name}").outputs["columns.year"].tolist() == [0, 1990]
    assert sorted(server.get(f"{docs.path}/rows", {"Accept": "application/json"}).outputs["keys"]) == [
        3,
        10,
        20,
        40,
        41,
    ]
    assert docs.verb("lookup", keys=ONE, backend="ort-cpu").is_error(400, "unsupported", "native")


def test_a_retry_is_applied_once(docs):
    replies = [docs.verb("add", {"year": ONE}, {"Idempotency-Key": docs.name}, keys=ONE) for _ in range(2)]
    assert (replies[0].body, docs.contents()[1]["year"]) == (replies[1].body, 1)
    assert docs.verb("upsert", {"year": ONE}, {"Idempotency-Key": docs.name}, keys=ONE).is_error(409, "conflict")


def test_a_read_key_only_reads():
    reader = {"Authorization": "Bearer reader"}
    with Server("--api-key", "writer", "--read-key", "reader", headers={"Authorization": "Bearer writer"}) as server:
        docs = docs_table(server, "docs")
        assert docs.found([1, 0], k=1, headers=reader) == [50]
        writing = {"pipeline": {"steps": [{"name": "w", "table": "docs", "op": "delete", "args": {"keys": [10]}}]}}
        for reply in (
            *(docs.verb(verb, headers=reader, keys=ONE) for verb in ("upsert", "add", "delete")),
            server.post("/v2/models/_tables.docs.delete/infer?keys=10", None, reader),
            server.post("/v2/pipeline", writing, reader),
            server.send("PUT", "/v2/tables/new", {"columns": DOCS}, reader),
            server.send("DELETE", docs.path, None, reader),
        ):
            assert reply.is_error(403, "forbidden")
        assert len(docs.contents()) == 5
        assert server.metrics()["requests_total", "table", "search", "200"] == 1
