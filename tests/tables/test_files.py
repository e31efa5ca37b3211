"""`opserve get` and `opserve put`, against the libraries that own the formats."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from click.testing import CliRunner
from ml_dtypes import bfloat16

from opserve._cli import main
from tests.support.tables import Remote, docs_table


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        done = CliRunner().invoke(main, [*words, "--url", server.url], catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.output

    return run


def test_a_tensor_goes_out_and_comes_back(server, name, cli, tmp_path):
    values = np.arange(3_000_000, dtype=np.float32).reshape(-1, 3)
    server.put(name, values)
    assert "at version" in cli("get", name, "a.NPY")
    assert np.array_equal(np.load("a.NPY"), values)
    server.put(name, halves := values[:5].astype(bfloat16))
    assert "use a .safetensors file" in cli("get", name, "a.NPY", code=1)
    assert "no resident tensor" in cli("get", "absent", "a.NPY", code=1)
    assert (np.load("a.NPY").shape, len(list(tmp_path.iterdir()))) == (values.shape, 1)
    cli("get", name, "a.safetensors")
    assert safetensors.numpy.load_file("a.safetensors")[name].tobytes() == halves.tobytes()
    assert "BF16 [5, 3]" in cli("put", f"{name}2", "a.safetensors")
    assert server.fetch(f"{name}2").tobytes() == halves.tobytes()
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.zeros(1)}, "two.safetensors")
    assert "--key" in cli("put", name, "two.safetensors", code=1)
    assert "FP64 [1]" in cli("put", name, "two.safetensors", "--key", "b")


@pytest.mark.parametrize("suffix", ["safetensors", "parquet"])
@pytest.mark.parametrize("count", [0, 70_001])
def test_a_table_goes_out_and_comes_back(server, name, cli, suffix, count):
    rng, file = np.random.default_rng(0), f"t.{suffix}"
    values = {
        "flag": rng.random(count) < 0.5,
        "grid": rng.random((count, 8, 5)).astype(np.float16),
        "n": np.arange(count),
    }
    schema = {"flag": {"datatype": "BOOL"}, "grid": {"datatype": "FP16", "shape": [8, 5]}, "n": {"datatype": "INT64"}}
    table = Remote(server, name, schema, key_datatype="UINT64")
    table.verb("upsert", values, keys=(keys := ~np.arange(count, dtype=np.uint64)))
    cli("get", name, file, "--table")
    if suffix == "parquet":
        assert pq.read_table(file).slice(0, 9).to_pydict() == {
            column: each[:9].tolist() for column, each in {"key": keys, **values}.items()
        }
    else:
        loaded = safetensors.numpy.load_file(file)
        assert all(np.array_equal(loaded[column], each) for column, each in {"key": keys, **values}.items())
    assert f"has {count} rows" in cli("put", f"{name}2", file, "--table")
    copy = server.get(f"/v2/tables/{name}2/rows").outputs
    for output, each in server.get(f"{table.path}/rows").outputs.items():
        np.testing.assert_array_equal(copy[output], each, strict=True)


def test_parquet_as_other_tools_write_it(server, name, cli):
    pq.write_table(
        pa.table({"id": pa.array([7, 8], pa.int32()), "v": [[1.0, 2.0], [3.0, 4.0]]}), "t.parquet", row_group_size=1
    )
    assert "--key which of id, v" in cli("put", name, "t.parquet", "--table", code=1)
    assert "--table" in cli("put", name, "t.parquet", code=2)
    cli("put", name, "t.parquet", "--table", "--key", "id")
    assert Remote(server, name).contents() == {7: {"v": [1, 2]}, 8: {"v": [3, 4]}}
    docs_table(server, f"{name}2")
    assert "no column 'v'" in cli("put", f"{name}2", "t.parquet", "--table", "--key", "id", code=1)


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ([[1.0], [2.0, 3.0]], "in row 2, 'c' has a list of 2, where others have 1"),
        ([[1], None], "in row 2, 'c' is missing"),
        ([[1], [None]], "in row 2, 'c' lacks a number"),
        ([b"a", b"\xff"], "in row 2, c: b'\\xff' is not valid UTF-8"),
        (pa.array([1, 2], pa.duration("s")), "--skip c"),
    ],
)
def test_a_bad_file_makes_no_table(server, name, cli, column, words):
    pq.write_table(pa.table({"key": [1, 2], "c": column}), "t.parquet")
    assert words in cli("put", name, "t.parquet", "--table", code=1)
    safetensors.numpy.save_file({"key": np.arange(2), "c": np.ones(3)}, "t.safetensors")
    assert "2 keys" in cli("put", name, "t.safetensors", "--table", code=1)
    assert server.get(f"/v2/tables/{name}").status == 404


def test_parquet_says_what_to_install(server, name, cli, monkeypatch):
    docs_table(server, name)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "opserve._cli.table_files.parquet", raising=False)
    assert "pip install pyarrow" in cli("get", name, "t.parquet", "--table", code=1)


def test_a_backup_restores_every_datatype(server, name, cli):
    kinds = (bfloat16, np.float16, bool, np.uint64, np.complex64, np.complex128)
    tensors = [np.arange(6).reshape(2, 3).astype(kind) for kind in kinds]
    for tensor in (*tensors, np.array(1.5, bfloat16), np.zeros((0, 2))):
        server.put(name, tensor)
        file = "t.safetensors"
        if tensor.dtype == np.complex128:
            assert "no other program reads COMPLEX128" in cli("get", name, file, code=1)
            file = "t.npy"
        cli("get", name, file)
        cli("put", f"{name}2", file)
        np.testing.assert_array_equal(server.fetch(f"{name}2"), tensor, strict=True)
