"""Texts, lists, dates and nulls at their edges, and text that looks like a reference."""

import json

import numpy as np
import pytest

from tests.support.documents import SCHEMA, Documents
from tests.support.server import InProcess, npy

ROWS = [
    {"key": "$q", "vector": [1, 0, 0], "text": "@secret", "tags": ["a,b"], "seen": "2026-01-31T09:30:00+01:00"},
    {"key": "a,b", "vector": [0, 1, 0], "text": "$q", "stars": 4},
    {"key": "b", "vector": [0, 0, 1], "text": "plain", "seen": "2026-02-01"},
]


@pytest.fixture
def documents(server, name):
    table = Documents(server, name, columns=SCHEMA, key_datatype="BYTES")
    assert table.upsert(ROWS).status == 200
    return table


def scan_step(table, **args):
    return [{"name": "page", "table": table.path.rpartition("/")[2], "op": "scan", "args": args}]


def with_text_input(table, steps, text):
    inputs = [{"name": "q", "datatype": "BYTES", "shape": [1], "data": [text]}]
    pipeline = {"steps": steps, "outputs": {"keys": "$page.keys", "echo": "$q"}}
    return table.server.post("/v2/pipeline", {"inputs": inputs, "pipeline": pipeline})


def test_dates_and_nulls_as_tensors_and_as_records(documents):
    found = documents.read("lookup", keys=["$q", "a,b"], columns=["seen", "stars"])
    assert found["columns.seen"] == [1_769_848_200_000_000, 0]
    assert (found["columns.stars"], found["valid.stars"]) == ([0, 4], [False, True])
    assert documents.records(columns="seen,stars", after="a,b") == [
        {"key": "b", "seen": "2026-02-01T00:00:00.000000Z", "stars": None}
    ]


def test_text_is_never_a_reference(tmp_path):
    (tmp_path / "private.labels.txt").write_text("plain")
    with InProcess(models=tmp_path) as server:
        documents = Documents(server, "t", columns=SCHEMA, key_datatype="BYTES")
        documents.upsert(ROWS)
        check_texts_and_references(server, documents, "private.labels")


def check_texts_and_references(server, documents, name):
    assert documents.read("count", filter=[["text", "==", f"@{name}"]])["count"] == [0]
    assert documents.read("count", filter=[["text", "==", {"ref": f"@{name}"}]])["count"] == [1]
    assert documents.read("scan", filter=[["text", "in", ["@secret", "$q"]]])["keys"] == ["$q", "a,b"]
    assert documents.read("lookup", keys="$q")["columns.text"] == ["@secret"]
    assert documents.verb("lookup", keys=f"@{name}").is_error(404, "not_found", f"'@{name}'")
    assert documents.verb("upsert", keys="b", **{"columns.text": f"@{name}"}).status == 200
    by_url = server.post(f"{documents.path}/lookup?keys=a,b&keys=b&columns=text").json["outputs"][0]["data"]
    assert by_url == ["$q", f"@{name}"]


