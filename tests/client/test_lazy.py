"""Expressions on handles."""

import operator

import numpy as np
import pytest

import opserve_kernels
from opserve_client import Client, InvalidArgumentError, is_tensor, save_pipeline
from opserve_kernels._catalogue import OPS
from tests.support import models
from tests.support.server import InProcess

MATRIX = np.float32([[0.5, 2], [-3, 0.25]])


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.tensors], ids=lambda op: op.name)
@pytest.mark.thorough
def test_each_op_is_a_lazy_method(server, op):
    example = op.example if np.dtype(float) in op.datatypes else op.example_in_fp32()  # A lazy list is FP64.
    first, arguments = op.tensor_names[0], dict(example)
    with Client(server.url) as client:
        result = getattr(client.lazy(arguments.pop(first)), op.name)(**arguments)
        got = (
            dict(zip(result, client.fetch(*result.values()), strict=True))
            if isinstance(result, dict)
            else result.numpy()
        )
    np.testing.assert_equal(got, opserve_kernels.call(op.name, **example))


@pytest.mark.parametrize(
    "name_in_operator",
    ["eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "add", "sub", "mul", "truediv", "matmul"],
)
def test_operators_either_way_round(client, done, name_in_operator):
    apply = getattr(operator, name_in_operator)
    x = np.int32([[6, 3], [1, 2]]) if name_in_operator in ("and_", "or_", "xor") else MATRIX
    for other in (x.T, *([] if name_in_operator == "matmul" else [2, x.dtype.type(2)])):
        np.testing.assert_array_equal(done(apply(client.lazy(x), other).numpy()), apply(x, other))
        np.testing.assert_array_equal(done(apply(other, client.lazy(x)).numpy()), apply(other, x))


def test_an_expression_is_one_request(server, name, monkeypatch):
    with Client(server.url) as client:
        table, sent, send = client.put(name, MATRIX), [], client._transport.send
        monkeypatch.setattr(client._transport, "send", lambda *arguments: sent.append(arguments[0]) or send(*arguments))
        inside = ((table > 0) & ~(table >= 1)).sum()
        bags = table.gather([1, 0, 0]).segment_sum([0, 0, 1])
        best = client.lazy_infer("two", {"a": -bags.max(dims=1), "b": MATRIX[0]})["sum"].top_k(k=inside)
        assert not sent
        assert [each.tolist() for each in client.fetch(inside, best["values"], table)] == [
            2,
            [0, -1.75],
            MATRIX.tolist(),
        ]
        assert len(sent) == 1


def test_what_runs_at_once(client, done, name):
    table = client.put(name, MATRIX)
    assert client.sum(table * 2, dims=1).tolist() == [5, -5.5]
    assert client.top_k(table.reshape(shape=-1), k=1)["indices"].tolist() == [1]
    assert client.infer("double", {"x": table.sum(dims=0)})["y"].tolist() == [-5, 4.5]
    assert done(table.scatter_nd_add_((table < 0).nonzero(), table.gather_nd([[0, 1]]))) is table
    stored = done((table + 1).max(dims=1, out=f"{name}.max"))
    assert (is_tensor(stored), done(stored.numpy()).tolist()) == (True, [3, 1.25])
    filled = np.empty(2, np.float32)
    assert done(table.min(dims=1, out=filled)) is filled
    assert done((table * 1).scatter_nd_add_([[0, 0]], [1])).tolist() == [[1.5, 2], [-1, 0.25]]


def test_misuse_says_what_to_do(client, done):
    x = client.lazy(MATRIX)
    with pytest.raises(TypeError, match=r"\.any\(\)\.numpy\(\)"):
        _ = 0 < x < 1
    with pytest.raises(AttributeError, match=r"call \.numpy\(\)"):
        _ = (x + 1).shape
    with pytest.raises(InvalidArgumentError, match=r"step 'sum_1'.*dim 5"):
        done((x + 1).sum(dims=5).numpy())
    with pytest.raises(InvalidArgumentError, match="for save_pipeline"):
        done(client.placeholder("p", "FP32", [1]).sum().numpy())


def test_saving_an_expression(tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    with InProcess(models=tmp_path) as server, Client(server.url) as client:
        scores = client.put("table", MATRIX) @ client.placeholder("query", np.float32, [2]) + np.float32([0.1, 9])
        save_pipeline(tmp_path / "rank.pipeline.json", {"best": client.lazy_infer("double", {"x": scores})["y"].max()})
        client.load_model("rank")
        assert client.infer("rank", {"query": np.float32([1, 4])})["best"] == pytest.approx(2 * (0.5 + 8 + 0.1))
        assert client.model_metadata("rank")["outputs"] == [{"name": "best", "datatype": "FP32", "shape": []}]
        with pytest.raises(InvalidArgumentError, match="cannot be saved"):
            save_pipeline(tmp_path / "bad.pipeline.json", {"out": scores + np.float32([np.nan])})
