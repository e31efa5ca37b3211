"""What a model declares of its inputs and outputs, where that is unusual or wrong."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import models
from tests.support.server import InProcess, Server, json_tensor, model_step, step

ROWS = np.random.default_rng(0).standard_normal((30, 4), np.float32)
CLASSIFIERS = {
    "linear": LogisticRegression().fit(ROWS, np.arange(30) % 3 * 5),
    "forest": RandomForestClassifier(5, random_state=0).fit(ROWS, np.where(ROWS[:, 0] > 0, "yes", "no")),
    "scaled": make_pipeline(StandardScaler(), LogisticRegression()).fit(ROWS, np.arange(30) % 2),
}
GRAPHS = {
    "fixed": "(float[n, 2] x) => (float[4, 2] y) { y = Neg(x) }",
    "flat": "(float[n, 2] x, int64[k] to) => (float[n, 2] y) { y = Reshape(x, to) }",
    "square": "(float[n, 1] x) => (float[n, n] y) { y = Neg(x) }",
    "mixed": "(float[n] x) => (seq(float) parts, float[n] y) { parts = SplitToSequence(x) y = Neg(x) }",
    "maybe": "(float[n] x, optional(float[n]) o) => (bool has, float[n] y) { has = OptionalHasElement(o) y = Neg(x) }",
    "useless": "(float[n] x) => (seq(float) parts) { parts = SplitToSequence(x) }",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declarations")
    for name, classifier in CLASSIFIERS.items():
        (folder / f"{name}.onnx").write_bytes(to_onnx(classifier, ROWS[:1]).SerializeToString())
    for name, graph in GRAPHS.items():
        models.save(folder / f"{name}.onnx", f"{name} {graph}")
    models.save(
        folder / "weighted/model.onnx",
        """weighted (float[n, 4] x) => (seq(map(int64, float)) p) {
            s = MatMul(x, w) p = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 8]>(s) }""",
        {"w": ROWS[:2].T.copy()},
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=0,
    )
    with Server("--models", folder) as server:
        yield server


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_scikit_learn_classifier_as_it_is_exported_by_default(served, name):
    reply = served.post(f"/v2/models/{name}/infer", {"inputs": [json_tensor("X", ROWS.tolist())]})
    labels, probabilities = reply.json["outputs"]
    assert labels["data"] == CLASSIFIERS[name].predict(ROWS).tolist()
    matrix = np.reshape(probabilities["data"], probabilities["shape"])
    np.testing.assert_allclose(matrix, CLASSIFIERS[name].predict_proba(ROWS), atol=1e-5)
    assert served.get(f"/v2/models/{name}").json["outputs"][1]["shape"] == [-1, matrix.shape[1]]


def test_a_classifier_with_external_weights(served):
    np.testing.assert_allclose(served.infer("weighted", x=ROWS).outputs["p"], ROWS @ ROWS[:2].T, atol=1e-5)


def test_a_value_that_is_no_tensor_costs_a_model_none_of_its_other_uses(served):
    x = np.float32([1, 2])
    assert {name: each.tolist() for name, each in served.infer("mixed", x=x).outputs.items()} == {"y": [-1, -2]}
    assert [served.infer("maybe", x=x, **more).outputs["has"] for more in ({}, {"o": x})] == [False, True]
    rows = {row["name"]: (row["state"], "'parts'" in row["reason"]) for row in served.post("/v2/repository/index").json}
    assert (rows["mixed"], rows["useless"]) == (("READY", True), ("UNAVAILABLE", True))


def test_later_steps_go_by_the_shape_that_a_model_really_gives(served):
    x = np.arange(20, dtype=np.float32).reshape(10, 2)
    steps = [model_step("m", "fixed", x="$x"), step("t", "top_k", x="$m", k=5, axis=0)]
    np.testing.assert_array_equal(served.pipeline(steps, {"out": "$t.values"}, x=x).out, -x[:5])
    steps = [model_step("m", "flat", x="$x", to="$to"), step("s", "sum", x="$m", dims=2)]
    assert served.pipeline(steps, {"out": "$s"}, x=x, to=np.array([1, 1, 20])).out.tolist() == [[190]]
    steps = [model_step("m", "flat", x="$x", to="$to"), model_step("again", "mixed", x="$m")]
    assert served.pipeline(steps, {"out": "$again"}, x=x, to=np.array([20])).out.shape == (20,)


def test_a_declared_size_that_is_too_large_refuses_nothing(served):
    x = np.ones((1 << 20, 1), np.float32)
    assert served.infer("square", x=x).outputs["y"].shape == x.shape
    assert served.pipeline([model_step("m", "square", x="$x")], {"out": "$m"}, x=x).out.shape == x.shape


def test_a_text_model_needs_no_english_locale(tmp_path):
    texts = ["The cat sat", "Un CAFÉ noir", "the dog ran"]
    vectoriser = TfidfVectorizer().fit(texts)
    model = to_onnx(vectoriser, initial_types=[("text", StringTensorType([None]))])
    (tmp_path / "tfidf.onnx").write_bytes(model.SerializeToString())
    models.save(
        tmp_path / "lower.onnx",
        'g (string[n] x) => (string[n] y) { y = StringNormalizer<case_change_action="LOWER">(x) }',
    )
    with InProcess(models=tmp_path) as server:
        reply = server.post("/v2/models/tfidf/infer", {"inputs": [json_tensor("text", texts[::2], "BYTES")]})
        np.testing.assert_allclose(reply.outputs["variable"], vectoriser.transform(texts[::2]).toarray(), 1e-6)
        lowered = server.post("/v2/models/lower/infer", {"inputs": [json_tensor("x", ["CAFÉ Я"], "BYTES")]})
        assert lowered.json["outputs"][0]["data"] == ["café я"]
