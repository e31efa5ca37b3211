"""Every op and real datatype on `cuda`: on a GPU if there is one, and always through the emulator."""

import re
from functools import partial

import numpy as np
import pytest

from opserve_kernels import InvalidArgumentError, UnsupportedError, call
from opserve_kernels._backends import CUDA
from opserve_kernels._catalogue import find_op
from opserve_kernels._check.runner import SMALL_AND_VECTOR_SIZES, cases, difference, judge
from opserve_kernels._cuda import nearest, programs
from opserve_kernels._cuda.device import CudaDevice
from opserve_kernels._datatypes import BF16, FLOATS, FP16, FP32, FP64, NAMES, ORDERED
from opserve_kernels._engine import bind, check_values, run
from opserve_kernels._placement import on_host
from tests.cuda import shapes
from tests.kernels.test_properties import EXHAUSTIVE, MATRIX, NATIVE_ONLY
from tools.emulated_cuda.driver import EmulatedDriver

on_cuda = partial(call, backend="cuda")
REAL = [dtype for dtype in NAMES if dtype in ORDERED]
EACH_REAL = [pytest.param(each, id=NAMES[each], marks=() if each in (FP16, FP32) else EXHAUSTIVE) for each in REAL]
SIZES = SMALL_AND_VECTOR_SIZES


def from_the_card(op, /, **arguments):
    """Run an op on tensors that lie on the GPU alone, as a pipeline's values do. Their checks then run there too."""
    plain = {name: each for name, each in arguments.items() if getattr(each, "dtype", None) in ORDERED}
    placed = {name: CUDA.device.operand(np.array(each, order="C")) for name, each in plain.items()}
    outputs = run(check_values(bind(find_op(op), arguments | placed), 1 << 40), CUDA)
    return outputs.get("out", outputs)


def is_real(value):
    return getattr(value, "dtype", FP32) in ORDERED and not (isinstance(value, str) and value.startswith("COMPLEX"))


@pytest.mark.parametrize(("op", "dtype"), MATRIX)
def test_op_matches_its_reference(op, dtype, card):
    for seed, run_op in enumerate((on_cuda, from_the_card)):
        made = list(cases(op, dtype, SIZES, seed, CUDA))
        real = [case for case in made if all(map(is_real, case.arguments.values()))]
        if op.name in NATIVE_ONLY or dtype not in ORDERED:
            assert judge(partial(run_op, op.name), iter(made)).outcome == "unsupported"
        else:
            assert real
            assert judge(partial(run_op, op.name), iter(real)) == ("pass", "")


def assert_same(got, expected, relative=0.0):
    for name, each in expected.items() if isinstance(expected, dict) else [(None, expected)]:
        is_inexact = relative and each.dtype in FLOATS
        tolerance = (np.abs(each.astype(FP64)) + 1e-4) * relative if is_inexact else 0.0
        assert difference(got[name] if name else got, each, tolerance) is None


