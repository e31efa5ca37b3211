"""`:predict` and `client.predict`, against scikit-learn's and LightGBM's own answers."""

import asyncio
import base64

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pyarrow as pa
import pytest
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from opserve_client import AsyncClient, InvalidArgumentError, NotFoundError
from tests.support import hub_folders, models
from tests.support.python_models import write_model
from tests.support.server import InProcess, step

RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "age": np.where(RNG.random(200) < 0.2, np.nan, RNG.integers(18, 80, 200)).astype(np.float32),
        "visits": RNG.integers(9, size=200),
        "plan": pd.Series(RNG.choice(["free", "pro", "équipe"], 200), dtype=object),
    }
)
NUMBERS = PEOPLE[["age", "visits"]].to_numpy(np.float32)
LEFT = (PEOPLE["plan"] == "free") & ~(PEOPLE["age"] > 50)
ROW = {"age": 25, "visits": 1, "plan": "free"}


@pytest.fixture(scope="module")
def trained():
    columns = make_column_transformer(
        (SimpleImputer(), ["age"]), (OneHotEncoder(), ["plan"]), (OneHotEncoder(), ["visits"])
    )
    churn = make_pipeline(columns, LogisticRegression(max_iter=999)).fit(PEOPLE, np.where(LEFT, "left", "stayed"))
    return churn, lightgbm.LGBMClassifier(n_estimators=9, verbose=-1, n_jobs=1).fit(NUMBERS, np.where(LEFT, 7, 3))


