"""Every op and datatype on `ort-cuda`: on a GPU if there is one, and always on its stand-in."""

from functools import partial

import numpy as np
import pytest

from opserve_kernels import InvalidArgumentError, UnsupportedError, call
from opserve_kernels._backends import ORT_CUDA
from opserve_kernels._catalogue import find_op
from opserve_kernels._check.runner import SMALL_AND_VECTOR_SIZES, cases, judge
from opserve_kernels._engine import bind, check_values, run
from opserve_kernels._ort import device as device_module
from opserve_kernels._ort.cuda_graph import CudaGraph
from opserve_kernels._ort.runtime import CPU
from tests.kernels.test_properties import MATRIX, is_refused_by_ort

on_cuda = partial(call, backend="ort-cuda")


@pytest.mark.parametrize(("op", "dtype"), MATRIX)
def test_op_matches_its_reference(op, dtype, device):
    def from_device_memory(**arguments):
        bound = check_values(bind(find_op(op.name), arguments), 1 << 40)
        tensors = {name: device.upload(each) if each.size else each for name, each in bound.tensors.items()}
        outputs = run(bound._replace(tensors=tensors), ORT_CUDA)
        return outputs.get("out", outputs)

    refused = op.name in ("prod", "top_k", "cumsum", "pad") or is_refused_by_ort(op, dtype)
    for seed, run_op in enumerate((partial(on_cuda, op.name), from_device_memory)):
        verdict = judge(run_op, cases(op, dtype, SMALL_AND_VECTOR_SIZES, seed, ORT_CUDA))
        assert verdict.outcome == ("unsupported" if refused else "pass"), verdict.detail


def test_what_cudas_own_kernels_get_wrong(device):
    lowest = np.full((2, 12), -np.inf, np.float32)
    assert on_cuda("max", x=lowest, dims=1).tolist() == [-np.inf] * 2
    assert on_cuda("min", x=-lowest) == np.inf
    assert on_cuda("argmax", x=lowest, axis=1).tolist() == [0, 0]
    assert on_cuda("argmax", x=[2**62, 2**62 + 1, 2**62 + 1]) == 1
    assert on_cuda("max", x=[2**53, 2**53 + 1]) == on_cuda("sum", x=[2**53 + 1, 0]) == 2**53 + 1
    assert on_cuda("scatter_nd_add", x=np.int32([-2]), index=[[0], [0]], updates=[3, -(2**30)]).tolist() == [1 - 2**30]
    assert on_cuda("scatter_nd", index=[[0], [0]], updates=np.float32([1e-45, 1e-45]), shape=[1]) > 0
    assert on_cuda("matmul", x=np.full((64, 64), 1 + 2**-20, np.float32), y=np.eye(64, dtype=np.float32)).min() > 1
    with pytest.raises(InvalidArgumentError, match="outside"):
        on_cuda("gather", x=[4, 5, 6], indices=[3])


def test_more_elements_than_32_bits_index(device):
    with pytest.raises(UnsupportedError, match="2147483647 elements"):
        on_cuda("allclose", x=np.zeros((1 << 16, 1), np.int8), y=np.zeros(1 << 15, np.int8))


def test_only_arithmetic_on_shapes_may_be_left_to_the_cpu(monkeypatch):
    def leaves(op_type):
        def nodes_elsewhere(session, provider):
            return [node for node in real(session, CPU._replace(name="none"))[0] if node.op_type == op_type], 0

        monkeypatch.setattr(device_module, "nodes_elsewhere", nodes_elsewhere)
        monkeypatch.setattr(ORT_CUDA, "opened", device_module.OrtDevice("CUDA", CPU, CudaGraph, 1))

    real = device_module.nodes_elsewhere
    leaves("Gather")  # which picks the count from the shape
    assert on_cuda("mean", x=[1.0, 2.0]) == 1.5
    leaves("ReduceSum")
    with pytest.raises(UnsupportedError, match="CUDA has no ReduceSum"):
        on_cuda("mean", x=[1.0, 2.0])
