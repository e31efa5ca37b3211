"""Tables from files in the models folder."""

import numpy as np
import safetensors.numpy
from ml_dtypes import bfloat16

from tests.support.server import Server

TABLE = np.arange(6, dtype=np.float32).reshape(3, 2)


def problems(server):
    return {row["name"]: row["reason"] for row in server.post("/v2/repository/index").json}


def test_files_are_read_only_tensors(tmp_path):
    np.save(tmp_path / "plain.npy", TABLE)
    np.save(tmp_path / "odd.npy", np.asfortranarray(TABLE).astype(">f4"))
    keys = {"w": TABLE, "layer.0": TABLE.astype(bfloat16), "flags": TABLE > 2, "n": np.array(7, np.uint8)}
    safetensors.numpy.save_file(keys, tmp_path / "set.safetensors", {"note": "text"})
    with Server("--models", tmp_path) as server:
        for name, expected in {"plain": TABLE, "odd": TABLE, **{f"set.{key}": keys[key] for key in keys}}.items():
            assert (server.fetch(name).dtype, server.fetch(name).tolist()) == (expected.dtype, expected.tolist())
        assert server.op("sum", x="@set.w", backend="ort-cpu").out == 15
        update = {"x": "@plain", "index": np.array([0]), "updates": TABLE[0]}
        for reply in (server.put("plain", TABLE), server.delete("plain"), server.op("scatter_nd_add_", **update)):
            assert reply.is_error(409, "conflict", "read-only")
        assert server.op("scatter_nd_add", out="@copy", **update).status == 200


def test_bad_files_are_reported_and_the_rest_served(tmp_path):
    np.save(tmp_path / "a.b.npy", TABLE)
    np.save(tmp_path / "bad name.npy", TABLE)
    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    safetensors.numpy.save_file({"b": TABLE, "c": TABLE, "d/e": TABLE}, tmp_path / "a.safetensors")
    (tmp_path / "short.safetensors").write_bytes(safetensors.numpy.save({"w": TABLE})[:-1])
    (tmp_path / "pointer.safetensors").write_text("version 1 of a large-file pointer")
    (tmp_path / "empty.npy").touch()
    with Server("--models", tmp_path) as server:
        assert [tensor["name"] for tensor in server.get("/v2/tensors").json["tensors"]] == ["a.c"]
        found = problems(server)
    assert set(found) == {"a.b", "bad name", "pickled", "a.d/e", "short.w", "pointer", "empty"}
    assert found["a.b"] == "a.b.npy and a.safetensors claim the same name"


def test_reloading_a_file(tmp_path):
    with Server("--models", tmp_path) as server:
        versions = set()
        for value in (1, 2):
            np.save(tmp_path / ".new.npy", np.array([value]))
            (tmp_path / ".new.npy").replace(tmp_path / "t.npy")
            assert server.post("/v2/repository/models/t/load").status == 200
            assert server.fetch("t").tolist() == [value]
            versions.add(server.get("/v2/tensors/t/metadata").json["version"])
        assert len(versions) == 2
        (tmp_path / "t.npy").unlink()
        (tmp_path / "t.npy").write_text("damaged")
        assert server.post("/v2/repository/models/t/load").is_invalid("t.npy")
        assert server.fetch("t").tolist() == [2]
        assert server.post("/v2/repository/models/t/unload").status == 200
        assert server.get("/v2/tensors/t").status == 404


def test_a_stored_tensor_wins_over_a_file(tmp_path):
    with Server("--data", tmp_path / "data") as server:
        server.put("t", TABLE)
    np.save(tmp_path / "t.npy", np.zeros(1))
    with Server("--data", tmp_path / "data", "--models", tmp_path) as server:
        assert server.fetch("t").shape == (3, 2)
        assert server.delete("t").status == 200
        assert server.fetch("t").shape == (1,)


def test_a_mapped_table_is_read_beyond_byte_2_to_the_32(tmp_path, backend):
    table = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (20_000_000, 64))
    rows = np.array([2**23 + 1, 2**24 + 1, 19_999_999], np.int32)
    table[rows] = expected = np.arange(192, dtype=np.float32).reshape(3, 64)
    table.flush()
    with Server("--models", tmp_path, "--max-memory-bytes", 10**6) as server:
        np.testing.assert_array_equal(server.op("gather", x="@big", indices=rows, backend=backend).out, expected)
        index = np.int32([[2**24 + 1, 1]])
        assert server.op("gather_nd", x="@big", index=index, backend=backend).out.tolist() == [65]
        bag = server.op("embedding_bag", x="@big", indices=rows, offsets=np.array([0]), backend=backend)
        np.testing.assert_array_equal(bag.out[0], expected.sum(axis=0))
