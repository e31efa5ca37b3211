"""A call whose signature has come before replays the passes that were traced for it."""

import pickle
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from opserve_kernels import InvalidArgumentError, _call, call
from opserve_kernels._catalogue import OPS
from opserve_kernels._check.runner import cases, judge
from opserve_kernels._datatypes import FP16, FP32, INT64, NAMES
from opserve_kernels._native.replay import recorded

MATRIX = [
    pytest.param(op, dtype, id=f"{op.name}-{NAMES[dtype]}")
    for op in OPS.values()
    for dtype in (FP16, FP32, INT64)
    if dtype in op.datatypes
]


def rehearsed(op, **arguments):
    """The answer after calls of the same shapes on zeros, which are sorted, in bounds and all alike."""
    zeros = {
        name: np.zeros_like(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }
    for _ in range(2):
        with suppress(InvalidArgumentError):
            call(op, **zeros)
    return call(op, **arguments)


@pytest.mark.parametrize(("op", "dtype"), MATRIX)
def test_a_replay_on_other_values_matches_the_reference(op, dtype):
    verdict = judge(partial(rehearsed, op.name), cases(op, dtype, (8,) * 8 + (300, 5000, 5000, 300_000), seed=1))
    assert verdict.outcome == "pass", verdict.detail


X, IDS = np.random.default_rng(0).standard_normal((6000, 64), np.float32), np.arange(6000) % 50
CALLS = [
    ("sum", {"x": X, "dims": 0}),
    ("argmax", {"x": X}),
    ("top_k", {"x": X.ravel(), "k": 9}),
    ("allclose", {"x": X, "y": X}),
    ("equal", {"x": X.reshape(-1, 4), "y": X[0, :4]}),
    ("gather_nd", {"x": X, "index": np.stack([IDS, IDS], axis=1)}),
    ("scatter_nd", {"index": IDS[:, None].copy(), "updates": X, "shape": [50, 64]}),
    ("segment_sum", {"data": X, "segment_ids": IDS, "num_segments": 50}),
    ("segment_sum", {"data": X, "segment_ids": np.sort(IDS), "num_segments": 50}),
    ("embedding_bag", {"x": X, "indices": IDS.astype(np.int32), "offsets": np.arange(0, 6000, 7)}),
]


@pytest.mark.parametrize(("op", "arguments"), CALLS, ids=[op for op, _ in CALLS])
def test_a_replay_runs_no_kernel_in_python_and_changes_no_bit(op, arguments, monkeypatch):
    monkeypatch.setattr(_call, "_shortcuts", {})
    first = pickle.dumps(call(op, **arguments))
    call(op, **arguments)
    monkeypatch.delattr("opserve_kernels._shortcuts.check_values")
    monkeypatch.delattr(_call, "prepare")
    assert pickle.dumps(call(op, **arguments)) == first


def test_a_replay_in_place_is_checked_first_and_reads_overlapping_updates_as_they_were():
    for _ in range(3):
        x = np.array([1, 2, 3])
        assert call("scatter_nd_add_", x=x, index=np.array([[1], [2], [0]]), updates=x.copy()) is x
        assert x.tolist() == [4, 3, 5]
    with pytest.raises(InvalidArgumentError, match=r"index\[2, 0\] is 3"):
        call("scatter_nd_add_", x=x, index=np.array([[1], [2], [3]]), updates=x.copy())
    assert call("scatter_nd_add_", x=x, index=np.array([[1], [2], [0]]), updates=x).tolist() == [9, 7, 8]


@pytest.mark.parametrize(
    "look", [bool, np.asarray, np.sum, list, lambda x: x[0], lambda x: x == 0, lambda x: x.item(0)]
)
def test_work_that_looks_at_a_value_is_not_recorded(look):
    assert recorded(look, [np.zeros(1)]) is None
