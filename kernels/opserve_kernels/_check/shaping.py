"""Cases for the ops that rearrange, convert or make tensors."""

import math
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._check.arithmetic import mixed_types
from opserve_kernels._check.case import (
    Case,
    CaseMaker,
    Rng,
    any_axis,
    pick,
    random_shape,
    random_tensor,
    widened,
)
from opserve_kernels._datatypes import (
    BOOL,
    COMPLEX,
    DATATYPES,
    FLOATS,
    INEXACT,
    INT64,
    INTEGERS,
    NAMES,
    DType,
)


def _concat(rng: Rng, dtype: DType, size: int) -> Case:
    x_type, y_type, result = mixed_types(rng, dtype)
    shape = list(random_shape(rng, size, min_rank=1))
    x = random_tensor(rng, x_type, tuple(shape))
    axis = any_axis(rng, len(shape))
    shape[axis] = int(rng.integers(3))
    y = random_tensor(rng, y_type, tuple(shape))
    return Case({"x": x, "y": y, "axis": axis}, np.concatenate([x.astype(result), y.astype(result)], axis))


def _cast(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    target = pick(rng, *(each for each in DATATYPES.values() if each not in COMPLEX or dtype in COMPLEX))
    arguments = {"x": x, "datatype": NAMES[target]}
    if target == BOOL:
        return Case(arguments, np.asarray(widened(x) != 0))
    values: Any = x if target in COMPLEX else x.real
    if dtype in INEXACT and target in INTEGERS:
        values = widened(values)
        low = np.iinfo(target).min
        high = np.iinfo(target).max
        ends = [float(end) for end in (values.min(initial=0), values.max(initial=0))]
        if not all(math.isfinite(end) and low <= int(end) <= high for end in ends):
            return Case(arguments, None)
    return Case(arguments, np.asarray(values).astype(target))


def _rearranged(name: str, rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    order = [int(axis) for axis in rng.permutation(x.ndim)]
    if name == "transpose":
        perm = pick(rng, None, order, [axis - x.ndim for axis in order])
        return Case({"x": x, "perm": perm}, x.transpose(perm))
    if name == "unsqueeze":
        axis = any_axis(rng, x.ndim + 1)
        return Case({"x": x, "axis": axis}, np.expand_dims(x, axis))
    if name == "shape_of":
        return Case({"x": x}, np.array(x.shape, INT64))
    if name == "squeeze":
        axes = pick(rng, None, [axis - x.ndim for axis in order if x.shape[axis] == 1][:1], order[:1])
        if any(x.shape[axis] != 1 for axis in axes or ()):
            return Case({"x": x, "axis": axes}, None)
        return Case({"x": x, "axis": axes}, x.squeeze(None if axes is None else tuple(axes)))
    if name == "nonzero":
        return Case({"x": x}, np.argwhere(widened(x) != 0))
    shape = [x.shape[axis] for axis in order]
    if x.size:
        shape[: pick(rng, 0, 1, 2)] = [-1]
    return Case({"x": x, "shape": shape}, x.reshape(shape))


def _slice(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1))
    axes = [int(axis) for axis in rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]]
    cuts = [slice(None)] * x.ndim
    for axis in axes:
        step = pick(rng, 1, 1, 1, 2, 3, -1, -2)
        far = pick(rng, x.shape[axis] + 1, 2**63 - 1)
        start = pick(rng, 0, 1, -far, x.shape[axis] // 3)
        end = pick(rng, far, far, -1, x.shape[axis] // 2)
        cuts[axis] = slice(start, end, step) if step > 0 else slice(end, start, step)
    starts = [cuts[axis].start for axis in axes]
    ends = [cuts[axis].stop for axis in axes]
    steps = [cuts[axis].step for axis in axes]
    axes = [axis - pick(rng, 0, x.ndim) for axis in axes]
    return Case({"x": x, "starts": starts, "ends": ends, "axes": axes, "steps": steps}, x[tuple(cuts)])


def _pad(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size))
    value = random_tensor(rng, dtype, ()).real.item()
    before, after = rng.choice([0, 0, 1, 2], (2, x.ndim)).tolist()
    widths = [*zip(before, after, strict=True)]
    element = np.array(value).astype(dtype)
    expected = np.pad(x, widths, constant_values=element) if x.ndim else x
    return Case({"x": x, "before": before, "after": after, "value": value}, expected)


def _arange(rng: Rng, dtype: DType, size: int) -> Case:
    count = int(rng.integers(size))
    if dtype in FLOATS:
        start = rng.normal()
        step = pick(rng, 0.1, -0.03)
        values = [start + at * step for at in range(count)]
        return Case(
            {"start": start, "stop": start + (count - 0.5) * step, "step": step, "datatype": NAMES[dtype]},
            np.array(values).astype(dtype),
        )
    low = int(np.iinfo(dtype).min)
    high = int(np.iinfo(dtype).max)
    first, stride = pick(rng, (0, 1), (low, 3), (high, -1), (high - 4, 1), (low, high // 4))
    whole = range(first, first + count * stride, stride)
    fits = not whole or low <= whole[-1] <= high
    arguments = {"start": first, "stop": whole.stop, "step": stride, "datatype": NAMES[dtype]}
    return Case(arguments, np.array([*whole], dtype) if fits else None)


_REARRANGING = ("reshape", "transpose", "squeeze", "unsqueeze", "shape_of", "nonzero")

CASES: dict[str, CaseMaker] = {
    "concat": _concat,
    "cast": _cast,
    "slice": _slice,
    "pad": _pad,
    "arange": _arange,
    **{name: partial(_rearranged, name) for name in _REARRANGING},
}
