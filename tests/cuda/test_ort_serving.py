"""Models, pipelines and resident tensors on `ort-cuda`."""

import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from benchmarks.process import wait_until_idle
from tests.support import models
from tests.support.server import json_tensor, model_step, step

TABLE = np.random.default_rng(0).integers(-9, 9, (500, 8)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).integers(-9, 9, (8, 30)).astype(np.float32)
IDS = np.arange(40) * 7
LOOKUP = [
    step("rows", "gather", x="@table", indices="$ids"),
    model_step("net", "linear", x="$rows"),
    model_step("flip", "any_rank", x="$net"),
    step("best", "argmin", x="$flip", axis=1),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.fill_folder(folder := tmp_path_factory.mktemp("models"))
    models.linear(folder / "linear.onnx", WEIGHTS)
    models.save(folder / "distinct.onnx", "distinct (float[n] x) => (float[m] y) { a = Neg(x) y = Unique(a) }")
    np.save(folder / "table.npy", TABLE)
    return folder


@pytest.fixture(scope="module")
def cuda(device_server, folder):
    with device_server("--backend", "ort-cuda", "--models", folder) as server:
        yield server


def ran_on(reply):
    assert reply.status == 200, reply.body
    return reply.headers["Opserve-Backend"]


def test_models(cuda):
    reply = cuda.infer("linear", x="@table")
    np.testing.assert_array_equal(reply.outputs["y"], TABLE @ WEIGHTS)
    assert ran_on(reply) == "ort-cuda"
    assert cuda.infer("linear", x=TABLE[:0]).outputs["y"].shape == (0, 30)
    assert cuda.infer("scalar", x=np.array(2, np.float32)).outputs["y"] == -2
    assert cuda.infer("two", a=TABLE[0], b=TABLE[1]).outputs["less"].tolist() == (TABLE[0] < TABLE[1]).tolist()
    assert cuda.infer("brain", x=TABLE[0].astype(ml_dtypes.bfloat16), i=np.array([3])).outputs["y"] == TABLE[0, 3]
    text = cuda.post("/v2/models/text/infer", {"inputs": [json_tensor("a", ["ab"], "BYTES")]})
    assert text.json["outputs"][0]["data"] == ["abab"]
    assert cuda.infer("two", a=TABLE[0], b=TABLE[0, :3]).is_invalid("the model failed")


def test_metadata_counts_the_nodes_on_the_cpu(cuda, device_kind):
    assert cuda.get("/v2/models/linear").json["parameters"] == {"backend": "ort-cuda", "nodes": 1, "cpu_nodes": 0}
    placement = cuda.get("/v2/models/distinct").json["parameters"]
    assert (placement["nodes"], placement["cpu_nodes"]) == (2, device_kind == "gpu")  # CUDA has no Unique.


def test_pipelines_at_once(cuda):
    def look_up(shift):
        reply = cuda.pipeline(LOOKUP, {"out": "$best"}, ids=IDS + shift)
        np.testing.assert_array_equal(reply.out, (TABLE[IDS + shift] @ WEIGHTS).argmax(axis=1))
        assert ran_on(reply) == "ort-cuda"

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(look_up, range(64)))


def test_values_from_the_device_as_indices_parameters_and_writes(cuda, name):
    assert cuda.put(name, np.zeros((30, 8), np.float32)).status == 200
    steps = [
        *LOOKUP,
        step("picked", "gather", x="@table", indices="$best"),
        step("bags", "segment_sum", data="$picked", segment_ids="$best"),
        step("k", "min", x="$ids"),
        step("top", "top_k", x="$bags", k="$k"),
        step("where", "nonzero", x="$top.values"),
        step("column", "unsqueeze", x="$best", axis=1),
        step("write", "scatter_nd_add_", x=f"@{name}", index="$column", updates="$rows"),
    ]
    reply = cuda.pipeline(steps, {"bags": "$bags", "where": "$where"}, ids=IDS + 2)
    best = (TABLE[IDS + 2] @ WEIGHTS).argmax(axis=1)
    bags, written = np.zeros((best.max() + 1, 8)), np.zeros((30, 8))
    np.add.at(bags, best, TABLE[best])
    np.add.at(written, best, TABLE[IDS + 2])
    np.testing.assert_array_equal(reply.outputs["bags"], bags)
    np.testing.assert_array_equal(reply.outputs["where"], np.argwhere(-np.sort(-bags)[:, :2]))
    np.testing.assert_array_equal(cuda.fetch(name), written)
    assert ran_on(reply) == "ort-cuda,native"
    beyond = [step("far", "add", x="$ids", y=500), step("rows", "gather", x="@table", indices="$far")]
    assert cuda.pipeline(beyond, {"out": "$rows"}, ids=IDS).is_invalid("indices[0] is 500")


