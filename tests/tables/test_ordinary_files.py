"""`opserve put --table` on files as pandas, Polars, Spark, spreadsheets and people write them."""

import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.documents import DocumentModel, Documents
from tests.tables.test_files import cli  # noqa: F401

ROWS = [
    {
        "key": "a/1",
        "text": 'Say "é",\nthen',
        "tags": ["x", "y z"],
        "seen": datetime(2026, 1, 31, 9, 30),
        "v": [0.1, 2.0],
    },
    {"key": "a/2", "text": None, "tags": [], "seen": None, "v": [3.0, -4.5]},
]
RECORDS = [ROWS[0] | {"seen": "2026-01-31T09:30:00.000000Z"}, ROWS[1]]
SALES = [
    {"key": 1, "price": 1234.5, "sold": "2026-01-31T00:00:00.000000Z", "paid": True, "zip": "01234"},
    {"key": 2, "price": None, "sold": "2026-02-01T15:04:00.000000Z", "paid": False, "zip": "99999"},
]


@pytest.fixture
def load(server, name, cli):  # noqa: F811
    def run(file, *flags, text=None, code=0):
        """Return the table's records, or the message if the command is to fail."""
        if text is not None:
            Path(file).write_bytes(text.encode())
        before = server.get(f"/v2/tables/{name}").json
        output = cli("put", name, file, "--table", *flags, code=code)
        if not code:
            return Documents(server, name).records()
        assert server.get(f"/v2/tables/{name}").json == before
        return output

    return run


def columns_of(server, name):
    return server.get(f"/v2/tables/{name}").json["columns"]


def as_numpy_lists():
    return pa.Table.from_pylist(ROWS).to_pandas()


WRITERS = {
    "pandas.parquet": lambda file: pd.DataFrame([*ROWS, ROWS[0], ROWS[1]]).iloc[[0, 3]].to_parquet(file),
    "indexed.parquet": lambda file: pd.DataFrame(ROWS).astype({"text": "category"}).set_index("key").to_parquet(file),
    "polars.parquet": lambda file: pl.DataFrame(ROWS).write_parquet(file),
    "int96.PARQUET": lambda file: pq.write_table(
        pa.Table.from_pylist(ROWS), file, use_deprecated_int96_timestamps=True
    ),
    "pandas.csv": lambda file: pd.DataFrame(ROWS).to_csv(file),
    "numpy.tsv": lambda file: as_numpy_lists().to_csv(file, sep="\t", index=False),
    "pandas.csv.gz": lambda file: pd.DataFrame(ROWS).to_csv(file, index=False, encoding="utf-8-sig"),
    "pandas.jsonl": lambda file: pd.DataFrame(ROWS).to_json(file, orient="records", lines=True, date_format="iso"),
    "polars.ndjson": lambda file: pl.DataFrame(ROWS).write_ndjson(file),
}


@pytest.mark.parametrize("file", WRITERS)
def test_every_writer_gives_the_same_table(server, name, load, file):
    WRITERS[file](file)
    assert load(file) == RECORDS
    assert columns_of(server, name)["v"] == {"datatype": "FP64", "shape": [2]}
    assert Documents(server, name).read("search", queries=[0, -1], k=1)["keys"] == ["a/2"]


def test_a_folder_of_parts_as_spark_writes_it(load):
    pq.write_to_dataset(
        pa.table({"key": [1, 2], "year": [2025, 2026], "n": pa.array([1, 2], pa.int8())}), "t", ["year"]
    )
    pq.write_table(pa.table({"key": [3], "n": [2**40], "later": ["x"]}), "t/year=2026/more.parquet")
    Path("t/_SUCCESS").touch()
    Path("t/year=2026/.more.parquet.crc").write_text("crc")
    assert load("t") == [
        {"key": 1, "n": 1, "year": 2025, "later": None},
        {"key": 2, "n": 2, "year": 2026, "later": None},
        {"key": 3, "n": 2**40, "year": 2026, "later": "x"},
    ]
    Path("t/_delta_log").mkdir()
    assert "Delta" in load("t", code=1)


