"""Models under `cuda`: values stay on the card around them, and a bad index is refused as on the CPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.service.test_batching import ENCODER, TABLE, WAITS_FOR_FOUR, counts
from tests.support import models
from tests.support.server import json_tensor, model_step, step

WEIGHTS = np.random.default_rng(1).integers(-9, 9, (4, 30)).astype(np.float32)
# Each of these looks `ids` up among the ten rows of the table.
LOOKUPS = {
    "direct": "{ y = Gather(table, ids) }",
    "reshaped": "{ a = Unsqueeze(ids, first) b = Cast<to=6>(a) c = Squeeze(b, first) y = Gather(table, c) }",
    "computed": "{ a = Neg(ids) b = Neg(a) y = Gather(table, b) }",
    "by_columns": "{ t = Transpose(table) c = Gather<axis=1>(t, ids) y = Transpose(c) }",
    "in_a_branch": """{ n = Size(ids) some = Cast<to=9>(n) y = If(some) <
        then_branch = a () => (float[n, 4] p) { p = Gather(table, ids) },
        else_branch = b () => (float[m, 4] q) { q = Identity(table) }> }""",
}
# Each of these reads or writes the third row of `x`.
OTHER_INDICES = {
    "constant": "{ y = Gather(x, third) }",
    "coordinates": "{ y = GatherND(x, ids) }",
    "scattered": "{ row = ReduceMax(x, first) y = ScatterND(x, ids, row) }",
    "hidden": """{ n = Size(ids) some = Cast<to=9>(n) y = If(some) <
        then_branch = a () => (float[m, 4] p) { i = Abs(ids) p = GatherND(x, i) },
        else_branch = b () => (float[m, 4] q) { q = Identity(x) }> }""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.fill_folder(folder := tmp_path_factory.mktemp("models"))
    models.linear(folder / "linear.onnx", WEIGHTS)
    models.save(folder / "through.onnx", "through (float[n, 4] x) => (float[n, 4] x, float[n, 4] y) { y = Neg(x) }")
    models.save(folder / "encoder.onnx", ENCODER, {"table": TABLE, "last": np.array([2]), "middle": np.array([1])})
    models.settings(folder / "encoder.onnx", **WAITS_FOR_FOUR, pad={"ids": 7, "mask": 0})
    for name, body in LOOKUPS.items():
        graph = f"g (int64[n] ids) => (float[m, 4] y) {body}"
        models.save(folder / f"{name}.onnx", graph, {"table": TABLE, "first": np.array([0])})
    for name, body in OTHER_INDICES.items():
        graph = f"g (float[n, 4] x, int64[k, 1] ids) => (float[m, w] y) {body}"
        models.save(folder / f"{name}.onnx", graph, {"third": np.array([2]), "first": np.array([0])})
    models.scale_as_ort(folder / "opaque.ort", 2)
    np.save(folder / "table.npy", TABLE)
    np.save(folder / "numbers.npy", np.arange(20))
    return folder


@pytest.fixture(scope="module")
def watched(watched_server, folder):
    with watched_server("--models", folder) as server:
        yield server


@pytest.fixture(scope="module")
def cuda(card_kind, card_server, folder, request):
    if card_kind == "emulated":
        yield request.getfixturevalue("watched")  # Only its models ignore a bad index, as those on a GPU do.
        return
    with card_server("--models", folder) as server:
        yield server


def test_models(cuda):
    reply = cuda.infer("linear", x="@table", backend="cuda")
    np.testing.assert_array_equal(reply.outputs["y"], TABLE @ WEIGHTS)
    assert reply.headers["Opserve-Backend"] == "ort-cuda"
    assert cuda.infer("linear", x=TABLE[:0]).outputs["y"].shape == (0, 30)
    assert cuda.infer("scalar", x=np.array(2, np.float32)).outputs["y"] == -2
    np.testing.assert_array_equal(cuda.infer("through", x="@table").outputs["x"], TABLE)
    text = cuda.post("/v2/models/text/infer", {"inputs": [json_tensor("a", ["ab"], "BYTES")]})
    assert text.json["outputs"][0]["data"] == ["abab"]
    assert cuda.infer("two", a=TABLE[0], b=TABLE[0, :3]).is_invalid("the model failed")


