"""Each body form, as people really send it, and as they get it wrong."""

import gzip
import io
import json
import socket
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support.server import HEADER_LENGTH, InProcess, Server, binary_request, json_tensor, npy

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
ROW_SUMS = [3, 12]
SUM = "/v2/ops/sum?dims=1"
AS_JSON = json.dumps({"inputs": [json_tensor("x", MATRIX.tolist())]}, indent=1)


def npy_version(array, version):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def npy_with_header(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


GOOD_BODIES = {
    "npy": npy(MATRIX),
    "fortran": npy(np.asfortranarray(MATRIX)),
    "big-endian": npy(np.asfortranarray(MATRIX).astype(">f4")),
    "npy 2": npy_version(MATRIX, (2, 0)),
    "npy 3": npy_version(MATRIX, (3, 0)),
    "nested json": AS_JSON.encode(),
    "bom and crlf": b"\xef\xbb\xbf" + AS_JSON.replace("\n", "\r\n").encode(),
    "lower case": AS_JSON.replace("FP32", "fp32").encode(),
    "sizes with a point": json.dumps({"inputs": [json_tensor("x", MATRIX.tolist(), shape=[2.0, 3.0])]}).encode(),
    "flat json": json.dumps({"inputs": [json_tensor("x", list(range(6)), shape=[2, 3])]}).encode(),
}


@pytest.mark.parametrize("body", GOOD_BODIES.values(), ids=GOOD_BODIES)
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "application/json"])
def test_the_bytes_decide_the_form(server, body, content_type):
    assert server.post(SUM, body, {"Content-Type": content_type} if content_type else {}).out.tolist() == ROW_SUMS