def test_arrows_rarer_types(load):
    columns = {
        "key": [7],
        "all-MiniLM-L6-v2": pa.FixedShapeTensorArray.from_numpy_ndarray(np.float32([[[1, 2, 3], [4, 5, 6]]])),
        "meta": [{"source": "web", "size": {"words": 3}}],
        "day": [date(1900, 1, 2)],
        "zoned": pa.array([datetime(2026, 1, 1, tzinfo=UTC)], pa.timestamp("ns", "Asia/Tokyo")),
        "price": pa.array([Decimal("19.99")], pa.decimal128(38, 18)),
        "nothing": [None],
    }
    pq.write_table(pa.table(columns), "t.parquet")
    [record] = load("t.parquet")
    assert record == {
        "key": 7,
        "all-MiniLM-L6-v2": [[1, 2, 3], [4, 5, 6]],
        "meta.source": "web",
        "meta.size.words": 3,
        "day": "1900-01-02T00:00:00.000000Z",
        "zoned": "2026-01-01T00:00:00.000000Z",
        "price": 19.99,
        "nothing": None,
    }


def test_a_range_that_pandas_keeps_in_its_metadata(load):
    pd.DataFrame({"n": [5, 6]}, pd.RangeIndex(10, 14, 2, name="id")).to_parquet("t.parquet")
    assert load("t.parquet", "--key", "id") == [{"key": 10, "n": 5}, {"key": 12, "n": 6}]


@pytest.mark.parametrize(
    "text",
    [
        "key,price,sold,paid,zip\n1,1234.5,2026-01-31,true,01234\n2,,2026-02-01T15:04:00Z,false,99999",
        "sep=;\r\nKey;price;sold;paid;zip\r\n"
        "1;1.234,50;31.01.2026;TRUE;01234\r\n2;#N/A;01.02.2026 15:04;FALSE;99999\r\n",
        "Sales,,,,\n\nKEY,price,sold,paid,zip,\n"
        '1,"1,234.50",1/31/26,True,01234,\n,,,,,\n2,NA,2/1/26 3:04 PM,False,99999,\n',
        "key, price, sold, paid, zip\r"
        '1, 1.2345e3, "Jan 31, 2026", true, 01234\r2, null, 1-Feb-2026 16:04+01, false, 99999',
        "key|price|sold|paid|zip\n1.0|1234.5|2026/1/31|true|01234\n"
        "key|price|sold|paid|zip\n2||2026/2/1 15:04|false|99999\n",
    ],
)
def test_a_csv_file_as_it_is_saved_or_typed(load, text):
    assert load("t.csv", text=text) == SALES


@pytest.mark.parametrize(
    ("file", "text", "words", "flag", "value"),
    [
        ("t.csv", "key,c\n1,01/02/2026\n", "two ways", "TIMESTAMP:day-first", "2026-02-01T00:00:00.000000Z"),
        ("t.csv", "key;c\n1;1.234\n", "line 2, 'c' is '1.234'", "INT32:decimal-comma", 1234),
        ("t.csv", 'key,c\n1,"1,234"\n', "two ways", "FP64:decimal-comma", 1.234),
        ("t.csv", "key,c\n1,5\n2,6\n3,7\n4,8O\n", "line 5, 'c' is '8O'", "BYTES", "5"),
        ("t.csv", "key,c\n1,2026-02-30\n", "not a date", "BYTES", "2026-02-30"),
        ("t.jsonl", '{"key":1,"c":5}\n{"key":2,"c":"a"}', "5 and 'a'", "BYTES", "5"),
    ],
)
def test_an_ambiguous_file_names_the_way_forward(load, file, text, words, flag, value):
    message = load(file, text=text, code=1)
    assert (words in message, "--column c=" in message) == (True, True), message
    assert load(file, "--column", f"c={flag}")[0]["c"] == value