def test_values_pass_between_the_two_gpu_back_ends(cuda):
    steps = [
        step("a", "add", x="@table", y=1),
        step("b", "add", x="$a", y="@table", backend="ort-cuda"),
        model_step("c", "linear", x="$b"),
        step("d", "subtract", x="$c", y=1, backend="ort-cuda"),
        step("e", "max", x="$d", dims=1),
    ]
    np.testing.assert_array_equal(cuda.pipeline(steps, {"out": "$e"}).out, ((2 * TABLE + 1) @ WEIGHTS - 1).max(1))


@pytest.mark.parametrize("model", LOOKUPS)
def test_an_id_outside_the_vocabulary_is_refused(cuda, model):
    reply = cuda.infer(model, ids=np.array([9, -10, 3]))
    assert (list(reply.outputs), reply.outputs["y"].tolist()) == (["y"], TABLE[[9, 0, 3]].tolist())
    assert [port["name"] for port in cuda.get(f"/v2/models/{model}").json["outputs"]] == ["y"]
    for bad in (10, -11):
        assert cuda.infer(model, ids=np.array([0, bad])).is_invalid(f"[1] is {bad}, outside [-10, 10)")
    steps = [step("ids", "add", x="@numbers", y=0), model_step("net", model, ids="$ids")]
    assert cuda.pipeline(steps, {"out": "$net"}).is_invalid("net", "[10] is 10, outside [-10, 10)")


@pytest.mark.parametrize("model", OTHER_INDICES)
def test_no_other_kind_of_index_goes_unchecked(cuda, model):
    reply = cuda.infer(model, x=TABLE[:3], ids=np.array([[2]]))
    assert reply.outputs["y"][-1].tolist() == TABLE[2].tolist()
    assert reply.headers["Opserve-Backend"] == ("ort-cpu" if model == "hidden" else "ort-cuda")
    assert cuda.infer(model, x=TABLE[:2], ids=np.array([[2]])).is_invalid("the model failed")


def test_a_model_whose_graph_cannot_be_read_runs_on_the_cpu(cuda):
    reply = cuda.infer("opaque", x=TABLE[0])
    assert (reply.headers["Opserve-Backend"], reply.outputs["y"].tolist()) == ("ort-cpu", (2 * TABLE[0]).tolist())
    assert cuda.infer("opaque", x=TABLE[0], backend="cuda").is_error(400, "unsupported", "runs on the CPU")


def encoded_together(server, id_lists):
    """Send four pipelines at once, in which the model's inputs come from ops, and its output goes to one."""
    steps = [
        step("ids", "gather", x="@numbers", indices="$picks"),
        model_step("net", "encoder", ids="$ids", mask="$mask"),
        step("sums", "sum", x="$net.pairs", dims=2),
    ]

    def send(ids):
        return server.pipeline(steps, {"out": "$sums"}, picks=np.array([ids]), mask=np.ones((1, len(ids)), np.float32))

    with ThreadPoolExecutor(4) as callers:
        return list(callers.map(send, id_lists))


def test_merged_callers_get_their_own_answers_and_their_own_errors(cuda):
    id_lists = [[1, 2, 3], [4, 5], [6, 0, 9], [8]]
    before = counts(cuda, "encoder")
    for ids, reply in zip(id_lists, encoded_together(cuda, id_lists), strict=True):
        np.testing.assert_array_equal(reply.out, (TABLE[ids] @ TABLE[ids].T).sum(1)[None])
    assert (counts(cuda, "encoder") - before).tolist() == [4, 1]
    replies = encoded_together(cuda, [[1, 2], [3, 15], [4, 5], [6, 7]])
    assert [reply.status for reply in replies] == [200, 400, 200, 200]
    assert replies[1].is_invalid("ids[0, 1] is 15")


def test_only_flags_and_results_leave_the_card(watched):
    def reads_of(work):
        seen = len(watched.log)
        work()
        return sorted(int(size) for size in re.findall(r"gpu read (\d+)", watched.log[seen:]))

    steps = [
        step("rows", "add", x="@table", y=1),
        model_step("net", "linear", x="$rows"),
        step("best", "argmax", x="$net", axis=1),
    ]
    assert reads_of(lambda: watched.pipeline(steps, {"out": "$best"})) == [10 * 8]
    assert reads_of(lambda: encoded_together(watched, [[1, 2, 3], [4, 5], [6, 0, 9], [8, 8]])) == [4, 8, 8, 12, 12]