@pytest.mark.parametrize("dtype", EACH_REAL)
@pytest.mark.thorough
def test_shapes_that_take_other_paths(dtype, card):
    """`native` shares no loop with `cuda`, and is itself held to the references."""
    for op, arguments in shapes.calls(dtype, np.random.default_rng(0)):
        print(op, {name: getattr(each, "shape", each) for name, each in arguments.items()})
        divides = arguments.get("mode", op) in ("mean", "segment_mean", "softmax", "normalize")
        rounding = {FP16: 2e-3, BF16: 2e-2, FP64: 1e-12}.get(dtype, 1e-5) * divides
        assert_same(from_the_card(op, **arguments), call(op, **arguments), rounding)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("gather", {"x": np.ones((3, 2)), "indices": np.array([[0, -3], [3, -4]], np.int8)}),
        ("gather", {"x": np.ones(3), "indices": np.array([0, 2**64 - 1], np.uint64)}),
        ("gather", {"x": np.ones((0, 2)), "indices": np.array([0])}),
        ("gather", {"x": np.ones((3, 0)), "indices": np.array([3])}),
        ("gather", {"x": np.ones(3), "indices": np.where(np.arange(70_001) == 70_000, 2**40, 1)}),
        ("gather_nd", {"x": np.ones((3, 5)), "index": np.array([[2, 4], [4, 2]])}),
        ("scatter_nd_add", {"x": np.ones(3), "index": np.array([[1], [-(2**62)]]), "updates": np.ones(2)}),
        ("scatter_nd_update", {"x": np.ones(3), "index": np.array([[2**62]]), "updates": np.ones(1)}),
        ("segment_sum", {"data": np.ones(900), "segment_ids": np.arange(900) * -(2**33), "num_segments": 4}),
        ("segment_max", {"data": np.ones(2), "segment_ids": np.array([-1, -2])}),
        ("embedding_bag", {"x": np.ones((3, 2)), "indices": np.array([0, 1]), "offsets": np.array([0, 9, -5])}),
        ("embedding_bag", {"x": np.ones((3, 2)), "indices": np.array([0, 7]), "offsets": np.array([], int)}),
        ("embedding_bag", {"x": np.ones((3, 2)), "indices": np.array([[9, -1]]), "padding_idx": 9}),
        ("cast", {"x": np.float32([0, 2**31]), "datatype": "INT32"}),
        ("cast", {"x": np.float16([np.nan]), "datatype": "UINT8"}),
        ("remainder", {"x": np.array([1, 2]), "y": np.array([1, 0])}),
        ("pow", {"x": np.int8([1, 2]), "y": np.int8([1, -1])}),
    ],
)
def test_a_bad_value_on_the_card_is_refused_in_the_usual_words(op, arguments, card):
    with pytest.raises(InvalidArgumentError) as on_the_host:
        call(op, **arguments)
    with pytest.raises(InvalidArgumentError, match=f"^{re.escape(str(on_the_host.value))}$"):
        from_the_card(op, **arguments)


def test_what_it_has_no_kernel_for_is_refused(card):
    with pytest.raises(UnsupportedError, match="cuda has no kernel for less_than of COMPLEX64"):
        on_cuda("less_than", x=np.ones(2), y=np.ones(2, np.complex64))


def test_subnormal_numbers_are_kept(card):
    tiny = np.float32([1e-45, 3e-45])
    assert on_cuda("sum", x=tiny) == tiny.sum() > 0
    assert on_cuda("greater_than", x=tiny, y=0).all()
    assert on_cuda("multiply", x=tiny, y=2).tolist() == (tiny * 2).tolist()
    assert on_cuda("matmul", x=np.full((64, 64), 1 + 2**-20, FP32), y=np.eye(64, dtype=FP32)).min() > 1


def test_float_sums_have_the_same_bits_on_every_run(card):
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal(100_000, FP32), rng.zipf(1.5, 100_000) % 50
    for op, arguments in (
        ("sum", {"x": x}),
        ("cumsum", {"x": x}),
        ("segment_sum", {"data": x, "segment_ids": ids}),
        ("scatter_nd", {"index": ids[:, None], "updates": x, "shape": [50]}),
    ):
        assert len({on_cuda(op, **arguments).tobytes() for _ in range(3)}) == 1


def test_up_to_256_updates_of_a_position_are_added_as_a_loop_adds_them(card):
    rng = np.random.default_rng(0)
    x, updates = rng.standard_normal((3, 4), FP32), rng.standard_normal((768, 4), FP32)
    rows = rng.permutation(768) % 3
    got = on_cuda("scatter_nd_add", x=x, index=rows[:, None], updates=updates)
    np.add.at(x, rows, updates)
    np.testing.assert_array_equal(got, x)


