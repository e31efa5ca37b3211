"""Answers worked out by hand, on every back end."""

from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opserve_kernels import InvalidArgumentError, TooLargeError, call
from opserve_kernels._native.matmul import matmul

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("length", [3, 9, 70, 70_000])
@pytest.mark.thorough
def test_a_nan_anywhere_wins(backend, dtype, length):
    for at in (0, length // 2, length - 1):
        x = (np.arange(length) % 7).astype(dtype)
        x[at] = NAN
        for op in ("max", "min"):
            assert np.isnan(call(op, x=x, backend=backend))
            assert call(f"arg{op}", x=x, backend=backend) == at
            assert np.isnan(call(f"segment_{op}", data=x, segment_ids=np.zeros(length, int), backend=backend))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, Fraction(1, 10**7)), (np.float64, Fraction(1, 10**12))])
@pytest.mark.thorough
def test_long_sums_keep_their_accuracy(backend, dtype, tolerance):
    count = 2**22
    x = np.full((count, 2), 0.1, dtype)
    exact = Fraction(float(x[0, 0])) * count
    ids = np.arange(2 * count) % 2
    sums = [
        call("sum", x=x[:, 0], backend=backend),
        call("sum", x=x, dims=[0], backend=backend)[1],
        call("segment_sum", data=x, segment_ids=np.zeros(count, int), backend=backend)[0, 0],
        call("segment_sum", data=x.ravel(), segment_ids=ids, backend=backend)[1],
        call("mean", x=x, dims=[0], backend=backend)[0] * count,
    ]
    assert [abs(Fraction(float(total)) - exact) <= exact * tolerance for total in sums] == [True] * 5


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.thorough
def test_halves_accumulate_in_a_wider_type(backend, dtype):
    ones = np.ones((4096, 2), dtype)
    assert call("sum", x=ones, dims=[0], backend=backend).tolist() == [4096, 4096]
    index = np.zeros((4096, 1), int)
    assert call("scatter_nd", index=index, updates=ones, shape=[1, 2], backend=backend).tolist() == [[4096, 4096]]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_half_is_widened_and_rounded_exactly(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    y = np.random.default_rng(0).permutation(x.view(np.uint16)).view(dtype)
    for other in (y, x, np.roll(x, 1), -np.roll(x, 1)):
        with np.errstate(all="ignore"):
            expected = (x.astype(np.float32) + other.astype(np.float32)).astype(dtype).astype(np.float32)
        got = call("scatter_nd_add", x=x, index=np.arange(2**16)[:, None], updates=other, backend=backend)
        np.testing.assert_array_equal(got.astype(np.float32), expected)


@pytest.mark.parametrize(
    ("values", "dtype", "mean"),
    [
        ([2**63 - 1, 2**63 - 1, 2**63 - 2], np.int64, 2**63 - 2),
        ([-(2**63), -(2**63), -(2**63) + 1], np.int64, -(2**63) + 1),
        ([2**64 - 1, 2**64 - 1], np.uint64, 2**64 - 1),
        ([-7, 0], np.int8, -3),
        ([-1, 0], np.int64, 0),
    ],
)
@pytest.mark.thorough
def test_integer_means_are_exact_and_truncate(backend, values, dtype, mean):
    x = np.array(values, dtype)
    assert call("mean", x=x, backend=backend).tolist() == mean
    assert call("segment_mean", data=x, segment_ids=[1] * len(x), backend=backend).tolist() == [0, mean]


def test_a_product_overflows_no_sooner_than_a_plain_loop(backend):
    x = np.tile([2.0**900, 2.0**-900], 4096)
    assert call("prod", x=x, backend=backend) == 1
    assert call("prod", x=x.reshape(32, 2, 128), dims=[0, 2], backend=backend).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("op", "x", "y", "expected"),
    [
        ("equal", np.float32(2e-9), np.float32(3e-9), False),
        ("equal", np.int64(2**53 + 1), np.float64(2**53), False),
        ("greater_than", np.int64(2**53 + 1), np.float64(2**53), True),
        ("less_than", np.int64(2**63 - 1), np.float64(2**63), True),
        ("less_than", np.int64(-1), np.uint64(2**64 - 1), True),
        ("equal", np.int32(2**24 + 1), np.float32(2**24), False),
        ("isclose", np.float32(1), np.float32(INF), False),
        ("isclose", np.float32(INF), np.float64(INF), True),
        ("equal", np.float32(0.1), np.float64(0.1), False),
        # From here on, one side is a bare number.
        ("equal", np.float32(0.1), 0.1, True),
        ("equal", 0.1, bfloat16(0.1), True),
        ("equal", np.int32(1), 1.5, False),
        ("less_than", np.int32(1), 1.5, True),
        ("equal", np.uint8(44), 300, False),
        ("greater_than", np.uint8(0), -1, True),
        ("equal", np.float16(INF), 1e6, False),
        ("less_than", np.float16(65504), 1e6, True),
        ("equal", np.float16(INF), INF, True),
        ("equal", np.uint64(2**64 - 1), 2**64 - 1, True),
        ("less_than", np.uint64(2**64 - 1), 2**64, True),
        ("greater_than", np.int64(-(2**63)), -(2**63) - 1, True),
        ("not_equal", np.int8(0), NAN, True),
        ("equal", np.True_, 2, False),
        ("logical_and", np.int8(1), 0.5, True),
        ("equal", 2**53 + 1, float(2**53), False),
        ("bitwise_and", np.uint8(0xF0), 0x3C, 0x30),
    ],
)
@pytest.mark.thorough
def test_pairs(backend, op, x, y, expected):
    assert call(op, x=x, y=y, backend=backend).tolist() == expected


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("bitwise_and", {"x": np.uint8(1), "y": 300}, "300, which does not fit UINT8"),
        ("bitwise_or", {"x": np.int32(1), "y": 1.5}, "1.5, which does not fit INT32"),
        ("equal", {"x": np.float64(1), "y": 10**400}, "does not fit FP64"),
        ("sum", {"x": 2**63}, "does not fit INT64"),
        ("scatter_nd_add", {"x": np.zeros(2, np.float16), "index": [0], "updates": 1e6}, "does not fit FP16"),
        ("scatter_nd_add", {"x": np.zeros(2, np.int8), "index": [[0]], "updates": [1.5]}, "do not fit INT8"),
        ("gather", {"x": [1], "indices": [0.0]}, "does not take FP64 for indices"),
        ("gather", {"x": [1, 2], "indices": [[0, 1], [2, -3]]}, r"indices\[1, 0\] is 2, outside \[-2, 2\)"),
        ("gather_nd", {"x": np.zeros((9, 2)), "index": [[8, 2]]}, r"index\[0, 1\] is 2, outside \[-2, 2\)"),
        ("segment_sum", {"data": [1], "segment_ids": [-1]}, r"segment_ids\[0\] is -1"),
        ("sum", {"x": [1], "keep_dimm": True}, "did you mean 'keep_dim'"),
        ("sum", {"x": [[1], [1, 2]]}, "x is not a tensor"),
        ("sum", {"x": ["a"]}, "does not take BYTES"),
        ("gather", {"x": [[1.0], [{}]], "indices": [0]}, "neither all numbers nor all text"),
        ("gather", {"x": [1, "a"], "indices": [0]}, "neither all numbers nor all text"),
        ("gather", {"x": np.array([None, 1]), "indices": [0]}, "neither all numbers nor all text"),
        ("gather", {"x": np.array(["a", 1], object), "indices": [0]}, "mixes text with other values"),
        ("decode_image", {"x": [None], "size": [2, 2]}, "neither all numbers nor all text"),
        ("sum", {}, "needs the tensor 'x'"),
        ("summ", {}, "did you mean 'sum'"),
        ("isclose", {"x": 1, "y": 1, "rtol": NAN}, "rtol must be finite"),
        ("argmax", {"x": [1], "axis": True}, "axis must be a 64-bit integer"),
    ],
)
def test_refusals_name_their_cause(backend, op, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(op, backend=backend, **arguments)


def test_work_is_refused_before_it_is_allocated(backend):
    column, row = np.zeros((2**22, 1), np.int8), np.zeros(2**22, np.int8)
    for op in ("equal", "allclose"):
        with pytest.raises(TooLargeError):
            call(op, x=column, y=row, backend=backend)
    with pytest.raises(TooLargeError):
        call("segment_sum", data=np.zeros((1, 0)), segment_ids=[2**63 - 1], backend=backend)
    assert call("segment_sum", data=np.zeros((1, 0)), segment_ids=[2**40], backend=backend).shape == (2**40 + 1, 0)


def test_any_memory_layout_is_read_and_written(backend):
    plain = np.arange(12.0).reshape(3, 4)
    unaligned = np.ndarray((3, 4), float, bytearray(1 + plain.nbytes), offset=1)
    unaligned[...] = plain
    for x in (np.asfortranarray(plain), plain.astype(">f8"), np.repeat(plain, 2, axis=1)[:, ::2], unaligned):
        assert call("sum", x=x, dims=1, backend=backend).tolist() == [6, 22, 38]
        assert call("scatter_nd_add_", x=x, index=[[2, 1]], updates=[100], backend=backend) is x
        assert x[2].tolist() == [8, 109, 10, 11]


def test_in_place_reads_overlapping_operands_first(backend):
    x = np.array([1, 2, 3])
    call("scatter_nd_add_", x=x, index=[[1], [2], [0]], updates=x, backend=backend)
    assert x.tolist() == [4, 3, 5]
    x = np.array([1, 2, 0])
    call("scatter_nd_add_", x=x, index=x[:, None], updates=[10, 20, 30], backend=backend)
    assert x.tolist() == [31, 12, 20]


def test_a_refused_in_place_op_changes_nothing(backend):
    x = np.zeros(3)
    with pytest.raises(InvalidArgumentError, match="outside"):
        call("scatter_nd_add_", x=x, index=[[0], [3]], updates=[1, 1], backend=backend)
    x.flags.writeable = False
    with pytest.raises(InvalidArgumentError, match="read-only"):
        call("scatter_nd_add_", x=x, index=[[0]], updates=[1], backend=backend)
    assert not x.any()


def test_a_bad_index_is_found_in_any_threads_share():
    indices = np.zeros(1 << 20, np.int64)
    indices[[900_001, 1_000_000]] = 5, 6
    with pytest.raises(InvalidArgumentError, match=r"indices\[900001\] is 5"):
        call("gather", x=[1.0], indices=indices)


def test_unsorted_uint64_segments_stay_exact(backend):
    data = np.array([2**64 - 1, 2**63 + 1, 0], np.uint64)
    assert call("segment_sum", data=data, segment_ids=[2, 0, 2], backend=backend).tolist() == [2**63 + 1, 0, 2**64 - 1]


def test_bags(backend):
    def bag(**arguments):
        return call("embedding_bag", x=np.float32([[2], [6]]), backend=backend, **arguments).tolist()

    assert bag(indices=[0, 1], segment_ids=[1, 1], mode="MEAN", num_segments=3) == [[0], [4], [0]]
    assert bag(indices=[0, 1, 1], offsets=[0, 2, 2, 3], weights=[1, 0.5, 2]) == [[5], [0], [12], [0]]
    assert bag(indices=[], offsets=[0]) == [[0]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("width", [8, 23, 32, 100])
@pytest.mark.thorough
def test_long_bags_keep_their_accuracy(dtype, width):
    x = (np.arange(1, width + 1) / 1000).astype(dtype)[None]
    got = call("embedding_bag", x=x, indices=np.zeros(300_001, int), offsets=[0, 1], mode="mean")
    np.testing.assert_allclose(got.astype(float), np.tile(x.astype(float), (2, 1)), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": [-1, 0], "offsets": [0]}, r"indices\[0\] is -1, outside \[0, 2\)"),
        ({}, "either segment_ids or offsets"),
        ({"offsets": [0], "segment_ids": [0, 0]}, "either segment_ids or offsets"),
        ({"offsets": [1]}, "must start with 0"),
        ({"offsets": []}, "must start with 0"),
        ({"offsets": [0, 2, 1]}, r"offsets\[2\] is 1"),
        ({"offsets": [0, 3]}, r"offsets\[1\] is 3"),
        ({"offsets": [0, 1], "num_segments": 1}, "starts 2 bags"),
        ({"offsets": [0], "weights": [1, 1], "mode": "max"}, "needs mode sum"),
        ({"offsets": [0], "weights": [1]}, r"weights must have shape \[2\]"),
        ({"offsets": [0], "weights": np.ones(2)}, "FP32 and FP64"),
    ],
)
def test_bad_bags(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call("embedding_bag", **{"x": np.float32([[2], [6]]), "indices": [0, 1], **arguments})


def test_full_takes_only_what_fits(backend):
    assert call("full", shape=[2], value="-inf", datatype="bf16", backend=backend).tolist() == [-INF, -INF]
    with pytest.raises(InvalidArgumentError, match="does not fit INT8"):
        call("full", shape=[2], value=128, datatype="INT8", backend=backend)


def test_top_k_ties_and_nans(backend):
    def top(x, **options):
        best = call("top_k", x=np.float32(x), backend=backend, **options)
        return str(best["values"].tolist()), best["indices"].tolist()

    assert top([-INF, -INF, 7, -INF, 2], k=4) == ("[7.0, 2.0, -inf, -inf]", [2, 4, 0, 1])
    assert top([INF, NAN, 1, NAN], k=3) == ("[nan, nan, inf]", [1, 3, 0])
    assert top([NAN, INF, 0.0, -0.0], k=4, largest=False) == ("[0.0, -0.0, inf, nan]", [2, 3, 1, 0])
    assert top(np.arange(1 << 20) % 1000, k=3)[1] == [999, 1999, 2999]


def test_tiny_and_huge_values_in_arithmetic(backend):
    def result(op, x, dtype=np.float32):
        return call(op, x=np.array(x, dtype), backend=backend)

    np.testing.assert_allclose(result("sigmoid", [-80, 200]), [1.8048514e-35, 1], rtol=1e-6)
    np.testing.assert_allclose(result("softmax", [1000, 920]), [1, 1.8048514e-35], rtol=1e-6)
    for scale, dtype in ((1e30, np.float32), (1e-30, np.float32), (1e300, float), (1e-300, float), (1e4, np.float16)):
        np.testing.assert_allclose(result("normalize", [3 * scale, 4 * scale], dtype), [0.6, 0.8], rtol=1e-3)
    assert result("normalize", [0, 0]).tolist() == [0, 0]


def test_arithmetic_types(backend):
    halves = np.float16([60000])
    assert call("divide", x=halves, y=np.int64(120_000), backend=backend).tolist() == [0.5]
    assert call("multiply", x=halves, y=0.5, backend=backend).dtype == np.float16
    assert call("cast", x=[-0.9, 255.9], datatype="UINT8", backend=backend).tolist() == [0, 255]
    near_ties = np.outer([1 + 2**-11, -1 - 3 * 2**-11, 65520, 2**-25], [1 - 2**-40, 1, 1 + 2**-40])
    assert call("cast", x=near_ties, datatype="FP16", backend=backend).tolist() == [
        [1, 1, 1 + 2**-10],
        [-1 - 2**-10, -1 - 2**-9, -1 - 2**-9],
        [65504, INF, INF],
        [0, 0, 2**-24],
    ]
    ones = np.ones((3000, 600), bfloat16)
    assert np.unique(call("matmul", x=ones[:1800], y=ones, transpose_y=True, backend=backend)).tolist() == [600]


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("add", {"x": np.float32(1), "y": np.float64(1)}, "cast"),
        ("concat", {"x": np.int32([1]), "y": np.int64([1])}, "cast"),
        ("multiply", {"x": np.int32(1), "y": 0.5}, "does not fit INT32"),
        ("divide", {"x": [1], "y": [2]}, "takes floats"),
        ("cast", {"x": [1.0, NAN], "datatype": "INT64"}, r"x\[1\] is nan"),
        ("cast", {"x": [2.0**63], "datatype": "INT64"}, "does not fit INT64"),
        ("matmul", {"x": np.ones((2, 3)), "y": np.ones((2, 3))}, "has 3 columns"),
        ("reshape", {"x": [1, 2, 3], "shape": [2, -1]}, "cannot take the shape"),
        ("reshape", {"x": [], "shape": [0, -1]}, "cannot take the shape"),
        ("transpose", {"x": [[1]], "perm": [0, -2]}, "each axis"),
        ("concat", {"x": [[1]], "y": [[1, 2]]}, "cannot be joined"),
        ("top_k", {"x": [1], "k": 2}, "k is 2"),
    ],
)
def test_arithmetic_refusals(op, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(op, **arguments)


@pytest.mark.parametrize(
    ("op", "x", "y", "expected"),
    [
        ("subtract", np.float32([1, 2]), [0.485, 0.5], np.float32([1, 2]) - np.float32([0.485, 0.5])),
        ("subtract", [0.5, 0.25], np.float16([1, 2]), np.float16([-0.5, -1.75])),
        ("matmul", np.float32([[1, 2]]), [0.5, 0.25], np.float32([1])),
        ("concat", np.uint8([1]), [2, 3], np.uint8([1, 2, 3])),
        ("add", np.complex64([1j]), [0.5], np.complex64([0.5 + 1j])),
        ("bitwise_and", np.int16([6]), [3], np.int16([2])),
        ("multiply", np.int32([3]), [0.5], np.float64([1.5])),
        ("add", np.float64([0]), [2**63, -1], np.float64([2**63, -1])),
        ("equal", np.uint64([2**63 + 5, 2**63 + 4]), [2**63 + 5, 7], np.array([True, False])),
    ],
)
def test_a_list_takes_its_partners_type_only_where_its_own_will_not_do(op, x, y, expected):
    np.testing.assert_array_equal(call(op, x=x, y=y), expected, strict=True)


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [(np.uint8([1]), [300], "UINT8"), (np.float16([1]), [1e6], "FP16"), (np.int64([1]), [2**63, -1], "neither INT64")],
)
def test_a_list_that_does_not_fit_is_refused(x, y, words):
    with pytest.raises(InvalidArgumentError, match=words):
        call("add", x=x, y=y)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((900, 64, 64), (900, 64, 64)),
        ((3, 1, 700, 600), (5, 600, 2)),
        ((600, 40, 64), (64,)),
        ((64,), (2, 300, 64, 64)),
    ],
)
def test_a_batched_fp16_matmul_converts_each_value_a_few_times_at_most(x_shape, y_shape):
    class Counted(np.ndarray):
        converted = 0

        def astype(self, dtype):
            Counted.converted += self.size
            return np.asarray(self).astype(dtype)

    rng = np.random.default_rng(0)
    x, y = (rng.integers(-1, 2, shape).astype(np.float16) for shape in (x_shape, y_shape))
    expected = (x.astype(np.float32) @ y.astype(np.float32)).astype(np.float16)
    matmul(out := np.empty_like(expected), x.view(Counted), y.view(Counted), transpose_y=False)
    np.testing.assert_array_equal(out, expected)
    assert x.size + y.size <= Counted.converted <= 1.1 * (x.size + y.size)


