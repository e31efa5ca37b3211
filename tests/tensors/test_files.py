"""Tables from files in the models folder."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy
from ml_dtypes import bfloat16

from tests.support.server import Server, head, wait_until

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
        assert [tensor["name"] for tensor in server.get("/v2/tensors").json["tensors"]] == ["a.c", "a.d_e"]
        found = problems(server)
    assert set(found) == {"a.b", "bad name", "pickled", "short.w", "pointer", "empty"}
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


@pytest.mark.thorough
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


def write_by_hand(path, entries, data_at):
    """Write a safetensors file that holds only `data_at`, bytes by their offset. The rest is a hole."""
    header = json.dumps(entries).encode().ljust(1000)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for offset, data in data_at.items():
            file.seek(8 + len(header) + offset)
            file.write(data)


def test_a_tensor_far_into_a_safetensors_file(tmp_path):
    far = 5_000_000_000
    entries = {
        "filler": {"dtype": "U8", "shape": [far], "data_offsets": [0, far]},
        "w": {"dtype": "F32", "shape": [3, 2], "data_offsets": [far, far + 24]},
        "small": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [far + 24, far + 26]},
        "backwards": {"dtype": "U8", "shape": [0], "data_offsets": [9, 1]},
    }
    write_by_hand(tmp_path / "big.safetensors", entries, {far: TABLE.tobytes() + b"88"})
    with Server("--models", tmp_path) as server:
        np.testing.assert_array_equal(server.fetch("big.w"), TABLE)
        found = problems(server)
    assert set(found) == {"big.small", "big.backwards"}
    assert "'F8_E4M3' is not supported" in found["big.small"]


def test_every_safetensors_key_gets_a_name_that_the_list_shows(tmp_path):
    keys = ["onnx::MatMul_7", "params/embed", "a_b", "a/b", "a:b", "权重", "偏置", "k" * 200, "k" * 201]
    safetensors.numpy.save_file({key: np.array(n) for n, key in enumerate(keys)}, tmp_path / "t.safetensors")
    with Server("--models", tmp_path) as server:
        names = {each.get("key", each["name"][2:]): each["name"] for each in server.get("/v2/tensors").json["tensors"]}
        assert [server.op("sum", x=f"@{names[key]}").out for key in keys] == list(range(len(keys)))
    assert [names[key] for key in keys[:4]] == ["t.onnx__MatMul_7", "t.params_embed", "t.a_b", "t.a_b-c14cddc0"]


def test_shards_and_lone_weights_in_a_folder(tmp_path):
    for folder in ("enc", "lone", "escaping"):
        (tmp_path / folder).mkdir()
    shards = {"one.safetensors": {"a": TABLE}, "two.safetensors": {"b": TABLE + 1, "taken": TABLE}}
    for file, tensors in shards.items():
        safetensors.numpy.save_file(tensors, tmp_path / "enc" / file)
    weight_map = {key: file for file, tensors in shards.items() for key in tensors}
    weight_map |= {"absent": "one.safetensors", "c": "three.safetensors"}
    (tmp_path / "enc/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "escaping/model.safetensors.index.json").write_text('{"weight_map": {"a": "../enc/one.safetensors"}}')
    safetensors.numpy.save_file({"w": TABLE}, tmp_path / "lone/model.safetensors")
    np.save(tmp_path / "enc.taken.npy", np.array(7))
    with Server("--models", tmp_path) as server:
        assert [server.fetch(name).sum() for name in ("enc.a", "enc.b", "enc.taken", "lone.w")] == [15, 21, 7, 15]
        assert set(problems(server)) == {"enc.absent", "enc/three.safetensors", "enc.taken", "escaping"}
        assert server.post("/v2/repository/models/enc/unload").status == 200
        assert server.get("/v2/tensors/enc.a").status == 404


@pytest.mark.parametrize("new", [TABLE + 1, np.int8([1]), np.ones((9000, 9))], ids=["same size", "smaller", "larger"])
@pytest.mark.thorough
def test_a_file_that_is_overwritten_in_place_gives_the_new_table_or_an_error(tmp_path, new):
    np.save(path := tmp_path / "t.npy", TABLE if new.shape == TABLE.shape else np.ones((1000, 8)))
    with Server("--models", tmp_path) as server:
        assert server.op("sum", x="@t").status == 200
        path.write_bytes(b"")
        assert server.op("sum", x="@t").is_error(409, "conflict", "t.npy")
        np.save(path, new)
        assert server.op("sum", x="@t").out == new.sum()
        np.save(path, new * 2)
        np.testing.assert_array_equal(server.fetch("t"), new * 2, strict=True)


@pytest.mark.parametrize("parameters", [{}, {"out": "@copy"}])
@pytest.mark.thorough
def test_a_file_that_shrinks_under_a_kernel_fails_only_that_request(tmp_path, parameters):
    shrinking = f"""
import os, opserve._cli
from opserve_kernels._native.kernels import KERNELS
def shrink_first(out, x, real=KERNELS["sum"], **settings):
    if x.size > 1000:
        os.truncate({str(tmp_path / "t.npy")!r}, 0)
    real(out, x, **settings)
KERNELS["sum"] = shrink_first
opserve._cli.main()
"""
    np.save(tmp_path / "t.npy", np.ones(1 << 22, np.float32))
    with Server("--models", tmp_path, command=[sys.executable, "-c", shrinking]) as server:
        assert server.op("sum", x="@t", **parameters).is_error(409, "conflict", "t.npy")
        assert server.get("/v2/tensors/copy").status == 404
        np.save(tmp_path / "t.npy", TABLE)
        assert server.op("sum", x="@t").out == 15


def test_a_download_is_cut_off_when_its_file_is_overwritten(tmp_path):
    np.save(tmp_path / "t.npy", np.zeros(1 << 26, np.uint8))
    with Server("--models", tmp_path) as server, server.socket(head("GET", "/v2/tensors/t")) as link:
        assert link.recv(12) == b"HTTP/1.1 200"
        np.save(tmp_path / "t.npy", np.full(1 << 26, 255, np.uint8))
        rest = b"".join(iter(lambda: link.recv(1 << 20), b""))
        assert len(rest) < 1 << 26
        assert b"\xff" not in rest
        wait_until(lambda: "overwritten in place" in server.log)
