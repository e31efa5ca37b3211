"""A caller's answer is that of a lone run, whatever the model, and whoever else is calling."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_kernels._ort.runtime import onnxruntime
from tests.service.test_batching import ENCODER, TABLE, counts, together
from tests.support import models
from tests.support.server import InProcess, Server, model_step

CONSTANTS = {
    "w": np.float32([[1, -2, 0], [0, 1, 3], [2, 0, 1]]),
    **{name: np.int64([value]) for name, value in {"i0": 0, "i1": 1, "back": -1, "start": -(2**40)}.items()},
    "s0": np.int64(0),
    "s1": np.int64(1),
    "wide": np.int64([3, -1]),
    "same": np.int64([-1, 3]),
}
# Each of these makes B, of [rows, 3], from A. d is a second input, of [any, 3].
BY_ROW = [
    "B = Relu(A)",
    "B = MatMul(A, w)",
    "B = Softmax<axis=1>(A)",
    "B = CumSum(A, s1)",
    "B_ = ReduceMean(A, i1) B = Sub(A, B_)",
    "B_ = Flatten<axis=2>(A) B = Reshape(B_, same)",
    "B_ = Transpose(A) B__ = Softmax<axis=0>(B_) B = Transpose(B__)",
    "B_ = Transpose(d) B__ = MatMul(A, B_) B = MatMul(B__, d)",
    "B_ = ReduceMax(d, i0) B = Add(A, B_)",
]
ACROSS_ROWS = [
    "B = Softmax<axis=0>(A)",
    "B = LpNormalization<axis=-2>(A)",
    "B = CumSum(A, s0)",
    "B = Slice(A, back, start, i0, back)",
    "B = Trilu(A)",
    "B_ = ReduceMean(A, i0) B = Sub(A, B_)",
    "B_ = ReduceMax(A) B = Sub(A, B_)",
    "B_ = Gather(A, i0) B = Add(A, B_)",
    "B_ = Transpose(A) B__ = MatMul(A, B_) B = MatMul(B__, A)",
    "B_ = Gemm<transA=1>(A, A) B = MatMul(A, B_)",
    "B_ = Gemm<transB=1>(A, A) B__ = ReduceMax(B_, i1) B = Add(A, B__)",
    "B_ = ReduceMax(A, i1) B__ = Transpose(B_) B___ = Sub(B_, B__) B____ = ReduceMax(B___, i1) B = Add(A, B____)",
    "B_ = Reshape(A, wide) B = Transpose(B_)",
    "B_ = Transpose(A) B__ = Softmax<axis=1>(B_) B = Transpose(B__)",
]
NAMINGS = [("n", "m", "n"), ("n", "n", "n"), ("?", "?", "?"), ("a", "b", "c"), ("n", "m", "m")]


def graph_of(steps, naming):
    """The axes' names may be missing or wrong, as exporters leave them."""
    body = ""
    for at, step in enumerate(steps):
        body += " " + re.sub(r"\bB(?=_*\b)", f"v{at + 1}", re.sub(r"\bA\b", f"v{at}", step))
    x, d, y = naming
    return f"g (float[{x}, 3] v0, float[{d}, 3] d) => (float[{y}, 3] v{len(steps)}) {{ {body} }}"


def random_models():
    rng = random.Random(0)
    yield from (([step], NAMINGS[0]) for step in BY_ROW + ACROSS_ROWS)
    for _ in range(60):
        steps = rng.choices(BY_ROW, k=rng.randint(1, 3))
        if rng.random() < 0.6:
            steps.insert(rng.randint(0, len(steps)), rng.choice(ACROSS_ROWS))
        yield steps, rng.choice(NAMINGS)


def test_merged_split_and_lone_answers_agree_on_random_models(tmp_path):
    cases, rng = list(random_models()), np.random.default_rng(0)
    for number, (steps, naming) in enumerate(cases):
        models.save(tmp_path / f"m{number}.onnx", graph_of(steps, naming), CONSTANTS)
        models.settings(tmp_path / f"m{number}.onnx", max_batch_size=4, max_delay_ms=25)
    merged = set()
    with InProcess(models=tmp_path) as server:
        for number, (steps, naming) in enumerate(cases):
            name, shared = f"m{number}", rng.standard_normal((1, 3), np.float32)
            requests = [{"v0": rng.standard_normal((rows, 3), np.float32), "d": shared} for rows in (1, 1, 2, 1, 9)]
            requests += [{each: rng.standard_normal((1, 3), np.float32) for each in ("v0", "d")} for _ in range(3)]
            replies, (_, runs) = together(server, name, lambda each, name=name: server.infer(name, **each), requests)
            lone = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx")
            for request, reply in zip(requests, replies, strict=True):
                if reply.status != 200:  # Wrong names for its axes can make a model fail, but then it does alone too.
                    with pytest.raises(Exception, match="Shape mismatch attempting to re-use buffer"):
                        lone.run(None, request)
                    continue
                [got], [expected] = reply.outputs.values(), lone.run(None, request)
                np.testing.assert_allclose(got, expected, 1e-4, 1e-5, err_msg=f"{steps} {naming}")
            merged |= {number} if runs != len(requests) else set()
        index = {row["name"]: row["reason"] for row in server.post("/v2/repository/index").json}
    assert merged
    assert [index[f"m{number}"] for number in range(len(BY_ROW))] == [""] * len(BY_ROW)


