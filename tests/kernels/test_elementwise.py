"""What the random cases reach too rarely: the elementwise loops on odd shapes, and the options of the table ops."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from opserve_kernels import InvalidArgumentError, TooLargeError, call
from opserve_kernels._catalogue import OPS
from opserve_kernels._check.runner import cases, judge
from opserve_kernels._datatypes import FP16, FP32, FP64, INT8, NAMES
from opserve_kernels._native import arithmetic, bounds, moving

TABLE = np.int8([[100, -100], [90, -90], [1, 2]])


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [FP16, FP32, FP64, INT8], ids=NAMES.get)
@pytest.mark.parametrize("op", ["multiply", "maximum", "where", "cast", "abs", "transpose", "slice", "pad", "concat"])
def test_the_loops_on_shapes_that_numpy_usually_gets(monkeypatch, op, dtype):
    for module in (arithmetic, bounds, moving):
        monkeypatch.setattr(module, "SMALL", 0)
    verdict = judge(partial(call, op), cases(OPS[op], dtype, (8, 8, 60, 300, 5000) * 20))
    assert verdict.outcome == "pass", verdict.detail


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", ["exp", "log"])
def test_exp_and_log_are_within_4_units_everywhere(op, dtype, backend):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    any_bits = np.frombuffer(rng.bytes(size * 10**6), dtype)
    x = np.concatenate(
        [any_bits, *(rng.normal(mean, spread, 10**5) for mean, spread in ((1, 1e-3), (0, 3), (0, 300)))], dtype=dtype
    )
    with np.errstate(all="ignore"):
        exact = getattr(np, op)(x.astype(np.longdouble))
        got, nearest = call(op, x=x, backend=backend), exact.astype(dtype)
        assert (np.abs(got - exact) / np.spacing(np.abs(nearest)))[np.isfinite(nearest)].max() <= 4
    np.testing.assert_array_equal(got[~np.isfinite(nearest)], nearest[~np.isfinite(nearest)])


@pytest.mark.thorough
def test_a_large_cast_rounds_once_and_names_what_does_not_fit():
    ties = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    near = ((ties[1:] + ties[:-1]) / 2)[:, None] * [1 - 2.0**-40, 1, 1 + 2.0**-40]
    np.testing.assert_array_equal(call("cast", x=near, datatype="FP16"), near.astype(np.float16))
    for dtype, lowest, unfit in (np.int8, -128.9, -129), (np.int32, -(2.0**31), 2.0**31), (np.uint8, -0.9, np.nan):
        x = np.full(10**6, lowest, np.float32)
        assert (call("cast", x=x, datatype=dtype) == int(lowest)).all()
        x[-2] = unfit
        with pytest.raises(InvalidArgumentError, match=r"x\[999998\]"):
            call("cast", x=x, datatype=dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "normalize"])
def test_short_lines_give_what_columns_do(op):
    x = np.random.default_rng(0).standard_normal((3001, 5), np.float32)
    x[7], x[8, 0], x[9, 1] = -np.inf, np.nan, -np.inf
    np.testing.assert_allclose(call(op, x=x), call(op, x=x.T, axis=0, backend="ort-cpu").T, rtol=1e-5, atol=1e-7)


def test_long_running_sums_do_not_drift(backend):
    for dtype, tolerance in (np.float32, 1e-7), (np.float64, 1e-15):
        x = np.full(10**6, 0.1, dtype)
        expected = np.arange(1, x.size + 1) * np.float64(x[0])
        np.testing.assert_allclose(call("cumsum", x=x, backend=backend), expected, rtol=tolerance)


def test_the_lowest_integer_over_minus_one_wraps(backend):
    x, y = np.int64([-(2**63), -7]), np.int64([-1, 2])
    assert call("floor_divide", x=x, y=y, backend=backend).tolist() == [-(2**63), -4]
    assert call("remainder", x=x, y=y, backend=backend).tolist() == [0, 1]
    assert call("pow", x=np.int64(3), y=39, backend=backend) == 3**39


def test_bags_as_rows_with_padding(backend):
    bag = partial(call, "embedding_bag", x=TABLE.astype(np.float32), backend=backend)
    assert bag(indices=[[0, 1], [2, 2]]).tolist() == [[190, -190], [2, 4]]
    assert bag(indices=[[0, -1], [-1, -1], [1, 2]], padding_idx=-1, mode="mean").tolist() == [
        [100, -100],
        [0, 0],
        [45.5, -44],
    ]
    assert bag(indices=[0, 2, 0], offsets=[0, 2], weights=[5, 2, 5], padding_idx=0).tolist() == [[2, 4], [0, 0]]
    assert bag(indices=[[0, 1], [2, 0]], segment_ids=[0, 0], padding_idx=0, mode="min").tolist() == [
        [[1, 2], [90, -90]]
    ]
    assert bag(indices=[[1]], padding_idx=1, num_segments=2).tolist() == [[0, 0], [0, 0]]
    with pytest.raises(InvalidArgumentError, match=r"indices\[1, 1\] is -2"):
        bag(indices=[[0, -1], [-1, -2]], padding_idx=-1)


@pytest.mark.parametrize("wider", [np.int32, pytest.param(np.float32, marks=pytest.mark.thorough)])
def test_a_wider_result_does_not_wrap(backend, wider):
    sums = call("segment_sum", data=TABLE, segment_ids=[1, 1, 0], output_dtype=wider, backend=backend)
    np.testing.assert_array_equal(sums, wider([[1, 2], [190, -190]]), strict=True)
    for mode, expected in {"sum": [191, -188], "mean": [191 / 3, -188 / 3], "max": [100, 2]}.items():
        got = call("embedding_bag", x=TABLE, indices=[[0, 1, 2]], mode=mode, output_dtype=wider, backend=backend)
        np.testing.assert_array_equal(got, np.array([expected]).astype(wider), strict=True)
    with pytest.raises(InvalidArgumentError, match="wider than INT8"):
        call("segment_sum", data=TABLE, segment_ids=[0, 0, 0], output_dtype="UINT16")


@pytest.mark.thorough
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16, np.uint8, np.complex64])
def test_other_wider_results(narrow):
    x, wider = np.array([[250], [1], [250]], narrow), np.complex128 if narrow is np.complex64 else np.float32
    got = call("embedding_bag", x=x, indices=[[0, 1, 2]], output_dtype=wider)
    np.testing.assert_array_equal(got, wider([[501]]), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.uint64])
def test_indices_of_any_integer_type(backend, dtype):
    x, ids, run = np.float32([1, 2, 4]), np.array([2, 0, 2], dtype), partial(call, backend=backend)
    assert run("gather", x=x, indices=ids).tolist() == [4, 1, 4]
    assert run("segment_sum", data=x, segment_ids=ids).tolist() == [2, 0, 5]
    assert run("embedding_bag", x=x, indices=ids, offsets=ids[1:]).tolist() == [5, 4]
    assert run("scatter_nd_add_", x=x, index=ids[:, None], updates=[1, 1, 1]).tolist() == [2, 2, 6]
    with pytest.raises(InvalidArgumentError, match=rf"indices\[0\] is {np.iinfo(dtype).max}"):
        run("gather", x=x, indices=np.array([np.iinfo(dtype).max], dtype))


def test_segment_softmax_needs_no_table_for_far_ids(backend):
    got = call("segment_softmax", data=np.float32([0, 5, 0]), segment_ids=[2**60, 3, 2**60], backend=backend)
    assert got.tolist() == [0.5, 1, 0.5]


def test_nms_at_its_edges():
    boxes = np.float32([[0, 0, 2, 1], [0, 0, 1, 1], [5, 5, 5, 5], [5, 5, 5, 5]])
    assert call("nms", boxes=boxes, scores=np.float32([np.nan, 1, 2, 2])).tolist() == [2, 3, 1, 0]
    assert call("nms", boxes=boxes, scores=np.float32([np.nan, 0.1, 0.2, 0]), score_threshold=0.1).tolist() == [2]
    many = {"boxes": np.zeros((200_000, 4)), "scores": np.zeros(200_000)}
    assert call("nms", **many, max_boxes=2).tolist() == [0, 1]
    with pytest.raises(TooLargeError, match="max_boxes"):
        call("nms", **many)


def test_a_result_whose_size_only_its_kernel_knows_can_be_stored(server, name):
    boxes, scores = np.float32([[0, 0, 2, 2], [0, 0, 2, 2], [3, 3, 4, 4]]), np.float32([1, 2, 3])
    assert server.op("nms", boxes=boxes, scores=scores, out=f"@{name}").json["parameters"]["shape"] == "2"
    assert server.fetch(name).tolist() == [2, 1]


@pytest.mark.parametrize("y", [0.5, [0.5], [0.5, 0.5]])
def test_a_power_does_not_depend_on_how_its_exponent_broadcasts(backend, y):
    assert call("pow", x=np.float32([-np.inf, 9]), y=y, backend=backend).tolist() == [np.inf, 3]