def test_a_pipeline_refuses_text_that_could_be_a_reference(documents):
    def keys(text, **args):
        reply = with_text_input(documents, scan_step(documents, **args), text)
        assert reply.status == 200, reply.body
        return reply.json["outputs"][0]["data"]

    for args in ({"filter": [["text", "==", "$q"]]}, {"after": "$q"}):
        assert with_text_input(documents, scan_step(documents, **args), "plain").is_invalid("ambiguous")
    assert keys("plain", filter=[["text", "==", {"ref": "$q"}]]) == ["b"]
    assert keys("plain", filter=[["text", "==", {"text": "$q"}]]) == ["a,b"]
    assert keys("plain", filter=[["text", "==", "@secret"]]) == ["$q"]
    assert keys("a,b", after={"ref": "$q"}) == ["b"]
    assert keys("a,b", after="$other") == ["$q", "a,b", "b"]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "no key"}, "records[1] has no 'key'"),
        ({"key": 5}, "keys[1]: 5 is not text"),
        ({"key": "k" * 1025}, "a key may have 1024"),
        ({"key": "c", "text": 5}, "columns.text"),
        ({"key": "c", "text": None}, "not nullable"),
        ({"key": "c", "text": "\ud800"}, "UTF-8"),
        ({"key": "c", "tags": "a"}, "JSON array of texts"),
        ({"key": "c", "tags": ["a", 1]}, "list of texts"),
        ({"key": "c", "seen": "01/02/2026"}, "ISO 8601"),
        ({"key": "c", "seen": 2**62}, "years 1 to 9999"),
        ({"key": "c", "stars": 1.5}, "INT32"),
        ({"key": "c", "vector": [1, 2]}, "shape"),
        ({"key": "c", "vector": None}, "columns.vector"),
        ({"key": "c", "stras": 1}, "did you mean 'stars'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_changes_nothing(documents, record, words):
    before = documents.records()
    assert documents.upsert([{"key": "new"}, record]).is_invalid(words)
    assert documents.records() == before


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([], "empty"),
        ("", "empty"),
        ([{"all": []}], "one or more"),
        ([{"not": {"any": []}}], "one or more"),
        ([{"any": [["stars", "==", 4]], "all": [["stars", "==", 5]]}], "any, all or not"),
        ([["stars", "==", None]], "is null"),
        ([["stars", "contains", "a"]], "lists of texts"),
        ([["tags", "==", "a"]], "lists of texts"),
        ([["stars", "starts with", "4"]], "is for text"),
        ([["text", "==", 5]], "not text"),
        ([["seen", ">", "yesterday"]], "ISO 8601"),
    ],
)
def test_a_bad_filter_deletes_nothing(documents, given, words):
    assert documents.verb("delete", filter=given).is_invalid(words)
    assert documents.verb("delete", filter=[["stars", "==", 4]], keys=["b"]).is_invalid("only one")
    assert documents.read("count")["count"] == [3]


def test_a_filter_has_limits(documents):
    deep = ["stars", "is null"]
    for _ in range(20):
        deep = {"not": deep}
    for given in ([deep], [{"any": [["stars", "==", 1]] * 65}]):
        assert documents.verb("count", filter=given).is_error(413, "too_large")


def test_adding_a_column(server, documents):
    added = {"columns": {"all-MiniLM-L6-v2": {"datatype": "FP32", "shape": [2]}}}
    for _ in range(2):
        assert server.send("PATCH", documents.path, added).json["columns"]["all-MiniLM-L6-v2"]["shape"] == [2]
    assert documents.records(columns="all-MiniLM-L6-v2")[0] == {"key": "$q", "all-MiniLM-L6-v2": [0, 0]}
    clash = {"columns": {"new": {"datatype": "BOOL"}, "stars": {"datatype": "INT32"}}}
    assert server.send("PATCH", documents.path, clash).is_error(409, "conflict", "'stars'")
    assert "new" not in server.get(documents.path).json["columns"]


def test_keys_as_text_survive_javascript(server, name):
    table = Documents(server, name, columns={"v": {"datatype": "FP32", "shape": [1]}}, key_datatype="UINT64")
    key = str(2**64 - 1)
    assert table.upsert([{"key": key, "v": ["NaN"]}]).status == 200
    assert table.records(keys_as_text="true", limit=1) == [{"key": key, "v": ["NaN"]}]
    assert table.read("search", queries=[1], keys_as_text=True)["keys"] == [key]
    download = server.get(f"{table.path}/rows?keys_as_text=true", {"Accept": "application/json"})
    assert download.json["outputs"][0]["data"] == [key]


def test_a_query_as_npy_gets_text_keys(server, documents):
    reply = server.post(f"{documents.path}/search?k=1&columns=text", npy(np.float32([0, 1, 0])))
    assert reply.is_error(406, "unsupported", "Accept: application/json")
    reply = server.post(f"{documents.path}/search?k=1", npy(np.float32([0, 1, 0])), {"Accept": "application/json"})
    assert json.loads(reply.body)["outputs"][0]["data"] == ["a,b"]
