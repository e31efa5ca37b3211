"""Multithreaded copies and fills."""

import numpy as np

from opserve_kernels._datatypes import INDICES, INT64, UINT8, Array, DType, Shape
from opserve_kernels._memory import empty
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import Loop, reads, specialised, stored, writes
from opserve_kernels._native.maps import map_unary
from opserve_kernels._native.pool import PIECE_BYTES, parallel_for
from opserve_kernels._native.values import converter


@specialised
def _copy_loop() -> Loop:
    def copy_range(target: Array, source: Array, start: int, stop: int) -> None:
        copy_bytes(target[start:], source[start:], stop - start)

    return Loop(copy_range, (writes(UINT8), reads(UINT8)))


@specialised
def _fill_loop(dtype: DType) -> Loop:
    def fill_range(target: Array, element: Array, start: int, stop: int) -> None:
        run = target[start:stop]
        value = element[0]
        for i in range(run.size):
            run[i] = value

    return Loop(fill_range, (writes(dtype), reads(dtype)))


@specialised
def _range_loop(working: DType, dtype: DType) -> Loop:
    convert = converter(working, dtype)

    def fill_with_steps(out: Array, first_and_step: Array, start: int, stop: int) -> None:
        run = out[start:stop]
        first = first_and_step[0]
        step = first_and_step[1]
        for i in range(run.size):
            run[i] = convert(first + (start + i) * step)

    return Loop(fill_with_steps, (writes(dtype), reads(working)))


def copy(out: Array, x: Array) -> None:
    """Copy `x` into `out`, which has the same size in any shape. Both are real, unless their types are equal."""
    if out.nbytes < PIECE_BYTES and (out.dtype == x.dtype or {out.dtype, x.dtype} <= INDICES):
        out[...] = x.reshape(out.shape)
    elif out.dtype == x.dtype:
        parallel_for(_copy_loop(), out.nbytes, 2 * out.nbytes, out.ravel().view(UINT8), x.ravel().view(UINT8))
    else:
        map_unary(converter, out, x)


def full(out: Array, element: Array) -> None:
    if out.nbytes < PIECE_BYTES:
        out[...] = element
    else:
        parallel_for(_fill_loop(out.dtype), out.size, out.nbytes, stored(out).ravel(), stored(element).ravel())


def arange(out: Array, start: float, step: float) -> None:
    first_and_step = np.array([start, step])
    parallel_for(_range_loop(first_and_step.dtype, out.dtype), out.size, out.nbytes, stored(out), first_and_step)


def shape_of(out: Array, x: Array) -> None:
    out[...] = x.shape


def clear(out: Array) -> None:
    full(out, np.zeros((), out.dtype))


def zeroed(shape: Shape) -> Array:
    """Return an INT64 array of zeros to count in."""
    counts = empty(shape, INT64)
    clear(counts)
    return counts