def test_what_it_cannot_compute_runs_on_native_unless_it_was_named(cuda, name):
    assert ran_on(cuda.op("prod", x=IDS)) == "native"
    assert cuda.op("prod", x=IDS, backend="ort-cuda").is_error(400, "unsupported", "CUDA")
    assert ran_on(cuda.op("add", x="@table", y=1, out=f"@{name}")) == "ort-cuda"
    np.testing.assert_array_equal(cuda.fetch(name), TABLE + 1)


def test_a_resident_tensor_is_copied_once_for_each_version_within_the_limit(device_server, folder):
    def copied_and_held():
        found = server.metrics()
        return found["device_copied_bytes_total",] / TABLE.nbytes, found["device_resident_bytes",] / TABLE.nbytes

    def total(name):
        reply = server.op("sum", x=f"@{name}", backend="ort-cuda")
        return reply.out - TABLE.sum()

    with device_server("--max-device-bytes", int(2.5 * TABLE.nbytes), "--models", folder) as server:
        for name in "abc":
            server.put(name, TABLE)
        assert ([total("a"), total("a"), total("b")], copied_and_held()) == ([0, 0, 0], (2, 2))
        assert server.op("scatter_nd_add_", x="@a", index=np.array([[0, 0]]), updates=np.float32([5])).status == 200
        assert ([total("a"), total("a")], copied_and_held()) == ([5, 5], (3, 2))
        assert ([total("c"), total("a")], copied_and_held()) == ([0, 5], (4, 2))  # b gave way.
        server.delete("a")
        server.put("a", TABLE + 1)
        assert (copied_and_held(), total("a")) == ((4, 1), TABLE.size)
        server.put("large", np.tile(TABLE, 3))
        assert server.op("sum", x="@large", backend="ort-cuda").is_error(400, "unsupported", "--max-device-bytes")
        assert server.infer("linear", x=TABLE, backend="ort-cuda").is_error(400, "unsupported", "--backend ort-cuda")


def test_only_results_indices_and_fallbacks_touch_the_host(stand_in_server, folder):
    def downloads(steps):
        seen = len(server.log)
        assert server.pipeline(steps, {"out": f"${steps[-1]['name']}"}, ids=IDS).status == 200
        return [int(size) for size in re.findall(r"downloaded (\d+)", server.log[seen:])]

    with stand_in_server("--backend", "ort-cuda", "--models", folder) as server:
        wait_until_idle(server.process.pid)  # The warm-up downloads too.
        assert downloads(LOOKUP) == [40 * 8]
        assert downloads(
            [*LOOKUP, step("again", "gather", x="$net", indices="$best"), step("all", "max", x="$again")]
        ) == [40 * 8, 4]
        assert downloads([*LOOKUP[:2], step("fallback", "prod", x="$net")]) == [40 * 30 * 4]


def test_running_out_of_device_memory_fails_one_request(device_server, device_kind):
    size = 77_777 if device_kind == "stand-in" else 2**31 - 1
    steps = [
        step(f"s{n}", "full", shape=[size], value=n, datatype="UINT8" if size < 10**6 else "INT64") for n in range(40)
    ]
    with device_server("--backend", "ort-cuda", "--max-memory-bytes", 2**42) as server:
        reply = server.pipeline(steps, {each["name"]: f"${each['name']}" for each in steps})
        assert reply.is_error(413, "too_large", "CUDA ran out of memory")
        assert server.op("sum", x=TABLE, backend="ort-cuda").out == TABLE.sum()