@pytest.mark.parametrize(
    "dtype", [np.float32, *(pytest.param(each, marks=pytest.mark.thorough) for each in (np.float16, bfloat16))]
)
@pytest.mark.parametrize(
    ("mode", "is_weighted"), [("sum", True), pytest.param("mean", False, marks=pytest.mark.thorough)]
)
def test_bags_of_every_width_that_has_its_own_loop(dtype, mode, is_weighted):
    """The sums are exact in FP32. One table fits the cache, and the other is prefetched."""
    rng, offsets = np.random.default_rng(0), np.array([0, 0, 1, 21, 149])
    for width in (8, 15, 17, 65, 100, 129, 383, 512, 513, 1100):
        for rows in (3, (3 << 20) // width):
            x, ids = rng.integers(-99, 99, (rows, width), np.int8).astype(dtype), rng.integers(rows, size=450)
            weights = rng.integers(-2, 3, ids.size).astype(dtype) if is_weighted else None
            bags = np.split(x[ids].astype(float) * (weights.astype(float)[:, None] if is_weighted else 1), offsets[1:])
            expected = np.float32([bag.sum(0) / (max(len(bag), 1) if mode == "mean" else 1) for bag in bags])
            got = call("embedding_bag", x=x, indices=ids, offsets=offsets, weights=weights, mode=mode)
            assert np.array_equal(got, expected.astype(dtype))
