"""Ops over HTTP: answers, arguments and back ends."""

import re
from urllib.parse import urljoin

import numpy as np
import pytest

from opserve_kernels._catalogue import VARIANTS
from tests.support.server import Server, binary_request, dtype_named, json_tensor, npy

NAN = float("nan")
MATRIX = np.array([[1, 2], [3, 4]], np.float32)


def test_max_finds_a_nan_anywhere(server, backend):
    for values in ([NAN, 1, 2], [1, NAN, 2], [1, 2, NAN]):
        assert np.isnan(server.op("max", x=np.array(values, np.float32), backend=backend).out)


def test_a_long_fp32_sum(server, backend):
    x = np.full((2**22, 2), 0.1, np.float32)
    assert server.op("sum", x=x[:, 0], backend=backend).out == np.float32(419430.4)
    assert server.op("sum", x=x, dims=[0], backend=backend).out[0] == np.float32(419430.4)


def test_integers_stay_exact_in_json(server, backend):
    reply = server.post(f"/v2/ops/sum?backend={backend}", {"inputs": [json_tensor("x", [2**53 + 1, 0], "INT64")]})
    assert reply.json["outputs"] == [{"name": "out", "datatype": "INT64", "shape": [], "data": [9007199254740993]}]
    assert server.post(f"/v2/ops/equal?y={2**53 + 1}", npy(np.array([2**53, 2**53 + 1]))).out.tolist() == [False, True]


def test_an_axis_named_twice(server, backend):
    assert server.op("sum", x=MATRIX, dims=[1, -1], backend=backend).is_invalid("axis 1 is named twice")


def test_no_duplicate_update_is_lost(server, backend):
    x, index, updates = np.zeros((1, 8), np.float32), np.zeros((200_000, 1), int), np.ones((200_000, 8), np.float32)
    assert server.op("scatter_nd_add", x=x, index=index, updates=updates, backend=backend).out.tolist() == [
        [200_000] * 8
    ]


def test_gather_at_the_edges(server, backend):
    def gather(x, indices):
        return server.op("gather", x=np.array(x), indices=np.array(indices, int), backend=backend)

    assert gather([4, 5, 6], [3]).is_invalid("is 3")
    assert gather([4, 5, 6], [-4]).is_invalid("is -4")
    assert gather([4, 5, 6], [-1]).out.tolist() == [6]
    [nothing] = gather(np.ones((3, 2)), []).json["outputs"]
    assert (nothing["shape"], nothing["parameters"]) == ([0, 2], {"binary_data_size": 0})


def test_segments_at_the_edges(server, backend):
    def segment(mode, data, ids):
        return server.op(f"segment_{mode}", data=np.array(data, np.float32), segment_ids=np.array(ids), backend=backend)

    assert segment("max", [-5, -2, -9], [0, 0, 1]).out.tolist() == [-2, -9]
    assert segment("sum", [1, 1], [0, 1, 1]).is_invalid("[2]", "[3]")
    assert segment("sum", [1], [2**40]).is_error(413, "too_large", str(2**40 + 1))


def test_equal_has_no_epsilon(server, backend):
    assert server.op("equal", x=np.float32([2e-9]), y=np.float32([3e-9]), backend=backend).out.tolist() == [False]


def test_an_in_place_op_on_a_sent_tensor_returns_the_result(server, backend):
    x = np.array([1, 2, 3])
    reply = server.op("scatter_nd_add_", x=x, index=np.array([[1], [2], [0]]), updates=x, backend=backend)
    assert reply.out.tolist() == [4, 3, 5]
    assert server.op("equal_", x=x, y=x[:, None], backend=backend).is_invalid("[3, 3]")


@pytest.mark.parametrize(
    "kind",
    "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 BF16 FP32 FP64 COMPLEX64 COMPLEX128".split(),  # noqa: SIM905
)
def test_every_datatype_travels(server, backend, kind):
    x = np.array([0, 1, 7]).astype(dtype_named(kind))
    out = server.op("gather", x=x, indices=np.array([2, 0], np.int32), backend=backend).out
    assert (out.dtype, out.tobytes()) == (x.dtype, x[[2, 0]].tobytes())


@pytest.mark.parametrize("dims", [[1], "1", 1, "[1]", " -1 ", "1,", "(1,)", 1.0])
def test_ways_to_write_a_list(server, dims):
    assert server.op("sum", x=MATRIX, dims=dims).out.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", 10),
        ("dims=", 10),
        ("dims=0,1&keep_dim=TRUE", [[10]]),
        ("dims=0&dims=1&keep_dim=1", [[10]]),
        ("dims=0&backend=ORT-CPU&priority=1", [4, 6]),
    ],
)
def test_query_fields(server, query, expected):
    assert server.post(f"/v2/ops/sum?{query}", npy(MATRIX)).out.tolist() == expected


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("dimz=1", "did you mean 'dims'"),
        ("keep_dim=maybe", "keep_dim must be true or false, not 'maybe'"),
        ("dims=0.5", "dims must be a list"),
        ("backend=gpu", "backend must be one of"),
        ("timeout=5", "no query or form field"),
        ("opserve_later=1", "no control 'opserve_later'"),
        ("x=1", "no tensor argument is left"),
        ("%0d%0a=1", "has no argument"),
        ("%ff=1", "not UTF-8"),
    ],
)
def test_bad_query_fields(server, query, words):
    assert server.post(f"/v2/ops/sum?{query}", npy(MATRIX)).is_invalid(words)


