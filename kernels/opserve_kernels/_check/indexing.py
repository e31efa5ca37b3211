"""Cases for gathers and scatters."""

import math
from functools import partial

import numpy as np

from opserve_kernels._check.case import (
    Case,
    CaseMaker,
    Rng,
    any_axis,
    pick,
    random_indices,
    random_shape,
    random_tensor,
    rounded,
    widened,
)
from opserve_kernels._datatypes import FLOATS, FP32, HALVES, Array, DType


def _indices_into(rng: Rng, sizes: int | tuple[int, ...], shape: tuple[int, ...]) -> tuple[Array, bool]:
    """Return random indices, which sometimes include a bad one, and whether they are all in range."""
    limits = np.array(sizes, np.int64)
    indices = random_indices(rng, -limits, limits, shape)
    if indices.size and rng.random() < 0.05:
        indices.flat[-1] = pick(rng, limits.flat[-1], -limits.flat[-1] - 1)
    return indices, bool(((-limits <= indices) & (indices < limits)).all())


def _gather(rng: Rng, dtype: DType, size: int) -> Case:
    x = random_tensor(rng, dtype, random_shape(rng, size, min_rank=1))
    axis = int(rng.integers(x.ndim))
    batch_dims = pick(rng, 0, int(rng.integers(axis + 1)))
    batch = x.shape[:batch_dims]
    indices, valid = _indices_into(rng, x.shape[axis], batch + random_shape(rng, x.shape[axis])[:2])
    arguments = {
        "x": x,
        "indices": indices,
        "axis": axis - pick(rng, 0, x.ndim),
        "batch_dims": batch_dims - (pick(rng, 0, indices.ndim) if batch_dims < indices.ndim else 0),
    }
    if not valid:
        return Case(arguments, None)
    expected = np.empty(x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1 :], dtype)
    for at in np.ndindex(batch):
        expected[at] = x[at][(slice(None),) * (axis - batch_dims) + (indices[at],)]
    return Case(arguments, expected)


def addressing(rng: Rng, dtype: DType, size: int) -> tuple[Array, Array, Array | None]:
    """Return a tensor, an index into it, and the flat positions that it selects, which are None if the index is bad."""
    x = random_tensor(rng, dtype, random_shape(rng, size), summable=True)
    depth = int(rng.integers(x.ndim + 1))
    picks = random_shape(rng, math.prod(x.shape[:depth]))[:2] if depth or size <= 16 else (2,)
    index, valid = _indices_into(rng, x.shape[:depth], (*picks, depth))
    if not valid:
        return x, index, None
    positions = np.arange(x.size).reshape(x.shape)[tuple(np.moveaxis(index, -1, 0))]
    return x, index, np.broadcast_to(positions, picks + x.shape[depth:])


def _gather_nd(rng: Rng, dtype: DType, size: int) -> Case:
    x, index, positions = addressing(rng, dtype, size)
    return Case({"x": x, "index": index}, None if positions is None else np.asarray(x.reshape(-1)[positions]))


def _scatter_add(onto_zeros: bool, rng: Rng, dtype: DType, size: int) -> Case:
    x, index, positions = addressing(rng, dtype, size)
    updates = random_tensor(rng, dtype, index.shape[:-1] + x.shape[index.shape[-1] :], summable=True)
    arguments = {"index": index, "updates": updates} | ({"shape": list(x.shape)} if onto_zeros else {"x": x})
    if positions is None:
        return Case(arguments, None)
    start = np.zeros_like(x) if onto_zeros else x
    total = start.astype(FP32 if dtype in HALVES else dtype).reshape(-1)
    magnitudes = np.abs(widened(total))
    targets = positions.reshape(-1)
    np.add.at(total, targets, updates.astype(total.dtype).reshape(-1))
    case = Case(arguments, total.astype(dtype).reshape(x.shape))
    if dtype not in FLOATS:
        return case
    np.add.at(magnitudes, targets, np.abs(widened(updates)).reshape(-1))
    plain_loop_error = np.bincount(targets, minlength=x.size) * np.finfo(total.dtype).eps * magnitudes
    _, tolerance = rounded(widened(total), dtype, plain_loop_error)
    return case._replace(reordering=tolerance.reshape(x.shape))


def _take_along_axis(rng: Rng, dtype: DType, size: int) -> Case:
    shape = random_shape(rng, size, min_rank=1)
    axis = any_axis(rng, len(shape))
    x_shape = [pick(rng, 1, *[length] * 5) for length in shape]
    picks = [pick(rng, 1, *[length] * 5) for length in shape]
    x_shape[axis] = shape[axis]
    picks[axis] = pick(rng, 1, 3, shape[axis])
    x = random_tensor(rng, dtype, tuple(x_shape))
    indices = random_indices(rng, -shape[axis], shape[axis], tuple(picks))
    arguments = {"x": x, "indices": indices, "axis": axis}
    if indices.size and (not shape[axis] or rng.random() < 0.05):
        indices.flat[-1] = shape[axis]
        return Case(arguments, None)
    return Case(arguments, np.take_along_axis(x, indices, axis))


CASES: dict[str, CaseMaker] = {
    "take_along_axis": _take_along_axis,
    "gather": _gather,
    "gather_nd": _gather_nd,
    "scatter_nd": partial(_scatter_add, True),
    "scatter_nd_add": partial(_scatter_add, False),
}
