"""The estimates from which a server decides where an op runs."""

import sys
from contextlib import suppress

import numpy as np
import pytest

from opserve_kernels import OpError
from opserve_kernels._api import FP32, NATIVE, OPS, TensorSpec, bind, check_values, find_op, run
from opserve_kernels._check.runner import cases
from opserve_kernels._native import pool
from tests.kernels.test_properties import MATRIX

TABLE = TensorSpec(FP32, (10**7, 64))
ROWS = np.zeros((2, 1), np.int64)
CHEAP = 1 << 22
HEAVY = 1 << 26


def cost(op, **arguments):
    return bind(find_op(op), arguments).cost_on(NATIVE)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("gather", {"indices": ROWS}),
        ("gather_nd", {"index": ROWS}),
        ("embedding_bag", {"indices": ROWS}),
        ("slice", {"starts": [0], "ends": [2]}),
        ("shape_of", {}),
        ("is_empty", {}),
    ],
)
def test_reading_a_few_rows_of_a_large_tensor_is_cheap(op, arguments):
    assert cost(op, x=TABLE, **arguments).nbytes < CHEAP


def test_a_scatter_is_cheap_only_in_place():
    bound = bind(find_op("scatter_nd_add_"), {"x": TABLE, "index": ROWS, "updates": np.ones((2, 64), FP32)})
    assert bound.cost_in_place().nbytes < CHEAP
    assert bound.cost_on(NATIVE).nbytes > HEAVY


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("full", {"shape": [10**8], "value": 1}),
        ("add", {"x": np.ones((10**4, 1)), "y": np.ones(10**4)}),
        ("allclose", {"x": np.ones((10**4, 1)), "y": np.ones(10**4)}),
        ("matmul", {"x": np.ones((900, 900), FP32), "y": np.ones((900, 900), FP32)}),
        ("embedding_bag", {"x": np.ones((1, 10**4), FP32), "indices": np.zeros((1, 10**4), np.int64)}),
        ("nearest", {"x": np.ones((10**4, 4), FP32), "queries": np.ones((10**4, 4), FP32)}),
        ("unique", {"x": np.ones(10**5)}),
        ("decode_image", OPS["decode_image"].example),
    ],
)
def test_small_inputs_that_make_much_work_are_heavy(op, arguments):
    assert cost(op, **arguments).nbytes > HEAVY


def test_offsets_into_a_matrix_of_indices_may_need_the_compiler():
    """Each column then has its own bags, and whether those need sorting depends on the offsets' values."""
    assert cost("embedding_bag", x=TABLE, indices=[[0, 1], [2, 3]], offsets=[0, 1]).may_wait
    assert not cost("embedding_bag", x=TABLE, indices=[0, 1, 2, 3], offsets=[0, 1]).may_wait
    assert not cost("embedding_bag", x=TABLE, indices=[[0, 1], [2, 3]]).may_wait


def test_axes_that_python_hashes_alike_have_different_signatures():
    assert cost("sum", x=np.ones((3, 3)), dims=-1).signature != cost("sum", x=np.ones((3, 3)), dims=-2).signature


def with_other_values(arguments, change):
    return {
        name: change(value.ravel()).reshape(value.shape) if isinstance(value, np.ndarray) and value.size else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize(("op", "dtype"), MATRIX)
@pytest.mark.thorough
def test_a_signature_that_has_run_needs_no_other_loop(op, dtype, monkeypatch):
    """The server relies on this to run an op on its event loop, where it must not wait for the compiler."""
    used = []

    def parallel_for(loop, *arguments, real=pool.parallel_for, **options):
        used.append(loop)
        real(loop, *arguments, **options)

    assert NATIVE.kernels
    for name, module in list(sys.modules.items()):
        if name.startswith("opserve_kernels._native.") and hasattr(module, "parallel_for"):
            monkeypatch.setattr(module, "parallel_for", parallel_for)
    loops_by_signature = {}
    for case in cases(op, dtype, (8, 8, 300, 300, 5000)):
        for change in (np.copy, np.sort, lambda values: np.sort(values)[::-1].copy(), np.zeros_like):
            with suppress(OpError):
                bound = bind(find_op(op.name), with_other_values(case.arguments, change)).with_full_shapes()
                used.clear()
                run(check_values(bound, 1 << 30), NATIVE)
                if not bound.plan.cost.may_wait and bound.plan.cost.nbytes <= CHEAP:
                    assert set(used) <= loops_by_signature.setdefault(bound.plan.cost.signature, set(used))
