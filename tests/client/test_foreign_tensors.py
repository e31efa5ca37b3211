"""Other libraries' tensors. PyTorch's are real where it is installed, and a stand-in's elsewhere."""

import array
import sys

import numpy as np
import pytest

from opserve_client import InvalidArgumentError
from tests.client import fake_torch

try:
    import torch
except ImportError:
    torch = fake_torch

VALUES = [[1.0, 2.0], [3.0, 4.0]]
KINDS = {
    "plain": (lambda: torch.tensor(VALUES, dtype=torch.float32), "FP32"),
    "bfloat16": (lambda: torch.tensor(VALUES, dtype=torch.bfloat16), "BF16"),
    "grad": (lambda: torch.tensor(VALUES, dtype=torch.float32, requires_grad=True), "FP32"),
    "bfloat16 grad": (lambda: torch.tensor(VALUES, dtype=torch.bfloat16, requires_grad=True), "BF16"),
    "strided": (lambda: torch.tensor(VALUES, dtype=torch.bfloat16).t(), "BF16"),
    "conjugate": (lambda: torch.tensor(np.complex64(VALUES) + 1j).conj(), "COMPLEX64"),
}
if torch is not fake_torch:
    KINDS["negative"] = (lambda: torch.tensor(np.complex64(VALUES) * 1j).conj().imag, "FP32")
    KINDS["inference"] = (torch.inference_mode()(lambda: torch.tensor(VALUES)), "FP32")
    KINDS["parameter"] = (lambda: torch.nn.Parameter(torch.tensor(VALUES)), "FP32")


@pytest.fixture(autouse=True)
def imported_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch)


@pytest.mark.parametrize(("make", "datatype"), KINDS.values(), ids=KINDS)
@pytest.mark.thorough
def test_torch_tensors_are_read_and_written(client, server, name, make, datatype):
    x, out = make(), make()
    before = np.array(x.tolist())
    assert client.put(name, x).datatype == datatype
    assert server.fetch(name).tolist() == before.tolist()
    assert client.add(x, x, out=out) is out
    assert out.tolist() == (before * 2).tolist()
    result = client.scatter_nd_add_(x, torch.tensor([[0, 1]]), [10])
    before[0, 1] += 10
    assert x.tolist() == result.tolist() == before.tolist()


def test_torch_tensors_elsewhere(client):
    x = torch.tensor([1.0, 2.0], dtype=torch.float32, requires_grad=True)
    assert client.infer("double", {"x": x})["y"].tolist() == [2, 4]
    assert client.sum([x, x], dims=torch.tensor(0)).tolist() == [2, 4]
    assert client.less_(x, 2).tolist() == [True, False]
    with pytest.raises(InvalidArgumentError, match="out is float32"):
        client.less(x, 2, out=x)
    assert x.tolist() == [1, 2]


def has_array(give):
    return type("HasArray", (), {"__array__": lambda self, dtype=None, copy=None: give()})()


def test_other_writable_tensors_are_overwritten(client):
    memory = array.array("i", [1, 2])
    view = np.asarray(memory)
    dlpack = type("HasDlpack", (), {"__dlpack__": view.__dlpack__, "__dlpack_device__": view.__dlpack_device__})()
    for x in (memory, has_array(lambda: view), dlpack):
        view[:] = 1, 2
        client.bitwise_or_(x, 4)
        assert memory.tolist() == [5, 6]
        assert client.add(x, 1, out=x) is x
        assert memory.tolist() == [6, 7]


def test_a_tensor_that_cannot_be_overwritten_says_so(client):
    memory = np.int32([1, 2])
    for x in (has_array(memory.copy), has_array(lambda: np.broadcast_to(memory, 2))):
        with pytest.raises(InvalidArgumentError, match="cannot overwrite this HasArray"):
            client.bitwise_or_(x, 4)
        with pytest.raises(InvalidArgumentError, match="out must be"):
            client.add(memory, 1, out=x)
    assert memory.tolist() == [1, 2]
