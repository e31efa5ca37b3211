"""Texts, lists, dates, nulls, records and data frames through the SDK."""

import asyncio
import inspect
import json
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from opserve_client import Client, InvalidArgumentError, save_pipeline

COLUMNS = {
    "vector": ("FP16", [2]),
    "text": ("BYTES", []),
    "tags": ("BYTES", [-1]),
    "seen": ("TIMESTAMP", [], "nullable"),
    "stars": ("INT64", [], "nullable"),
}
NOON = datetime(2026, 1, 31, 12, tzinfo=UTC)
ROWS = [
    {"key": "$input_0", "vector": [1, 0], "text": "@a", "tags": ["x", "y"], "seen": NOON, "stars": 2**62 + 1},
    {"key": "b", "vector": [0, 1], "text": "é", "tags": [], "seen": None, "stars": None},
]
RECORDS = [ROWS[0] | {"seen": "2026-01-31T12:00:00.000000Z"}, ROWS[1]]


def listed(records):
    async def collect():
        return [record async for record in records]

    return asyncio.run(collect()) if inspect.isasyncgen(records) else list(records)


@pytest.fixture
def docs(server, name):
    with Client(server.url) as client:
        yield client.create_table(name, COLUMNS, key_datatype="BYTES").upsert_records(ROWS)


def test_every_verb_on_both_clients(client, name, done):
    docs = client.create_table(name, COLUMNS, key_datatype=str)
    assert docs.columns == COLUMNS
    done(docs.upsert_records(ROWS))
    assert listed(docs.records(page_rows=1)) == RECORDS
    hits = done(docs.search([[1, 0]], columns=["text", "tags", "seen"]))
    assert hits["keys"].tolist() == [["$input_0", "b"]]
    assert hits["columns"]["text"].tolist() == [["@a", "é"]]
    assert hits["columns"]["tags"].tolist() == [[["x", "y"], []]]
    assert hits["columns"]["seen"][0, 0] == np.datetime64("2026-01-31T12:00")
    assert hits["valid"]["seen"].tolist() == [[True, False]]
    done(docs.upsert(["b", "absent"], {"text": "$all", "stars": [3, 4]}, if_absent="skip"))
    assert done(docs.scan(after="$input_0", columns=["text"]))["columns"]["text"].tolist() == ["$all"]
    assert done(docs.count(filter={"any": [("tags", "contains", "x"), ("stars", "==", 3)]})) == 2
    done(docs.add_column("due date", ("TIMESTAMP", [])))
    done(docs.delete(filter=[{"not": ("seen", "is null")}]))
    assert listed(docs.records(columns=["due date"])) == [{"key": "b", "due date": "1970-01-01T00:00:00.000000Z"}]
    assert done(docs.rows())["keys"].tolist() == ["b"]
    assert done(docs.create_index("vector", metric="cosine")).indexes["vector"]["state"] == "ready"
    assert done(docs.drop_index("vector")).indexes == {}


@pytest.mark.parametrize(
    "frame",
    [
        lambda: pd.DataFrame(ROWS).assign(stars=pd.array([2**62 + 1, None], "Int64")),
        lambda: pd.DataFrame(ROWS).assign(stars=pd.array([2**62 + 1, None], "Int64")).set_index("key"),
        lambda: pa.Table.from_pylist(ROWS).to_pandas(types_mapper=pd.ArrowDtype),
        lambda: pl.DataFrame(ROWS),
        lambda: pa.Table.from_pylist(ROWS),
    ],
    ids=["pandas", "indexed", "pandas-arrow", "polars", "arrow"],
)
def test_a_data_frame_is_its_records(docs, frame):
    docs.delete([row["key"] for row in ROWS]).upsert_records(frame())
    assert list(docs.records()) == RECORDS