@pytest.mark.parametrize("axes", [("batch", "n_docs"), ("batch", "batch"), ("?", "?")])
def test_one_callers_documents_never_reach_another(tmp_path, axes):
    graph = "g (float[{0}, 2] q, float[{1}, 2] docs) => (float[{0}, {1}] y) {{ y = Gemm<transB=1>(q, docs) }}"
    models.save(tmp_path / "score.onnx", graph.format(*axes))
    models.settings(tmp_path / "score.onnx", max_batch_size=2, max_delay_ms=300)

    def score(docs):
        return server.infer("score", q=np.float32([[1, 0]]), docs=np.float32(docs)).outputs["y"].tolist()

    with InProcess(models=tmp_path) as server:
        assert together(server, "score", score, [[[5, 0]], [[777, 3]]]) == ([[[5]], [[777]]], [2, 2])


@pytest.fixture(scope="module")
def splitting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splitting")
    weights = {"table": TABLE, "last": np.array([2]), "middle": np.array([1])}
    for name, mask in (("masked", "attention_mask"), ("unmasked", "mask")):
        models.save(
            folder / f"{name}.onnx", ENCODER.replace("] mask", f"] {mask}").replace("(mask,", f"({mask},"), weights
        )
        models.settings(folder / f"{name}.onnx", max_batch_size=8, max_delay_ms=60_000, pad={"ids": 7, mask: 0})
    quantised = "g (float[n] x) => (float[n] y) { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"
    models.save(folder / "quantised.onnx", quantised)
    models.settings(folder / "quantised.onnx", max_batch_size=4, max_delay_ms=300)
    with Server("--models", folder) as server:
        yield server


def one_long_row_among_short_ones():
    lengths = np.array([2] * 9 + [200] + [2] * 10)
    mask = np.arange(200) < lengths[:, None]
    return np.where(mask, np.random.default_rng(0).integers(7, size=mask.shape), 7), mask.astype(np.float32)


def test_a_large_request_is_split_by_rows_and_by_length(splitting):
    ids, mask = one_long_row_among_short_ones()
    before = counts(splitting, "masked")
    outputs = splitting.infer("masked", ids=ids, attention_mask=mask).outputs
    assert (counts(splitting, "masked") - before).tolist() == [20, 4]  # The parts have 8, 8, 3 and 1 rows.
    tokens = TABLE[ids] * mask[..., None]
    np.testing.assert_array_equal(outputs["tokens"], tokens, strict=True)
    np.testing.assert_array_equal(outputs["pooled"], tokens.sum(1))
    np.testing.assert_array_equal(outputs["pairs"], tokens @ tokens.swapaxes(1, 2))


def test_without_a_mask_what_looks_like_padding_is_still_computed(splitting):
    ids, mask = one_long_row_among_short_ones()
    before = counts(splitting, "unmasked")
    np.testing.assert_array_equal(splitting.infer("unmasked", ids=ids, mask=mask).outputs["tokens"], TABLE[ids])
    assert (counts(splitting, "unmasked") - before).tolist() == [20, 4]  # Five rows of 200 fill a run.
    steps = [model_step("net", "unmasked", ids="$ids", mask="$mask")]
    pooled = splitting.pipeline(steps, {"out": "$net.pooled"}, ids=ids, mask=mask).out
    np.testing.assert_array_equal(pooled, (TABLE[ids] * mask[..., None]).sum(1))
    assert (counts(splitting, "unmasked") - before).tolist() == [40, 8]  # Nothing reads the padding now.


def test_a_dynamically_quantised_model_is_never_merged(splitting):
    with ThreadPoolExecutor(2) as callers:
        small, _ = callers.map(lambda x: splitting.infer("quantised", x=np.float32([x])).outputs["y"], [0.01, 1e6])
    np.testing.assert_allclose(small, [0.01], 1e-5)
