"""Requests that share a run of a model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton

from tests.support import models
from tests.support.server import Server, model_step, step

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
ENCODER = """encoder (int64[b, t] ids, float[b, t] mask) =>
    (float[b, t, 4] tokens, float[b, 4] pooled, float[b, t, t] pairs) {
    tokens = Gather(table, ids)
    weights = Unsqueeze(mask, last)
    masked = Mul(tokens, weights)
    pooled = ReduceSum<keepdims=0>(masked, middle)
    across = Transpose<perm=[0, 2, 1]>(tokens)
    pairs = MatMul(tokens, across)
}"""
WAITS_FOR_FOUR = {"max_batch_size": 4, "max_delay_ms": 60_000}


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    def add(name, graph, weights=None, **settings):
        models.save(folder / f"{name}.onnx", graph, weights)
        models.settings(folder / f"{name}.onnx", **settings)

    folder = tmp_path_factory.mktemp("merging")
    weights = {"table": TABLE, "last": np.array([2]), "middle": np.array([1])}
    add("encoder", ENCODER, weights, max_batch_size=16, max_delay_ms=20, pad={"ids": 7, "mask": 0})
    add("padded", ENCODER, weights, **WAITS_FOR_FOUR, pad={"ids": 7, "mask": 0})
    add("negate", "g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }", **WAITS_FOR_FOUR)
    add("total", "g (float[n] x) => (float[k] y) { y = ReduceSum(x) }", **WAITS_FOR_FOUR)
    columns = "g (float[n, 4] x) => (float[4] y) { y = ReduceSum<keepdims=0>(x, first) }"
    add("columns", columns, {"first": np.array([0])}, **WAITS_FOR_FOUR)
    add("lookup", "g (float[v, 4] table, int64[n] ids) => (float[n, 4] y) { y = Gather(table, ids) }", **WAITS_FOR_FOUR)
    add("scaled", "g (float[n] x, float k) => (float[n] y) { y = Mul(x, k) }", max_batch_size=2, max_delay_ms=60_000)
    add("text", "g (string[n, t] x) => (string[n, t] y) { y = StringConcat(x, x) }", **WAITS_FOR_FOUR, pad={"x": "-"})
    with Server("--models", folder, "--strict-readiness") as server:
        assert server.get("/v2/health/ready").status == 200, server.log
        yield server


def counts(server, model):
    [stats] = server.get(f"/v2/models/{model}/stats").json["model_stats"]
    return np.array([stats["inference_count"], stats["execution_count"]])


def together(server, model, call, arguments):
    """Make the calls at once. Return their replies, and the rows and the runs that the model counted for them."""
    before = counts(server, model)
    with ThreadPoolExecutor(min(len(arguments), 16)) as callers:
        replies = list(callers.map(call, arguments))
    return replies, (counts(server, model) - before).tolist()


def check_encoded(outputs, ids):
    expected = {"tokens": TABLE[ids], "pooled": TABLE[ids].sum(1), "pairs": TABLE[ids] @ TABLE[ids].swapaxes(1, 2)}
    assert outputs
    for name, got in outputs.items():
        np.testing.assert_array_equal(got, expected[name], strict=True)


def encode(server, model, ids):
    return server.infer(model, ids=ids, mask=np.ones(ids.shape, np.float32))


def test_merged_callers_get_exactly_their_own_rows_and_errors(merging):
    rng = np.random.default_rng(0)
    requests = [rng.integers(10, size=(rng.choice([1, 1, 1, 2, 3, 20]), rng.integers(1, 12))) for _ in range(300)]
    for ids in requests[::23]:
        ids[:, 0] = 99  # Each part of a split request counts by itself, so all must fail.
    replies, (rows, runs) = together(merging, "encoder", lambda ids: encode(merging, "encoder", ids), requests)
    for ids, reply in zip(requests, replies, strict=True):
        if 99 in ids:
            assert reply.is_invalid("the model failed", "99")
        else:
            check_encoded(reply.outputs, ids)
    assert rows == sum(len(ids) for ids in requests if 99 not in ids)
    assert runs < len(requests) - 50


def test_near_lengths_are_padded_into_one_run(merging):
    requests = [np.arange(length)[None] for length in (5, 6, 7, 8)]
    replies, counted = together(merging, "padded", lambda ids: encode(merging, "padded", ids), requests)
    assert counted == [4, 1]
    for ids, reply in zip(requests, replies, strict=True):
        check_encoded(reply.outputs, ids)


def test_far_lengths_are_not(merging):
    requests = [np.zeros((2, length), int) for length in (2, 100, 2, 100)]
    _, counted = together(merging, "encoder", lambda ids: encode(merging, "encoder", ids), requests)
    assert counted[1] >= 2


def test_text_is_padded_too(merging):
    def doubled(words):
        entry = {"name": "x", "datatype": "BYTES", "shape": [1, len(words)], "data": words}
        return merging.post("/v2/models/text/infer", {"inputs": [entry]}).json["outputs"][0]["data"]

    replies, counted = together(merging, "text", doubled, [["a"], ["b", "c"], ["d"], ["e", "f", "g"]])
    assert (replies, counted) == ([["aa"], ["bb", "cc"], ["dd"], ["ee", "ff", "gg"]], [4, 1])


def test_a_request_joins_only_its_like(merging):
    requests = [np.full((2, width), width + n, np.float32) for n in (0, 10) for width in (1, 2, 3)]
    replies, counted = together(merging, "negate", lambda x: merging.infer("negate", x=x), requests)
    assert [reply.outputs["y"].tolist() for reply in replies] == [(-x).tolist() for x in requests]
    assert counted == [12, 3]


def test_an_input_without_rows_must_be_equal_to_be_shared(merging):
    def scale(pair):
        return merging.infer("scaled", x=np.float32([pair[0]]), k=np.array(pair[1], np.float32)).outputs["y"].item()

    assert together(merging, "scaled", scale, [(1, 2), (1, 3), (5, 2), (5, 3)]) == ([2, 3, 10, 15], [4, 2])


def test_a_resident_table_is_shared_and_not_stacked(merging):
    def look_up(pair):
        return merging.infer("lookup", table=pair[0], ids=np.array(pair[1])).outputs["y"][:, 0].tolist()

    merging.put("plus", TABLE)
    merging.put("minus", -TABLE)
    requests = [("@plus", [1, 2]), ("@minus", [1, 2]), ("@plus", [3, 4]), ("@minus", [5, 6])]
    assert together(merging, "lookup", look_up, requests) == ([[4, 8], [-4, -8], [12, 16], [-20, -24]], [8, 2])


def test_an_output_that_is_not_a_batch_is_never_split(merging):
    replies, _ = together(merging, "total", lambda n: merging.infer("total", x=np.float32([n])), range(4))
    assert [reply.outputs["y"].tolist() for reply in replies] == [[0], [1], [2], [3]]
    # This one has four values, as if it had a row for each of the four callers.
    replies, _ = together(merging, "columns", lambda row: merging.infer("columns", x=row[None]), TABLE[:4])
    assert [reply.outputs["y"].tolist() for reply in replies] == TABLE[:4].tolist()


def test_steps_of_pipelines_share_runs_with_direct_callers(merging):
    def negated(n):
        x = np.float32([[n, 1, 1, 1, 1]])
        if n % 2:
            return merging.infer("negate", x=x).outputs["y"].sum()
        return merging.pipeline([model_step("m", "negate", x="$x"), step("s", "sum", x="$m")], {"out": "$s"}, x=x).out

    before = merging.metrics()
    assert together(merging, "negate", negated, range(4)) == ([-4, -5, -6, -7], [4, 1])
    after = merging.metrics()
    grown = ("model_batch_size_sum", "model_batch_size_count", "model_queue_seconds_count")
    assert [after[each, "negate", "1"] - before[each, "negate", "1"] for each in grown] == [4, 1, 4]


def test_a_timeout_ends_the_wait_for_company(merging):
    assert merging.infer("negate", x=np.ones((1, 9), np.float32), timeout=50_000).is_error(504, "timeout")
    assert merging.metrics()["requests_queued",] == 0


def test_statistics_have_tritons_form(merging):
    with closing(triton.InferenceServerClient(merging.address)) as client:
        assert "statistics" in client.get_server_metadata()["extensions"]
        assert merging.infer("ops.sum", x=np.ones(2)).out == 2
        assert merging.infer("ops.sum", x=np.ones(2), dims=5).status == 400
        [op] = client.get_inference_statistics("ops.sum", "1")["model_stats"]
        assert len(client.get_inference_statistics()["model_stats"]) == 8
    assert (op["name"], op["version"], op["inference_count"], op["execution_count"]) == ("ops.sum", "1", 1, 1)
    phases = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")
    assert [op["inference_stats"][phase]["count"] for phase in phases] == [1, 1, 1, 1, 1, 1, 0, 0]
    assert op["inference_stats"]["success"]["ns"] > 0
    assert merging.get("/v2/models/negate/versions/2/stats").is_error(404, "not_found")
