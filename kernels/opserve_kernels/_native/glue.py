"""The glue ops, as NumPy calls."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opserve_kernels._blocking import may_scan, may_spin
from opserve_kernels._datatypes import BOOL, COMPLEX, FP64, HALVES, Array, DType, Shape, working_type
from opserve_kernels._memory import charge_memory

_BLOCK = 1 << 16  # This many elements are worked on at once, so that temporaries stay in cache.
_TEMPORARIES = 5  # A function of one block has at most this many blocks alive.
_MATMUL_BLOCK = 1 << 20
_quietly = np.errstate(all="ignore")  # NaN and infinity are results here, not faults.
_THREADED_PRODUCTS = 1 << 18  # OpenBLAS uses its threads for a matrix product with more multiplications than this.


def _may_visit(*tensors: Array) -> None:
    """Declare a pass of NumPy's over some tensors. It handles 16-bit floats one at a time, and others unthreaded."""
    may_scan(max(each.size for each in tensors) * (128 if any(each.dtype in HALVES for each in tensors) else 16))


@_quietly
def arithmetic(ufunc: np.ufunc, out: Array, x: Array, y: Array) -> None:
    _may_visit(out, x, y)
    ufunc(x, y, out=out, dtype=working_type(out.dtype), casting="unsafe")


@_quietly
def where(out: Array, condition: Array, x: Array, y: Array) -> None:
    may_scan(64 * out.size)
    charge_memory(condition.size * (condition.dtype != BOOL))
    np.copyto(out, y, casting="unsafe")
    np.copyto(out, x, casting="unsafe", where=condition if condition.dtype == BOOL else condition != 0)


def _batch_slices(out: Array, x: Array, y: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Cut a product of tensors of one rank into slices of whole matrices, each about a block large."""
    if out.ndim == 2:
        yield out, x, y
        return
    item_size = sum(each[0].size for each in (out, x, y) if len(each) == len(out))
    step = max(_MATMUL_BLOCK // item_size, 1)
    for at in range(0, len(out), step):
        part = [each[at : at + step] if len(each) > 1 else each for each in (out, x, y)]
        yield from _batch_slices(*(each[0] for each in part)) if step == 1 else [(part[0], part[1], part[2])]


def _matmul_converted(out: Array, x: Array, y: Array, dtype: DType, is_first: bool) -> None:
    """Convert a block at a time, since one operand may be a table that memory cannot hold twice."""
    rows, columns = (max(_MATMUL_BLOCK * size // each.size, 1) for each, size in ((x, x.shape[-2]), (y, y.shape[-1])))
    rows, columns = min(rows, x.shape[-2]), min(columns, y.shape[-1])
    if is_first:  # No later slice is larger.
        x_block, y_block = x.size // x.shape[-2] * rows, y.size // y.shape[-1] * columns
        charge_memory((x_block + 2 * y_block + math.prod(out.shape[:-2]) * rows * columns) * dtype.itemsize)
    for left in range(0, y.shape[-1], columns):
        block = y[..., left : left + columns].astype(dtype)
        for top in range(0, x.shape[-2], rows):
            out[..., top : top + rows, left : left + columns] = x[..., top : top + rows, :].astype(dtype) @ block


@_quietly
def matmul(out: Array, x: Array, y: Array, transpose_y: bool) -> None:
    dtype, products = working_type(out.dtype), out.size * x.shape[-1]
    converted = sum(each.size for each in (x, y, out) if each.dtype != dtype)
    per_matrix = products // math.prod(np.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
    (may_spin if per_matrix > _THREADED_PRODUCTS else may_scan)(x.nbytes + y.nbytes + 32 * converted + products // 4)
    if transpose_y:
        y = y.swapaxes(-1, -2)
    if x.dtype == y.dtype == dtype:
        np.matmul(x, y, out=out)
        return
    x, y = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    out = out.reshape(*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    x, y = (each[(None,) * (out.ndim - each.ndim)] for each in (x, y))
    for number, part in enumerate(_batch_slices(out, x, y)):
        _matmul_converted(*part, dtype, is_first=number == 0)


@_quietly
def _in_blocks(function: Callable[[Array], Array], out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    """Apply `function` to blocks of [outer, length, inner] that each hold whole lengths."""
    outer, length, inner = layout
    x, out = x.reshape(layout), out.reshape(layout)
    width = min(max(_BLOCK // length, 16), inner)
    height = max(_BLOCK // (length * width), 1)
    may_scan(128 * x.size)
    charge_memory(_TEMPORARIES * min(height, outer) * length * width * working_type(x.dtype).itemsize)
    for top, left in itertools.product(range(0, outer, height), range(0, inner, width)):
        block = np.s_[top : top + height, :, left : left + width]
        out[block] = function(x[block].astype(working_type(x.dtype), copy=False))


def _total(values: Array) -> Array:
    return np.asarray(values.sum(axis=1, keepdims=True, dtype=FP64), values.dtype)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))  # This never overflows, so a tiny result keeps its digits.
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return np.asarray(powers / _total(powers))


def _normalize(x: Array) -> Array:
    largest = np.abs(x).max(axis=1, keepdims=True)  # Scaled by this, no square overflows or vanishes.
    scaled = x / np.where(np.isfinite(largest) & (largest > 0), largest, 1)
    norm = np.sqrt(_total(scaled * scaled))
    return np.asarray(scaled / np.where(norm == 0, 1, norm))


softmax = partial(_in_blocks, _softmax)
normalize = partial(_in_blocks, _normalize)


def sigmoid(out: Array, x: Array) -> None:
    _in_blocks(_sigmoid, out, x, (x.size, 1, 1))


@_quietly
def concat(out: Array, x: Array, y: Array, axis: int) -> None:
    _may_visit(out, x, y)
    np.concatenate((x, y), axis, out, casting="unsafe")


@_quietly
def cast(out: Array, x: Array) -> None:
    _may_visit(out, x)
    if out.dtype == BOOL:
        np.not_equal(x, 0, out=out)
    else:
        np.copyto(out, x if out.dtype in COMPLEX else x.real, casting="unsafe")


def transpose(out: Array, x: Array, perm: Shape) -> None:
    may_scan(32 * x.size)
    out[...] = x.transpose(perm)


def nonzero(out: Array, x: Array) -> None:
    _may_visit(out, x)
    charge_memory(out.nbytes)
    np.stack(x.nonzero(), axis=1, out=out)