@pytest.mark.parametrize(
    "values",
    [
        [NOON.astimezone(timezone(timedelta(hours=-5))), None],
        [NOON.replace(tzinfo=None), pd.NaT],
        ["2026-01-31 13:00+01:00", None],
        [np.datetime64("2026-01-31T12", "ns"), np.datetime64("NaT", "ns")],
        np.array(["2026-01-31T12", "NaT"], "datetime64[ns]"),
        np.ma.array(np.array(["2026-01-31T12", "2020"], "datetime64[s]"), mask=[0, 1]),
        pd.Series([NOON, None]).dt.tz_convert("Asia/Tokyo"),
    ],
)
def test_dates_in_every_form(docs, values):
    docs.upsert(["c", "d"], {"seen": values})
    assert [record["seen"] for record in docs.records([("key", ">", "b")])] == [RECORDS[0]["seen"], None]


@pytest.mark.parametrize(
    "value", [NOON, "2026-01-31T12:00Z", np.datetime64("2026-01-31T12", "ns"), pd.Timestamp(NOON), 1769860800 * 10**6]
)
def test_a_date_in_a_filter(docs, value):
    assert docs.count([("seen", "==", value)]) == 1
    assert docs.count([("seen", "in", [value])]) == 1
    assert docs.count([("seen", "in", np.array([value]))]) == 1
    assert docs.count([("seen", ">", date(2026, 2, 1))]) == 0


def test_missing_values(docs):
    docs.add_column("score", ("FP32", [], "nullable"))
    docs.upsert(["c", "d"], {"stars": np.array([1, np.nan]), "score": pd.Series([np.nan, 0.5])})
    docs.upsert("e", {"stars": np.ma.masked_all((), int), "score": float("inf"), "tags": ["one"]})
    docs.upsert(["$input_0"], {"stars": None})
    found = [(record["stars"], record["score"]) for record in docs.records()]
    assert found == [(None, None), (None, None), (1, None), (None, 0.5), (None, np.inf)]
    for values in ({"text": [None]}, {"text": [5]}, {"tags": [None]}, {"stars": np.array(["2026"], "datetime64[s]")}):
        with pytest.raises(InvalidArgumentError, match=f"columns.{next(iter(values))}"):
            docs.upsert(["f"], values)
    assert len(docs) == 5


def test_a_record_leaves_the_columns_that_it_lacks(docs):
    docs.upsert_records([{"key": "b", "stars": 1}, {"key": "$input_0", "text": "new"}])
    assert list(docs.records()) == [RECORDS[0] | {"text": "new"}, RECORDS[1] | {"stars": 1}]


def test_a_handle_learns_of_a_column_that_another_client_added(docs):
    reader, writer = (docs._client.table(docs.name) for _ in range(2))
    docs.add_column("authors", ("BYTES", [-1]))
    writer.upsert(["b"], {"authors": [["x", "y"]]})
    assert reader.lookup(["b"])["columns"]["authors"].tolist() == [["x", "y"]]


def test_text_stays_text_in_an_expression(docs, tmp_path):
    client = docs._client
    client.put(docs.name, np.array([2**62 + 1]))
    for text in ("$input_0", f"@{docs.name}", "$filter_0"):
        page = docs.lazy.scan([{"any": [("key", "==", text), ("stars", "in", np.array([7]))]}], after="$")
        assert page["keys"].numpy().tolist() == [b"$input_0"] * (text == "$input_0")
    assert docs.count([{"not": ("stars", "in", client.tensor(docs.name))}]) == 1
    assert docs.count([("stars", "in", f"@{docs.name}")]) == 1
    best = docs.lazy.search([0, 1], k=1)["keys"]
    assert docs.lookup(best)["valid"]["stars"].tolist() == [False]
    assert docs.lazy.count([("key", "not in", best)]).numpy() == 1
    tag = client.placeholder("tag", "BYTES", [1])
    save_pipeline(tmp_path / "p.json", {"n": docs.lazy.count([("tags", "contains", tag), ("text", "!=", "$tag")])})
    [step] = json.loads((tmp_path / "p.json").read_text())["steps"]
    assert [condition[2] for condition in step["args"]["filter"]] == [{"ref": "$tag"}, {"text": "$tag"}]