@pytest.mark.parametrize(
    ("file", "text", "flags", "words"),
    [
        ("t.csv", "", [], "empty"),
        ("t.csv", "id,word\n1,key\n2,b\n", [], "--key which of id, word"),
        ("t.csv", 'key,c\n1,"a\n2,b\n', [], "starts on line 2"),
        ("t.csv", "key,c\n1,a\n2,b,c\n", [], "line 3 has the value 'c' under no name"),
        ("t.csv", "key,c,d\n1,a\n", [], "line 2 has 2 values"),
        ("t.csv", "key,c,c\n1,a,b\n", [], "named 'c'"),
        ("t.csv", "key,c\n1,a\n\n,b\n", [], "line 4 has no key"),
        ("t.csv", "key,c\n1,1\n2,1\n3,1\nTotal,3\n", [], "line 5, 'key' is 'Total'"),
        ("t.csv", "key,c\n1,1\n2,70000\n", ["--column", "c=FP16"], "in line 3, c is 70000"),
        ("t.csv", "key,c\n1,1\n", ["--skip", "cc"], "did you mean 'c'"),
        ("t.csv", "key,c\n1,a\n", ["--embed", "c=absent"], "absent"),
        ("t.jsonl", '{"key":1}\n{"key":2', [], "line 2 is not"),
        ("t.json", '[{"key":1}]', [], "one JSON object"),
        ("t.jsonl", '{"key":1,"c":1,"c":2}', [], "'c' twice"),
        ("t.jsonl", '{"key":1.5}', [], "no exact integer"),
        ("t.jsonl", '{"key":1,"c":1769851800}', ["--column", "c=TIMESTAMP"], "TIMESTAMP:s"),
        ("t.parquet", "key\n1\n", [], "arquet"),
    ],
)
def test_a_bad_file_changes_nothing(load, file, text, flags, words):
    assert words in load(file, *flags, text=text, code=1)


def test_a_file_in_another_encoding_is_named(load):
    Path("t.csv").write_text("key,c\n1,é\n", "cp1252")
    assert "not UTF-8" in load("t.csv", code=1)


def test_types_come_from_the_whole_file(server, name, cli, load):  # noqa: F811
    count = 40_000
    lines = [json.dumps({"key": at % (count - 2), "n": at, "late": None}) for at in range(count)]
    last = {"key": 2**64 - 1, "n": 0.5, "late": "x", "meta": {"at": 1769851800123}}
    Path("t.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines, "", json.dumps(last)]).encode()))
    output = cli("put", name, "t.jsonl.gz", "--table", "--column", "meta.at=TIMESTAMP:ms")
    assert "2 of its keys were duplicates" in output
    assert Documents(server, name).records(filter=json.dumps([["key", "in", [0, 2**64 - 1]]])) == [
        {"key": 0, "n": count - 2, "late": None, "meta.at": None},
        {"key": 2**64 - 1, "n": 0.5, "late": "x", "meta.at": "2026-01-31T09:30:00.123000Z"},
    ]


def test_a_file_sets_some_columns_of_a_table_that_exists(server, name, load):
    pd.DataFrame(ROWS).to_parquet("t.parquet")
    load("t.parquet", "--column", "v=FP16", "--only", "v,text", "--only", "seen", "--skip", "seen")
    assert columns_of(server, name)["v"]["datatype"] == "FP16"
    assert load("t.csv", text="Text,Key\n007,a/2\n")[1] == {"key": "a/2", "text": "007", "v": [3, -4.5]}
    assert "no column 'tags'" in load("t.parquet", code=1)
    assert "FP16 [2]" in load("t.csv", text='key,v\na/1,"[1, 2, 3]"\n', code=1)
    assert "cannot change" in load("t.csv", "--column", "v=FP32", code=1)


@pytest.mark.parametrize("file", ["t.parquet", "t.jsonl"])
def test_documents_go_out_and_come_back(server, name, cli, file):  # noqa: F811
    model = DocumentModel(2)
    table = model.create(server, name)
    for _ in range(45):
        model.write(table)
    assert "use a .parquet file" in cli("get", name, "t.safetensors", "--table", code=1)
    cli("get", name, file, "--table", "--key", "id")
    theirs = pl.read_parquet(file) if file == "t.parquet" else pl.read_ndjson(file, infer_schema_length=None)
    assert dict(theirs.select("id", "tags").rows()) == {key: row["tags"] for key, row in model.rows.items()}
    cli("put", f"{name}2", file, "--table", "--key", "id")
    assert Documents(server, f"{name}2").records() == model.passing([])
    if file == "t.parquet":
        assert columns_of(server, f"{name}2") == columns_of(server, name)
