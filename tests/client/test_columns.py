"""Columns of pandas and Arrow as tensors, and plain lists as a model's inputs."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from opserve_client import InvalidArgumentError

BIG = 2**53 + 1
ROWS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
VECTORS = pa.array(ROWS, pa.list_(pa.float32(), 2))


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([BIG, None], dtype="Int64"),
        pd.Series([0.5, None], dtype="Float64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series([BIG, None], dtype="int64[pyarrow]"),
        pd.array([BIG, None]),
        pd.DataFrame({"a": [1, 2], "b": pd.array([BIG, None])}),
        pa.array([BIG, None]),
        pa.chunked_array([[BIG], [None]], pa.int64()),
        pa.array([[1, None]]),
        pa.array([[1], None]),
        np.ma.array([1, 2], mask=[False, True]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_missing_value_is_named(client, column):
    with pytest.raises(InvalidArgumentError, match=r"x is not a tensor: .*value at \[1.*\] is missing"):
        client.max(column)


def test_whole_columns_keep_their_values(client):
    for column in (pd.Series([BIG, 1], dtype="Int64"), pd.Series([BIG], dtype="int64[pyarrow]"), pa.array([BIG])):
        assert client.max(column).item() == BIG
    assert client.max(pd.DataFrame({"a": [1], "b": pd.array([BIG])})).item() == BIG
    assert np.isnan(client.max(pd.Series([1.0, np.nan])))


@pytest.mark.parametrize(
    "column",
    [
        VECTORS,
        pa.chunked_array([VECTORS[:1], VECTORS[1:]]),
        pa.array([[0, 0], *ROWS], pa.list_(pa.float32()))[1:],
        pd.Series(list(np.float32(ROWS))),
        VECTORS.to_pandas(types_mapper=pd.ArrowDtype),
    ],
    ids=["fixed", "chunked", "sliced", "series", "series of arrow"],
)
def test_a_column_of_vectors_is_a_matrix(client, column):
    np.testing.assert_array_equal(client.abs(column), np.float32(ROWS), strict=True)


def test_vectors_of_different_lengths_are_refused(client):
    for column in (pa.array([[1], [2, 3, 4]]), pd.Series([np.ones(1), np.ones(3)])):
        with pytest.raises(InvalidArgumentError, match="not a tensor"):
            client.abs(column)


def test_a_list_takes_the_models_type(client, done):
    for x in ([51.5], (51.5,)):
        np.testing.assert_array_equal(client.infer("double", {"x": x})["y"], np.float32([103]), strict=True)
    assert client.infer("scalar", {"x": 2})["y"] == -2
    assert client.infer("double", {"x": []})["y"].shape == (0,)
    assert done(client.lazy_infer("double", {"x": [1, 2]})["y"].sum().item()) == 6
    with pytest.raises(InvalidArgumentError, match=r"i\[0\] is 0.5, which does not fit INT64"):
        client.infer("brain", {"x": [1], "i": [0.5]})
    with pytest.raises(InvalidArgumentError, match="must be FP32"):
        client.infer("double", {"x": np.float64([1])})
