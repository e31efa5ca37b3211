"""Which tensor a Python list becomes."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opserve_client import Client, InvalidArgumentError, save_pipeline
from tests.support.server import InProcess

BIG = 2**63 + 5
MEAN = [0.485, 0.456, 0.406]


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([BIG, 7], np.uint64([BIG, 7])),
        (([BIG], (True,)), np.uint64([[BIG], [1]])),
        (range(2**63 - 1, 2**63 + 1), np.uint64([2**63 - 1, 2**63])),
        ([np.uint64([BIG]), np.int64([7])], np.array([[BIG], [7]], np.uint64)),
        ([np.uint64(2**62 + 1), -1], np.int64([2**62 + 1, -1])),
        ([BIG, 0.5], np.float64([BIG, 0.5])),
        ([[]], np.float64([[]])),
    ],
)
def test_integers_stay_exact(client, server, name, done, values, wanted):
    client.put(name, values)
    same(server.fetch(name), wanted)
    same(client.reshape(values, shape=wanted.shape), wanted)
    same(done(client.lazy(values).numpy()), wanted)


@pytest.mark.parametrize("values", [[BIG, -1], [[2**64], [1]], (-(2**63) - 1,), 2**64])
def test_integers_that_no_type_holds(client, name, values):
    for attempt in (lambda: client.put(name, values), lambda: client.infer("double", {"x": values})):
        with pytest.raises(InvalidArgumentError, match="neither INT64 nor UINT64"):
            attempt()


def test_large_integers_as_other_arguments(client, name, done):
    ids = client.put(name, np.uint64([0, 0]))
    for x in (np.uint64([0, 0]), ids, ids * 1):
        same(client.scatter_nd_update(x, [[0], [1]], [BIG, 7]), np.uint64([BIG, 7]))
        same(client.add(x, [BIG, 7]), np.uint64([BIG, 7]))
    assert client.equal(np.uint64([BIG - 1, 7]), [BIG, 7]).tolist() == [False, True]
    same(client.add(np.zeros(2), [BIG, -1]), np.float64([BIG, -1]))
    with pytest.raises(InvalidArgumentError, match=f"{BIG}, which does not fit FP32"):
        client.infer("double", {"x": [BIG, 7]})
    with pytest.raises(InvalidArgumentError, match=f"UINT64|{BIG}"):
        client.gather([1, 2], [BIG, 0])


@pytest.fixture(params=["array", "lazy", "resident", "expression"])
def operand(request, client, name):
    return {
        "array": lambda x: x,
        "lazy": client.lazy,
        "resident": lambda x: client.put(name, x),
        "expression": lambda x: client.lazy(x).reshape(shape=x.shape),
    }[request.param]


def test_a_list_takes_the_other_operands_type(client, operand):
    floats = ["add", "subtract", "multiply", "divide", "matmul", "concat"]
    for x, values, ops in (
        (np.float32([1, 2, 3]), MEAN, floats),
        (np.array([1, 2, 3], bfloat16), tuple(MEAN), ["subtract"]),
        (np.float16([1, 2]), [0, -math.inf], ["add"]),
        (np.complex64([1j, 2]), [0.5, 2], ["multiply"]),
        (np.uint8([12, 5]), [10, 3], ["add", "concat", "bitwise_and", "bitwise_or", "bitwise_xor"]),
        (np.int32([12, 5]), [1.0, 2.0], ["bitwise_and"]),
    ):
        given, typed = operand(x), np.array(values, x.dtype)
        for op in (getattr(client, name) for name in ops):
            same(op(given, values), op(x, typed))
            same(op(values, given), op(typed, x))
    x = np.float32([1, 2, 3])
    same(client.where([1, 0, 1], operand(x), MEAN), np.float32([1, MEAN[1], 3]))
    same(client.where([1, 0, 1], MEAN, operand(x)), np.float32([MEAN[0], 2, MEAN[2]]))
    with pytest.raises(InvalidArgumentError, match="do not fit UINT8"):
        client.add(operand(np.uint8([1])), [300])


def test_a_list_keeps_a_type_that_the_op_takes(client, operand):
    same(client.multiply(operand(np.int64([3])), [0.5]), np.float64([1.5]))
    same(client.multiply(operand(np.int64([3])), [np.float32(0.5)]), np.float32([1.5]))
    same(client.multiply(operand(np.float16([3])), [2]), np.float16([6]))
    same(client.add(operand(np.float64([3])), [math.nan]), np.float64([math.nan]))
    assert not client.equal(operand(np.float32([0.1])), [0.1])


def test_lists_in_operators_and_writes(client, server, name, done):
    x = np.float32([1, 2, 3])
    table = client.put(name, x)
    same(done((table - MEAN).numpy()), x - np.float32(MEAN))
    same(done((MEAN / (table * 2)).numpy()), np.float32(MEAN) / (x * 2))
    server.put(name, x.astype(np.float64))  # The handle still says FP32.
    assert client.subtract(table, MEAN, out=table) is table
    same(server.fetch(name), x.astype(np.float64) - MEAN)
    bits = client.put(name, np.uint8([12]))
    assert client.bitwise_and_(bits, [10]) is bits
    same(server.fetch(name), np.uint8([8]))


def test_lists_in_a_saved_pipeline(tmp_path):
    x = np.float32([1, 2, 3])
    with InProcess(models=tmp_path) as server, Client(server.url) as client:
        image = client.placeholder("x", "FP32", [3])
        outputs = {"scaled": (image - MEAN) / MEAN, "ids": client.lazy([BIG, 7]) + 0, "id": client.lazy(BIG) + 0}
        save_pipeline(tmp_path / "p.pipeline.json", outputs)
        client.load_model("p")
        got = client.infer("p", {"x": x})
        with pytest.raises(InvalidArgumentError, match="cannot be saved"):
            save_pipeline(tmp_path / "bad.json", {"out": image * 2 + [math.inf]})
    same(got["scaled"], (x - np.float32(MEAN)) / np.float32(MEAN))
    same(got["ids"], np.uint64([BIG, 7]))
    same(got["id"], np.uint64(BIG))
