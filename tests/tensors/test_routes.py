"""Resident tensors over HTTP."""

import gzip
import json

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.server import InProcess, binary_request, json_tensor, npy

TABLE = np.arange(6, dtype=np.float32).reshape(3, 2)
LARGE = np.arange(3_000_001, dtype=np.float64)
FORM = b'--b\r\nContent-Disposition: form-data; name="any"; filename="f"\r\n\r\n' + npy(LARGE) + b"\r\n--b--\r\n"
BINARY, FRAMING = binary_request({"odd": LARGE})
UPLOADS = {
    "npy": lambda: (npy(LARGE), {}),
    "big-endian": lambda: (npy(LARGE.astype(">f8")), {}),
    "binary": lambda: (BINARY, FRAMING),
    "form": lambda: (FORM, {}),
    "chunked": lambda: (iter([BINARY[:7], BINARY[7:]]), FRAMING),
    "gzip": lambda: (gzip.compress(FORM, 1), {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("upload", UPLOADS.values(), ids=UPLOADS)
def test_any_body_form_uploads(server, name, upload):
    version = server.send("PUT", f"/v2/tensors/{name}", *upload()).version
    assert server.op("scatter_nd_update_", x=f"@{name}", index=np.array([0]), updates=0).version == version + 1
    np.testing.assert_array_equal(server.fetch(name), LARGE)
    assert server.delete(name).status == 200


@pytest.mark.parametrize("tensor", [np.float32(3), np.zeros((0, 2), np.int8), TABLE.astype(bfloat16), TABLE > 2])
def test_small_tensors_come_back_as_they_went(server, name, tensor):
    version = server.put(name, np.asarray(tensor)).version
    reply = server.get(f"/v2/tensors/{name}")
    assert (reply.out.dtype, reply.out.shape, reply.out.tobytes()) == (tensor.dtype, tensor.shape, tensor.tobytes())
    assert reply.json["parameters"] == {"versions": f"{name}:{version}"}


def test_metadata_and_other_reply_forms(server, name):
    reply = server.send("PUT", f"/v2/tensors/{name}", {"inputs": [json_tensor("x", TABLE.tolist())]})
    assert (reply.json["outputs"], reply.headers["Opserve-Version"]) == ([], str(reply.version))
    metadata = {"name": name, "datatype": "FP32", "shape": [3, 2], "version": reply.version}
    assert server.get(f"/v2/tensors/{name}/metadata").json == metadata
    assert metadata in server.get("/v2/tensors").json["tensors"]
    for accept in ("application/json", "application/x-npy"):
        reply = server.get(f"/v2/tensors/{name}", {"Accept": accept})
        assert (reply.headers["content-type"], reply.out.tolist()) == (accept, TABLE.tolist())


def test_bad_uploads(server, name):
    path = f"/v2/tensors/{name}"
    assert server.send("PUT", path).is_invalid("one tensor")
    assert server.send("PUT", path, *binary_request({"a": TABLE, "b": TABLE})).is_invalid("not 2")
    assert server.send("PUT", path, npy(np.array(["a"]))).is_invalid("BYTES")
    assert server.put(name, TABLE, "?if_versoin=0").is_invalid("did you mean 'if_version'")
    for bad in (".hidden", "a%20b", "a%0A", "x" * 129, "%C3%A9"):
        assert server.put(bad, TABLE).is_invalid("cannot name a tensor")
    assert server.get(path).is_error(404, "not_found", name)
    assert server.delete(name).is_error(404, "not_found")
    assert server.op("sum", x=f"@{name}").is_error(404, "not_found")


def test_any_tensor_argument_may_be_resident(server, name, backend):
    table, ids = server.put(name, TABLE).version, server.put(f"{name}.ids", np.array([2, 0])).version
    reply = server.op("gather", x=f"@{name}", indices=f"@{name}.ids", backend=backend)
    assert reply.out.tolist() == [[4, 5], [0, 1]]
    assert reply.headers["Opserve-Versions"] == f"{name}:{table},{name}.ids:{ids}"
    assert server.post(f"/v2/ops/gather?x=@{name}", npy(np.array([1]))).out.tolist() == [[2, 3]]
    server.put(name, TABLE[1])
    assert server.infer("two", a=f"@{name}", b=TABLE[2]).outputs["sum"].tolist() == [6, 8]
    assert server.infer("double", x=TABLE[0], out=f"@{name}").is_invalid("writes no resident")


def test_writes(server, name, backend):
    at = f"@{name}"
    made = server.op("full", shape=[3, 2], value=1, datatype="INT8", out=at, if_version=0, backend=backend)
    assert (made.json["outputs"], made.json["parameters"]["backend"]) == ([], backend)
    added = server.op(
        "scatter_nd_add_", x=at, index=np.array([[0], [-3]]), updates=np.int8([[1, 2]] * 2), backend=backend
    )
    assert (added.version, added.json["parameters"]["backend"]) == (made.version + 1, "native")
    assert server.op("sum", x=at, dims=1, out=at).version == made.version + 2
    assert server.fetch(name).tolist() == [8, 2, 2]
    server.op("equal_", x=at, y=2)
    assert server.fetch(name).tolist() == [False, True, True]
    assert server.post(f"/v2/ops/logical_not?out={at}", npy(np.ones(1))).json["outputs"] == []


def test_one_tensor_as_both_x_and_updates(server, name):
    server.put(name, np.array([1, 2, 3]))
    server.op("scatter_nd_add_", x=f"@{name}", index=np.array([[1], [2], [0]]), updates=f"@{name}")
    assert server.fetch(name).tolist() == [4, 3, 5]


def test_a_refused_write_changes_nothing(server, name):
    version, at = server.put(name, TABLE).version, f"@{name}"
    update = {"x": at, "updates": TABLE[:2]}
    assert server.op("scatter_nd_add_", index=np.array([[0], [3]]), **update).is_invalid("index[1, 0] is 3")
    update["index"] = np.array([[0], [1]])
    assert server.op("scatter_nd_add_", if_version=version + 1, **update).is_error(
        409, "conflict", f"version {version}"
    )
    assert server.op("scatter_nd_add_", out="@other", **update).is_invalid("cannot also write")
    assert server.op("scatter_nd_add", out=name, **update).is_invalid('"@name"')
    assert server.op("scatter_nd_add", if_version=version, **update).is_invalid("if_version is for")
    assert server.op("equal_", x=at, y=np.zeros((2, 3, 2))).is_invalid("cannot put")
    assert server.put(name, TABLE + 1, "?if_version=0").is_error(409, "conflict")
    assert server.delete(f"{name}?if_version={version + 1}").is_error(409, "conflict")
    assert server.get(f"/v2/tensors/{name}/metadata").json["version"] == version
    assert server.fetch(name).tolist() == TABLE.tolist()


def test_a_name_never_has_a_version_twice(server, name):
    versions = [step().version for step in [lambda: server.put(name, TABLE), lambda: server.delete(name)] * 3]
    assert versions == sorted(set(versions))


def test_a_repeated_key_gets_the_first_reply(server, name):
    server.put(name, np.zeros(1))

    def add(amount, **parameters):
        inputs = {"index": np.array([[0]]), "updates": np.array([amount])}
        body, headers = binary_request(inputs, {"x": f"@{name}", **parameters})
        return server.post("/v2/ops/scatter_nd_add_", body, headers | {"Idempotency-Key": name})

    assert add(1.0, if_version=2**40).status == 409  # A refusal does not use the key up.
    first = add(1.0)
    assert add(1.0, timeout=10**9).body == first.body
    assert add(2.0).is_error(409, "conflict", "Idempotency-Key")
    assert server.put(f"{name}.other", TABLE, headers={"Idempotency-Key": name}).is_error(409, "conflict")
    assert server.fetch(name).tolist() == [1]
    assert len({server.delete(name, {"Idempotency-Key": f"{name} delete"}).version for _ in range(2)}) == 1
    assert (
        len({server.put(name, TABLE, "?if_version=0", {"Idempotency-Key": f"{name} put"}).version for _ in range(2)})
        == 1
    )
    assert server.put(name, TABLE, headers={"Idempotency-Key": "k" * 256}).is_invalid("255")


def test_the_budget():
    six = np.zeros(6_000_000, np.uint8)
    with InProcess(max_memory_bytes=10_000_000, max_request_bytes=1000) as server:
        assert server.put("a", six).status == 200
        assert server.put("b", six).is_error(413, "too_large", "only 4000000 of the 10000000")
        packed = gzip.compress(npy(six))
        assert server.send("PUT", "/v2/tensors/b", packed, {"Content-Encoding": "gzip"}).is_error(413, "too_large")
        assert server.send("PUT", "/v2/tensors/b", iter([npy(six)])).is_error(413, "too_large")
        assert server.op("bitwise_not", x="@a").is_error(413, "too_large")
        assert server.op("scatter_nd_add_", x="@a", index=np.array([0]), updates=1).status == 200
        assert server.op("full", shape=[4_000_000], value=True, out="@b").status == 200
        assert server.op("full", shape=[1], value=True, out="@c").is_error(413, "too_large")
        server.delete("a")
        assert server.put("c", six[:5_999_000]).status == 200
        assert [tensor["name"] for tensor in json.loads(server.get("/v2/tensors").body)["tensors"]] == ["b", "c"]