@pytest.fixture(scope="module")
def served(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("records")
    (folder / "churn.onnx").write_bytes(to_onnx(trained[0], PEOPLE[:1]).SerializeToString())
    trees = onnxmltools.convert_lightgbm(trained[1], initial_types=[("features", FloatTensorType([None, 2]))])
    (folder / "trees.onnx").write_bytes(trees.SerializeToString())
    models.fill_folder(folder)
    outputs = '{"words": ("BYTES", [-1]), "size": ("INT64", [1]), "file_bytes": ("BYTES", [1])}'
    body = "return {'words': file[0].split(), 'size': [len(file[0])], 'file_bytes': file}"
    write_model(folder / "split", body, "file", '{"file": ("BYTES", [1])}', outputs)
    inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    for name, dims in (("sums", [1]), ("total", [0, 1])):
        document = {"inputs": inputs, "steps": [step("s", "sum", x="$x", dims=dims)], "outputs": {"s": "$s"}}
        hub_folders.write(folder, f"{name}.pipeline.json", document)
    with InProcess(models=folder, allow_code=True) as server:
        yield server


def predict(server, model, **body):
    return server.post(f"/v1/models/{model}:predict", body)


def assert_like(predictions, library, rows, label, probabilities):
    assert [each[label] for each in predictions] == library.predict(rows).tolist()
    np.testing.assert_allclose([each[probabilities] for each in predictions], library.predict_proba(rows), atol=1e-5)


@pytest.mark.parametrize(
    "rows",
    [
        PEOPLE,
        PEOPLE[["plan", "visits", "age"]].convert_dtypes(),
        pa.Table.from_pandas(PEOPLE),
        PEOPLE.to_dict("records"),
    ],
    ids=["frame", "nullable", "arrow", "dicts"],
)
def test_scikit_learn_with_text_and_missing_values(served, trained, rows):
    assert_like(served.client.predict("churn", rows), trained[0], PEOPLE, "output_label", "output_probability")
    assert served.client.model_metadata("churn")["parameters"]["classes"] == ["left", "stayed"]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_lightgbm_with_missing_values(served, trained):
    assert_like(served.client.predict("trees", NUMBERS), trained[1], NUMBERS, "label", "probabilities")
    got = predict(served, "trees", instances=[[None, 3], {"features": [30, True]}]).json["predictions"]
    assert_like(got, trained[1], np.float32([[np.nan, 3], [30, 1]]), "label", "probabilities")
    assert served.client.model_metadata("trees")["parameters"]["classes"] == [3, 7]
    with pytest.raises(InvalidArgumentError, match="in the order that it was trained on"):
        served.client.predict("trees", PEOPLE[["visits", "age"]])


def test_the_forms_of_tensorflow_serving(served):
    assert predict(served, "double", instances=[1, None, "inf"], signature_name="serving_default").json == {
        "predictions": [2, None, "Infinity"]
    }
    assert predict(served, "versioned/versions/2", instances=[1]).json == {"predictions": [2]}
    assert predict(served, "double", instances=[]).json == {"predictions": []}
    assert predict(served, "double", inputs=[1, 2]).json == {"outputs": [2, 4]}
    assert predict(served, "two", inputs={"a": [1], "b": [2]}).json == {"outputs": {"sum": [3], "less": [True]}}
    assert predict(served, "text", instances=["é", {"b64": "YWI="}]).json == {"predictions": ["éé", "abab"]}
    assert predict(served, "sums", instances=[[1, 2], [3, 4]]).json == {"predictions": [3, 7]}
    assert predict(served, "total", inputs=[[1, 2], [3, 4]]).json == {"outputs": 10}
    mixed = predict(served, "churn", instances=[ROW, ROW | {"age": [25]}]).json["predictions"]
    assert mixed[0] == mixed[1]
    assert served.client.predict("double", range(40_000)) == list(range(0, 80_000, 2))


def test_a_model_of_one_row_runs_for_each(served):
    files = [b"a b", b"\xff"]
    encoded = [{"b64": base64.b64encode(file).decode()} for file in files]
    expected = [
        {"words": ["a", "b"], "size": 3, "file_bytes": encoded[0]},
        {"words": [encoded[1]], "size": 1, "file_bytes": encoded[1]},
    ]

    async def ask():
        async with AsyncClient(served.url) as client:
            return await client.predict("split", files), await client.call("sum", x=[1, 2])

    assert asyncio.run(ask()) == (expected, 3)
    assert predict(served, "split", instances=["a"] * 4097).is_error(413, "too_large", "4096 instances")


@pytest.mark.parametrize(
    ("model", "body", "words"),
    [
        ("churn", {"instances": [ROW, ROW | {"plan": None}]}, "instances[1], field 'plan': it holds null"),
        ("churn", {"instances": [ROW, ROW | {"visits": None}]}, "instances[1], field 'visits': it holds null"),
        ("churn", {"instances": [ROW | {"visits": 1.5}]}, "instances[0], field 'visits': it holds 1.5"),
        ("churn", {"instances": [ROW | {"age": "25"}]}, "instances[0], field 'age'"),
        ("churn", {"instances": [ROW | {"age": [1, 2]}]}, "the shape [2], in place of [1]"),
        ("churn", {"instances": [ROW, {"age": 1, "visits": 1}]}, "instances[1] lacks the field 'plan'"),
        ("churn", {"instances": [ROW | {"Age": 1}]}, "no field 'Age'"),
        ("churn", {"instances": [[25, 1, "free"]]}, "must be an object with"),
        ("trees", {"instances": [[1, 2], [1]]}, "instances[1], field 'features'"),
        ("text", {"instances": [{"b64": "%"}]}, "not base64"),
        ("total", {"instances": [[1, 2]]}, "send inputs"),
        ("double", {"instances": {"x": 1}}, "a list of rows"),
        ("double", {"instances": [1], "inputs": [1]}, "either"),
        ("double", {"instance": [1]}, "did you mean 'instances'"),
        ("double", {"instances": [1], "signature_name": "other"}, "signature_name"),
    ],
)
def test_a_refusal_names_the_row_and_the_field(served, model, body, words):
    assert predict(served, model, **body).is_invalid(words)


def test_the_sdks_own_refusals(served):
    with pytest.raises(NotFoundError, match="did you mean 'churn'"):
        served.client.predict("chrun", [ROW])
    with pytest.raises(InvalidArgumentError, match="lone row"):
        served.client.predict("churn", ROW)