def near_twins(dtype, scale, rng):
    """Return rows that differ from one another by less than the tensor cores can tell, and some queries."""
    centre = rng.standard_normal(40)
    spread = 1e-2 if dtype.itemsize == 2 else 1e-4
    rows = np.concatenate([centre + spread * rng.standard_normal((1500, 40)), rng.standard_normal((1500, 40))])
    return (rng.permutation(rows) * scale).astype(dtype), (centre + spread * rng.standard_normal((3, 40))) * scale


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.parametrize(("dtype", "scale"), [(FP32, 1), (FP32, 1e-18), (FP32, 1e17), (FP16, 1), (BF16, 1), (FP64, 1)])
def test_a_search_is_exact_where_its_estimates_cannot_tell_rows_apart(dtype, scale, metric, card):
    rows, queries = near_twins(dtype, scale, np.random.default_rng(1))
    rows[[7, 900], 3] = np.nan, np.inf
    search = {"x": rows, "queries": queries, "metric": metric, "k": 8}
    assert_same(on_cuda("nearest", **search), call("nearest", **search))


def test_a_search_on_a_card_without_tf32(monkeypatch):
    monkeypatch.setattr(CUDA, "opened", CudaDevice(EmulatedDriver(architecture=75)))
    rows, queries = near_twins(FP32, 1, np.random.default_rng(2))
    assert_same(on_cuda("nearest", x=rows, queries=queries), call("nearest", x=rows, queries=queries))


def test_a_search_scores_few_rows_exactly(card):
    """If the bounds ruled nothing out, every answer would still be right."""
    rng = np.random.default_rng(0)
    rows, query = rng.standard_normal((6400, 64)).astype(FP16), rng.standard_normal(64)
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nearest, "_bounds", lambda *given, real=nearest._bounds: found.append(real(*given)) or found[0])
        on_cuda("nearest", x=rows, queries=query, k=10)
    upper, best_lower = map(on_host, found[0])
    assert 10 <= (upper >= best_lower[0, -1]).sum() <= 13


@pytest.mark.parametrize("k", [5, 300])
def test_queries_that_go_in_several_groups(k, card, monkeypatch):
    monkeypatch.setattr(nearest, "_MAX_SCRATCH_ITEMS", 100)
    rng = np.random.default_rng(0)
    search = {"x": rng.integers(-9, 9, (1000, 6)).astype(FP32), "queries": rng.integers(-9, 9, (7, 6)) * 1.0, "k": k}
    search["mask"] = rng.random(1000) < 0.6
    assert_same(on_cuda("nearest", **search), call("nearest", **search))


@pytest.mark.thorough
def test_more_elements_than_32_bits_index(card):
    count = 2**31 + 1000
    x = np.zeros(count, np.uint8)
    x[[5, count - 7]] = 1, 9
    x = card.upload(x)
    assert on_cuda("sum", x=x) == 10
    assert on_cuda("argmax", x=x) == count - 7
    assert on_cuda("gather", x=x, indices=[count - 7, -7, 5]).tolist() == [9, 9, 1]
    assert on_cuda("slice", x=x, starts=[count - 8], ends=[count - 5]).tolist() == [0, 9, 0]
    larger = run(bind(find_op("greater_than"), {"x": x, "y": 5}), CUDA, keep_on_device=True)["out"]
    assert on_cuda("gather", x=larger, indices=[5, -7, -1]).tolist() == [False, True, False]


def test_the_emulator_reports_a_thread_that_skips_a_shuffle(monkeypatch):
    text = """#include "base.cuh"
        struct Skips { i64 lanes; void run() const { if (lane_number() < lanes) shuffle(1, 0); } };
    """
    monkeypatch.setitem(programs._SOURCES, "skips.cu", text)
    card = CudaDevice(EmulatedDriver())
    with pytest.raises(RuntimeError, match="never come"):
        card.launch("skips.cu", "Skips", 1, 31)
    card.launch("skips.cu", "Skips", 1, 32)
    with pytest.raises(TypeError, match="cannot be read"):
        np.asarray(card.empty(FP32, (1,)))