@pytest.mark.parametrize(("coding", "compress"), [("GZIP", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(server, coding, compress):
    body, headers = binary_request({"x": np.tile(MATRIX, 100_000)})
    headers["Content-Encoding"] = coding
    assert server.post(SUM, compress(body), headers).out.tolist() == [300_000, 1_200_000]
    assert server.post(SUM, compress(body)[:-9], headers).is_invalid("not valid")
    assert server.post(SUM, body, headers).is_invalid("not valid")


def test_a_chunked_body(server):
    body = npy(MATRIX)
    assert server.post(SUM, iter([body[:5], body[5:]])).out.tolist() == ROW_SUMS


def test_a_form_from_curl(server, tmp_path):
    np.save(tmp_path / "x.npy", MATRIX)
    np.save(tmp_path / "i.npy", [2, 0])
    form = ["-F", "x=@x.npy", "-F", "indices=@i.npy", "-F", "axis=1"]
    subprocess.run(["curl", "-sSf", *form, f"{server.url}/v2/ops/gather", "-o", "out.npy"], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npy").tolist() == [[2, 0], [5, 3]]


def form(*parts):
    head = b'--b\r\nContent-Disposition: form-data; name="%s"; filename="f"\r\n\r\n'
    return b"".join(head % name + content + b"\r\n" for name, content in parts) + b"--b--\r\n"


def test_a_form_without_its_content_type(server):
    assert server.post(SUM, form((b"x", npy(np.tile(MATRIX, 100_000))))).out.tolist() == [300_000, 1_200_000]


def test_mixed_and_unaligned_tensors(server):
    header = {
        "inputs": [
            {"name": "index", "datatype": "INT32", "shape": [1, 1], "parameters": {"binary_data_size": 4}},
            json_tensor("updates", [5], "FP64"),
            {"name": "x", "datatype": "FP64", "shape": [2], "parameters": {"binary_data_size": 16}},
        ]
    }
    text = json.dumps(header).encode()
    body = text + np.int32(1).tobytes() + np.float64([1, 2]).tobytes()
    assert server.post("/v2/ops/scatter_nd_add", body, {HEADER_LENGTH: len(text)}).out.tolist() == [1, 7]


def test_kserves_habits(server):
    empty = {"name": "x", "datatype": "FP32", "shape": [0], "data": None, "parameters": {"binary_data_size": 0}}
    reply = server.post("/v2/models/ops.sum/infer", {"id": "abc", "model_name": "ops.sum", "inputs": [empty]})
    assert (reply.json["id"], reply.json["model_name"], reply.out) == ("abc", "ops.sum", 0)
    assert "parameters" not in reply.json["outputs"][0]


def test_any_nonzero_bool_byte_is_true(server, backend):
    x = np.array([0, 1, 2, 255], np.uint8).view(bool)
    assert server.op("sum", x=x, backend=backend).out == 3
    assert server.op("bitwise_not", x=x, backend=backend).out.tobytes() == b"\1\0\0\0"


def test_non_finite_numbers_in_json(server):
    body = '{"inputs": [{"name": "x", "datatype": "FP16", "shape": [4], "data": [NaN, "Infinity", -Infinity, 0.5]}]}'
    reply = server.post("/v2/ops/sum?dims=1", body.replace("[4]", "[4, 1]"))
    assert reply.json["outputs"][0]["data"] == ["NaN", "Infinity", "-Infinity", 0.5]


@pytest.mark.parametrize(
    ("accept", "from_npy", "from_binary"),
    [
        ("*/*", "application/x-npy", "application/octet-stream"),
        ("application/json, text/plain, */*", "application/x-npy", "application/octet-stream"),
        ("Application/JSON", "application/json", "application/json"),
        ("application/json;q=0.5, application/x-npy", "application/x-npy", "application/x-npy"),
    ],
)
def test_accept_chooses_the_reply(server, accept, from_npy, from_binary):
    for (body, headers), expected in (((npy(MATRIX), {}), from_npy), (binary_request({"x": MATRIX}), from_binary)):
        reply = server.post(SUM, body, headers | {"Accept": accept})
        assert (reply.headers["content-type"], reply.out.tolist()) == (expected, ROW_SUMS)


@pytest.mark.parametrize(
    ("dtype", "accept"),
    [(bfloat16, "application/json"), (bfloat16, "application/x-npy"), (complex, "application/json")],
)
def test_a_result_that_the_form_cannot_hold(server, dtype, accept):
    body, headers = binary_request({"x": MATRIX.astype(dtype)})
    assert server.post(SUM, body, headers | {"Accept": accept}).is_error(406, "unsupported")


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (json_tensor("x", [1, 2, 3], shape="3"), "shape must be a list"),
        (json_tensor("x", [1], shape=[-1]), "shape must be a list"),
        (json_tensor("x", [], shape=[2**32, 2**32]), "too large"),
        (json_tensor("x", [], shape=[0, 2**62]), "too large"),
        (json_tensor("x", [], shape=[2**20, 2**20]), "data has 0"),
        (json_tensor("x", [1], shape=[1] * 33), "rank 33"),
        (json_tensor("x", [[1, 2, 3], [4]], shape=[2, 2]), "ragged"),
        (json_tensor("x", [[1, 2], [3, 4], [5, 6]], shape=[2, 3]), "not nested as shape"),
        (json_tensor("x", [1, [2]], shape=[2]), "holds [2]"),
        (json_tensor("x", [1.5], "INT64"), "1.5"),
        (json_tensor("x", [2**63], "INT64"), "does not fit INT64"),
        (json_tensor("x", [-1], "UINT8"), "does not fit UINT8"),
        (json_tensor("x", [1e39]), "does not fit FP32"),
        (json_tensor("x", [10**400], "FP64"), "does not fit FP64"),
        (json_tensor("x", [1, None]), "null"),
        (json_tensor("x", ["1"]), "'1'"),
        (json_tensor("x", [True]), "True"),
        (json_tensor("x", [2], "BOOL"), "not BOOL"),
        (json_tensor("x", [1], "BF16"), "binary only"),
        (json_tensor("x", [1], "FLOAT"), "datatype must be one of"),
        (json_tensor("x", ["a"], "BYTES"), "does not take BYTES"),
        (json_tensor("x", ["\ud800"], "BYTES"), "not valid Unicode"),
        (json_tensor("\ud800", [1]), "has no argument"),
        ({"name": "x", "datatype": "FP32", "shape": [1]}, "neither data nor"),
        ({"datatype": "FP32"}, "with a name"),
    ],
)
def test_bad_json_tensors(server, tensor, words):
    assert server.post("/v2/ops/sum", {"inputs": [tensor]}).is_invalid(words)
    assert server.post(SUM, npy(MATRIX)).out.tolist() == ROW_SUMS


BAD_BODIES = [
    (b"{", "JSON is not valid"),
    (b"[1]", "must be an object"),
    (b"[" * 100_000, "nested too deeply"),
    (b'{"inputs": [], "inputs": []}', "appears twice"),
    (b'{"x": [1]}', "tensors go under inputs"),
    (b'{"parameters": {"x": 1e999}}', "does not fit FP64"),
    (json.dumps({"inputs": [json_tensor("x", [1])] * 2}).encode(), "two inputs are named 'x'"),
    (json.dumps({"inputs": [json_tensor("x", [1])], "outputs": [{"name": "y"}]}).encode(), "no output 'y'"),
    (json.dumps({"inputs": [json_tensor("x", [1])], "parameters": {"x": 1}}).encode(), "both as an input and"),
    (b"", "needs the tensor 'x'"),
    (npy(MATRIX)[:-1], "takes 24 bytes, but 23"),
    (npy(MATRIX) + b"\0", "takes 24 bytes, but 25"),
    (npy(MATRIX)[:20], "header cannot be read"),
    (npy_with_header(b"{'descr': '<f4', 'shape': (((\n"), "header cannot be read"),
    (npy_with_header(b"{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}\n"), "shape must be"),
    (npy(np.array([{}], object), allow_pickle=True), "pickled"),
    (npy(MATRIX.astype(bfloat16)), "BF16"),
    (npy(np.zeros(2, "datetime64[s]")), "not a supported datatype"),
    (npy(np.zeros(2, [("a", "f4")])), "not a supported datatype"),
    (npz(x=MATRIX), ".npz"),
    (gzip.compress(npy(MATRIX), mtime=0), "Content-Encoding"),
    (form((b"x", npy(MATRIX)))[:-12], "closing boundary"),
    (form((b"x", npy(MATRIX)), (b"x", npy(MATRIX))), "two parts"),
    (form((b"x", b"1,2,3")), "not a .npy file"),
]


@pytest.mark.parametrize(("body", "words"), BAD_BODIES, ids=[words for _, words in BAD_BODIES])
def test_bad_bodies(server, body, words):
    assert server.post("/v2/ops/sum", body).is_invalid(words)


def test_bad_binary_framing(server):
    body, headers = binary_request({"x": MATRIX})
    assert server.post(SUM, body + b"\0", headers).is_invalid("1 bytes are left over")
    assert server.post(SUM, body[:-1], headers).is_invalid("only 23 bytes are left")
    for length in ("-1", "ten", str(len(body) + 1)):
        assert server.post(SUM, body, {HEADER_LENGTH: length}).is_invalid(HEADER_LENGTH)
    assert server.post(SUM, body, headers | {"Content-Encoding": "br"}).is_error(400, "unsupported", "br")


def test_limits():
    with Server("--max-request-bytes", 100_000, env={"OPSERVE_MAX_MEMORY_BYTES": "1000000"}) as server:
        large = npy(np.zeros(10_000_000, np.uint8))
        assert server.post("/v2/ops/sum", large).is_error(413, "too_large", "100000")
        assert server.post("/v2/ops/sum", iter([large])).is_error(413, "too_large")
        assert server.post("/v2/ops/sum", gzip.compress(large), {"Content-Encoding": "gzip"}).is_error(413, "too_large")
        assert server.post("/v2/ops/sum", None, {"Content-Length": 2**40}).is_error(413, "too_large")
        scatter = {"index": np.array([0]), "updates": np.array(1, np.uint8)}
        assert server.op("scatter_nd", **scatter, shape=[1_000_000]).out.sum() == 1
        assert server.op("scatter_nd", **scatter, shape=[1_000_001]).is_error(413, "too_large", "1000001 bytes")


@pytest.mark.thorough
def test_health_answers_while_large_json_is_read_and_written(server):
    values = np.random.default_rng(0).random(3_000_000)
    body = json.dumps({"inputs": [json_tensor("x", values.tolist(), "FP64", [len(values), 1])]}).encode()
    waits = []
    with ThreadPoolExecutor(1) as sender:
        pending = sender.submit(server.post, SUM, body)
        while not pending.done():
            started = time.monotonic()
            assert server.get("/v2/health/live").status == 200
            waits.append(time.monotonic() - started)
            time.sleep(0.02)
    np.testing.assert_array_equal(pending.result().out, values)
    assert max(waits) < 1


def raw_request(x, extra=""):
    body = npy(x)
    return f"POST {SUM} HTTP/1.1\r\nhost: 127.0.0.1\r\n{extra}content-length: {len(body)}\r\n\r\n".encode(), body


def read_reply(stream):
    status = stream.readline()
    headers = dict(line.decode().strip().split(": ") for line in iter(stream.readline, b"\r\n"))
    return int(status.split()[1]), stream.read(int(headers.get("content-length", 0)))


def test_large_and_small_requests_share_a_connection(server):
    tensors = [np.full((2, size), n, np.int32) for n, size in enumerate([300_000, 1, 4080, 4096, 9000, 2, 700_000])]
    with socket.create_connection(("127.0.0.1", server.port)) as link, link.makefile("rb") as stream:
        link.sendall(b"".join(part for x in tensors for part in raw_request(x)))  # All at once: pipelined.
        for x in tensors:
            assert np.load(io.BytesIO(read_reply(stream)[1])).tolist() == x.sum(axis=1).tolist()
        head, body = raw_request(tensors[-1], "expect: 100-continue\r\nconnection: close\r\n")
        link.sendall(head)
        assert read_reply(stream)[0] == 100
        link.sendall(body)
        assert (read_reply(stream)[0], stream.read()) == (200, b"")


def test_an_abandoned_upload_gives_its_memory_back():
    with InProcess(max_memory_bytes=10_000_000) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as link:
            link.sendall(b"PUT /v2/tensors/t HTTP/1.1\r\ncontent-length: 9000000\r\n\r\n" + bytes(8_000_000))
        deadline = time.monotonic() + 30
        while server.op("full", shape=[9_000_000], value=True, out="@t").status != 200:
            assert time.monotonic() < deadline
        assert server.fetch("t").all()


def test_it_works_without_uvloop():
    code = "import sys; sys.modules['uvloop'] = None; from opserve._cli import main; main()"
    x = np.arange(1 << 20)
    with Server(command=[sys.executable, "-c", code]) as server:
        np.testing.assert_array_equal(server.op("add", x=x, y=1).out, x + 1)


@pytest.mark.parametrize("order", "<>")
def test_a_file_of_text_that_is_not_unicode(server, order):
    file = npy(np.array(["a", "é"], f"{order}U1"))
    as_json = {"Accept": "application/json"}
    assert server.post("/v2/models/text/infer", file, as_json).json["outputs"][0]["data"] == ["aa", "éé"]
    assert server.post("/v2/models/text/infer", file[:-4] + b"\x7f" * 4).is_invalid("0x7f7f7f7f", "Unicode")


def test_requests_that_differ_only_in_their_id_each_get_their_own(server):
    def send(header):
        body = header.encode() + np.ones(2).tobytes()
        return server.post("/v2/ops/sum", body, {HEADER_LENGTH: str(len(header))})

    inputs = '"inputs":[{"name":"x","datatype":"FP64","shape":[2],"parameters":{"binary_data_size":16}}]'
    for spelt in ("a-1", "b-2", "___", r"a\"b", r"\u00e9", ""):
        for header in (f'{{"id":"{spelt}",{inputs}}}', f'{{{inputs},"id":"{spelt}"}}'):
            reply = send(header)
            assert (reply.json["id"], reply.out) == (json.loads(f'"{spelt}"'), 2)
    assert send(f'{{"id":"a",{inputs},"id":"b"}}').is_invalid("twice")
