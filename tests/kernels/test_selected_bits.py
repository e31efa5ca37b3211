"""An op that only selects or moves a value keeps its bits, on every back end."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from opserve_kernels import call
from opserve_kernels._backends import ORT_CUDA
from tests.support.gpus import open_cuda
from tests.support.stand_in import StandIn


@pytest.fixture(
    scope="module", params=["native", "ort-cpu", "ort-cuda", "emulated", pytest.param("gpu", marks=pytest.mark.cuda)]
)
def run(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "ort-cuda":
            patch.setattr(ORT_CUDA, "opened", StandIn())
        yield partial(
            call, backend=open_cuda(request.param, patch) if request.param in ("emulated", "gpu") else request.param
        )


def bits(values):
    return values.view(f"u{values.itemsize}")


def assert_same_bits(result, expected):
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(bits(result), bits(expected), strict=True)


@pytest.fixture(params=[np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def x(request):
    """Zero, the smallest subnormal, infinity, and signalling and quiet NaNs with payloads, in both signs."""
    infinity, quiet, sign = (int(each) for each in bits(np.array([np.inf, np.nan, -0.0], request.param)))
    row = [0, 1, infinity, infinity + 1, infinity + 21, quiet + 5] * 7
    dtype = np.dtype(request.param)
    return np.array([row, [each | sign for each in row]], f"u{dtype.itemsize}").view(dtype)


def test_where(run, x):
    condition, y = np.arange(x.size).reshape(x.shape) % 5 < 3, x[::-1].copy()
    assert_same_bits(run("where", condition=condition, x=x, y=y), np.where(condition, x, y))


@pytest.mark.parametrize("chosen", [True, False])
def test_where_with_broadcasts(run, x, chosen):
    for column in range(6):
        one = x[1, column, ...]
        for condition in (np.array(chosen), np.full(x.shape, chosen)):
            assert_same_bits(run("where", condition=condition, x=one, y=x), np.where(condition, one, x))
            assert_same_bits(run("where", condition=condition, x=x, y=one), np.where(condition, x, one))


def test_where_beside_integers_and_numbers(run, x):
    condition, integers = np.arange(x.shape[1]) % 5 < 3, np.arange(x.shape[1])
    expected = np.where(condition, x, integers.astype(x.dtype))
    assert_same_bits(run("where", condition=condition, x=x, y=integers), expected)
    assert_same_bits(run("where", condition=~condition, x=integers, y=x), expected)
    assert_same_bits(run("where", condition=condition, x=-0.0, y=x), np.where(condition, x[1, 0], x))


def test_rearranging(run, x):
    assert_same_bits(run("cast", x=x, datatype=x.dtype), x)
    assert_same_bits(run("concat", x=x, y=x, axis=1), np.concatenate((x, x), axis=1))
    assert_same_bits(run("concat", x=x, y=np.int8([[1], [2]]), axis=1)[:, :-1], x)
    assert_same_bits(run("transpose", x=x, perm=[1, 0]), x.T)
    assert_same_bits(run("reshape", x=x, shape=[-1]), x.ravel())
    assert_same_bits(run("unsqueeze", x=x, axis=0), x[None])


def test_gathers_and_scatters(run, x):
    assert_same_bits(run("gather", x=x, indices=[1, 0]), x[::-1])
    assert_same_bits(run("gather_nd", x=x, index=[[1], [0]]), x[::-1])
    assert_same_bits(run("scatter_nd_update", x=x, index=[[0]], updates=x[1:]), x[[1, 1]])


def test_rows_that_a_scatter_does_not_add_to(run, x):
    ones = np.ones_like(x)
    result = run("scatter_nd_add", x=np.concatenate((x, ones)), index=[[2], [-2]], updates=ones)
    assert_same_bits(result, np.concatenate((x, ones[:1] + ones[:1] + ones[:1], ones[:1])))


@pytest.mark.parametrize("backend", ["native", "ort-cpu"])
@pytest.mark.parametrize("largest", [True, False])
def test_top_k(x, backend, largest):
    best = call("top_k", x=x, k=x.shape[1], largest=largest, backend=backend)
    assert_same_bits(best["values"], np.take_along_axis(x, best["indices"], axis=1))


@pytest.mark.parametrize("target", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_cast_that_gives_zero_keeps_the_sign(run, x, target):
    tiny = np.concatenate((x[:, :2].astype(np.float64).ravel(), [1e-30, -1e-30, -(2.0**-25) * (1 - 2**-30)]))
    tiny = tiny.astype(x.dtype)
    assert_same_bits(run("cast", x=tiny, datatype=np.dtype(target)), tiny.astype(np.float64).astype(target))


def test_normalize_keeps_the_sign_of_zero(run, x):
    values = np.array([[-0.0, 0.0, 1], [-0.0, -0.0, 0.0]], x.dtype)
    assert_same_bits(run("normalize", x=values, axis=1), values)
