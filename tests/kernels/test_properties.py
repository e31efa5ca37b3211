"""Every op, datatype and back end against the plain references, on seeded random cases."""

import pickle
from functools import partial

import numpy as np
import pytest

from opserve_kernels import InvalidArgumentError, call
from opserve_kernels._backends import BACKENDS
from opserve_kernels._caller import Caller, this_thread
from opserve_kernels._catalogue import OPS, VARIANTS
from opserve_kernels._check import CASE_MAKERS
from opserve_kernels._check.runner import SMALL_AND_VECTOR_SIZES, THREADED_BYTES, cases, datatypes_of, difference, judge
from opserve_kernels._datatypes import BYTES, COMPLEX, FP32, FP64, INT32, INT64, NAMES

COMMON = (FP32, INT64, BYTES)
MOVES_VALUES = {"gather", "gather_nd", "is_empty", "scatter_nd_update", "full", "reshape", "transpose", "unsqueeze"}
MOVES_VALUES |= {"squeeze", "slice", "shape_of", "take_along_axis"}
NATIVE_ONLY = {"searchsorted", "unique", "decode_image", "image_size", "resize", "nms"}
NOT_IN_GRAPHS = NATIVE_ONLY | {"isin", "nearest"}
EXHAUSTIVE = (pytest.mark.thorough, pytest.mark.exhaustive)


def marks_for(op_number, dtype):
    """Each op gets a fourth of the rarer datatypes in CI. Its neighbours, which share its loops, get the others."""
    if dtype in COMMON:
        return ()
    return (pytest.mark.thorough,) if (op_number + list(NAMES).index(dtype)) % 4 == 0 else EXHAUSTIVE


MATRIX = [
    pytest.param(op, dtype, id=f"{op.name}-{NAMES[dtype]}", marks=marks_for(number, dtype))
    for number, op in enumerate(OPS.values())
    for dtype in datatypes_of(op)
]


def is_refused_by_ort(op, dtype):
    return op.name in NOT_IN_GRAPHS or dtype == BYTES or (dtype in COMPLEX and op.name not in MOVES_VALUES)


@pytest.mark.parametrize("backend", ["native", "ort-cpu"])  # Those of the GPU have tests of their own.
@pytest.mark.parametrize(("op", "dtype"), MATRIX)
def test_op_matches_its_reference(op, dtype, backend):
    sizes = (*SMALL_AND_VECTOR_SIZES * 2, THREADED_BYTES // dtype.itemsize)
    verdict = judge(partial(call, op.name, backend=backend), cases(op, dtype, sizes))
    lacks_kernels = backend == "ort-cpu" and is_refused_by_ort(op, dtype)
    assert verdict.outcome == ("unsupported" if lacks_kernels else "pass"), verdict.detail


def test_every_op_has_kernels_and_cases():
    lacking = {name: OPS.keys() ^ backend.kernels.keys() for name, backend in BACKENDS.items()}
    assert lacking == {"native": set(), "ort-cpu": NOT_IN_GRAPHS, "ort-cuda": NOT_IN_GRAPHS, "cuda": NATIVE_ONLY}
    assert set(CASE_MAKERS) == set(OPS)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.thorough
def test_the_cases_catch_a_wrong_answer(op):
    def last_element_changed(**arguments):
        result = call(op.name, **arguments)
        changed = [*result.values()][-1] if isinstance(result, dict) else result
        if changed.size:
            changed.flat[-1] = not changed.flat[-1]
        return result

    dtype = next(each for each in (FP32, INT32, BYTES) if each in op.datatypes)
    assert judge(last_element_changed, cases(op, dtype, SMALL_AND_VECTOR_SIZES)).outcome == "wrong"


def results_by_thread_count(op, arguments):
    results = set()
    try:
        for threads in (1, 2, 5):
            this_thread.caller = Caller(threads)
            results.add(pickle.dumps(call(op, **arguments)))
    finally:
        del this_thread.caller
    return results


@pytest.mark.thorough
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_thread_count_changes_no_bit(op):
    dtype = next(each for each in (FP64, INT32, BYTES, FP32) if each in op.datatypes)
    valid = [case for case in cases(op, dtype, (1 << 20,) * 4) if case.expected is not None]
    assert valid
    assert [len(results_by_thread_count(op.name, case.arguments)) for case in valid] == [1] * len(valid)


@pytest.mark.parametrize(
    "variant", [variant for variant in VARIANTS.values() if variant.name != variant.op.name], ids=lambda f: f.name
)
@pytest.mark.thorough
def test_aliases_and_in_place_forms(variant, backend):
    answered = 0
    for case in cases(variant.op, INT32, (8,) * 30 + (5000,)):
        if case.expected is None:
            continue
        x = case.arguments["x"]
        before = x.copy()
        if variant.mutates and case.expected.shape != x.shape:
            with pytest.raises(InvalidArgumentError, match="cannot put a result of shape"):
                call(variant.name, backend=backend, **case.arguments)
        else:
            result = call(variant.name, backend=backend, **case.arguments)
            assert difference(result, case.expected) is None
            answered += 1
            if variant.mutates and result.dtype == x.dtype:
                assert result is x
                continue
        np.testing.assert_array_equal(x, before)
    assert answered


@pytest.mark.parametrize("dtype", [FP32, FP64])
@pytest.mark.parametrize(
    ("shape", "dims"), [((100_003, 8), [1]), ((100_003, 13), [1]), ((701, 1003), [0]), ((37, 4999, 7), [0, 2])]
)
@pytest.mark.thorough
def test_thread_count_changes_no_bit_of_a_sum_that_rounds(dtype, shape, dims):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    assert len(results_by_thread_count("sum", {"x": x, "dims": dims})) == 1