def test_reserved_parameters_are_accepted(server):
    assert server.op("sum", x=MATRIX, timeout=10**8, priority=1, sequence_id=0, triton_x=True).out == 10


def test_bare_numbers(server):
    assert server.post("/v2/ops/less?x=2", npy(MATRIX)).out.tolist() == [[False, False], [True, True]]
    assert server.post("/v2/ops/less?x=1&y=inf").out
    assert server.op("gather", x=MATRIX, indices=1).out.tolist() == [3, 4]
    assert server.op("equal", x=MATRIX, y=[1, 2]).is_invalid("under inputs")
    assert server.op("equal", x=MATRIX, y="one").is_invalid("a tensor or a number")


def test_only_a_named_back_end_refuses():
    x = np.array([1j, 2])
    with Server("--backend", "ort-cpu") as server:
        assert server.op("sum", x=MATRIX).headers["Opserve-Backend"] == "ort-cpu"
        fallen_back = server.op("sum", x=x)
        assert (fallen_back.out, fallen_back.json["parameters"]) == (2 + 1j, {"backend": "native"})
        assert server.op("sum", x=x, backend="ort-cpu").is_error(400, "unsupported", "COMPLEX128")


def test_the_catalogue(server):
    listed = server.get("/v2/ops").json["ops"]
    assert {"sum", "less", "less_", "bitwise_invert_", "scatter_nd_add_"} <= {op["name"] for op in listed}
    assert [parameter["name"] for parameter in server.get("/v2/ops/gather").json["parameters"]] == [
        "axis",
        "batch_dims",
    ]
    assert server.get("/v2/ops/gathr").is_error(404, "not_found", "did you mean 'gather'")


@pytest.mark.parametrize("name", VARIANTS)
def test_each_ops_openapi_example_runs_as_its_metadata_says(server, name):
    operation = server.get("/openapi.json").json["paths"][f"/v2/ops/{name}"]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    outputs = server.post(f"/v2/models/ops.{name}/infer", example).json["outputs"]
    promised = server.get(f"/v2/models/ops.{name}").json["outputs"]
    assert [(o["name"], o["datatype"], len(o["shape"])) for o in outputs] == [
        (o["name"], o["datatype"], len(o["shape"])) for o in promised
    ]


def test_server_routes(server):
    assert server.get("/v2/health/live").json == {"live": True}
    assert server.get("/v2/health/ready").json == {"ready": True}
    assert "binary_tensor_data" in server.get("/v2").json["extensions"]
    assert server.get("/docs").status == 200
    assert server.get("/v2/nothing").is_error(404, "not_found")
    assert server.send("DELETE", "/v2/ops/sum").is_error(405, "invalid_argument", "DELETE")


def test_the_same_json_before_other_bytes(server, name):
    def gather(indices, query=""):
        return server.post(f"/v2/ops/gather{query}", *binary_request({"x": x, "indices": np.array(indices)}))

    for round_ in range(6):
        x = np.arange(9).reshape(3, 3) + round_
        assert gather([2, round_ % 3]).out.tolist() == x[[2, round_ % 3]].tolist()
        assert gather([0, 3]).is_invalid("indices[1] is 3")
        assert gather([2, 0], "?axis=1").out.tolist() == x[:, [2, 0]].tolist()
        assert gather([2, 0], f"?out=@{name}").version
        assert server.op("segment_sum", data=x, segment_ids=np.array([0, 0, round_])).out.shape == (round_ + 1, 3)
        assert server.op("sum", x=f"@{name}").out == x[[2, 0]].sum()
        assert server.op("sum", x=x, backend="ort-cpu").headers["Opserve-Backend"] == "ort-cpu"
        reply = server.post("/v2/ops/top_k", *binary_request({"x": x[0]}, {"k": 1}, outputs=[{"name": "values"}]))
        assert reply.outputs == {"values": round_ + 2}


@pytest.mark.parametrize("path", ["/v2/", "/v2/health/ready/", "/v2/models/double/", "/v2/ops/", "/metrics/"])
def test_a_path_may_end_in_a_slash(server, path):
    assert server.get(path).status == 200


def test_mlservers_content_type_is_accepted(server, name):
    x = json_tensor("x", [1, 2]) | {"parameters": {"content_type": "np"}}
    body = {"inputs": [x], "parameters": {"content_type": "np"}}
    assert server.post("/v2/models/ops.sum/infer", body).out == 3
    assert server.send("PUT", f"/v2/tensors/{name}", body).status == 200
    pipeline = {"steps": [{"name": "s", "op": "sum", "args": {"x": "$x"}}], "outputs": {"out": "$s"}}
    assert server.post("/v2/pipeline", body | {"pipeline": pipeline}).out == 3


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_the_api_page_works_behind_a_proxy_that_strips_a_prefix(server, path):
    link = re.search(r"url: '(.*?)'", server.get(path).body.decode())[1]
    assert (document := urljoin(f"http://proxy/prefix{path}", link)) == "http://proxy/prefix/openapi.json"
    [base] = server.get("/openapi.json").json["servers"]
    assert urljoin(document, base["url"]) == "http://proxy/prefix/"
