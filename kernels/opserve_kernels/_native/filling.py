"""Copies and fills, on all threads."""

import numpy as np

from opserve_kernels._datatypes import INT64, UINT8, Array, DType, Shape
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import INT, Loop, reads, specialised, stored, writes
from opserve_kernels._native.job_state import shared_out
from opserve_kernels._native.pool import PIECE_BYTES, parallel_for
from opserve_kernels._native.tracing import current, scratch


@specialised
def _copy_loop() -> Loop:
    def copy_range(target: Array, source: Array, start: int, stop: int) -> None:
        if not shared_out(start, stop):
            copy_bytes(target[start:], source[start:], stop - start)

    return Loop(copy_range, (writes(UINT8), reads(UINT8), INT, INT))


@specialised
def _fill_loop(dtype: DType) -> Loop:
    def fill_range(target: Array, element: Array, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        run, value = target[start:stop], element[0]
        for i in range(run.size):
            run[i] = value

    return Loop(fill_range, (writes(dtype), reads(dtype), INT, INT))


@specialised
def _convert_loop(source: DType, target: DType) -> Loop:
    def convert_range(out: Array, x: Array, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        results, run = out[start:stop], x[start:stop]
        for i in range(run.size):
            results[i] = run[i]

    return Loop(convert_range, (writes(target), reads(source), INT, INT))


def _suits_numpy(out: Array) -> bool:
    return out.nbytes < PIECE_BYTES and current.trace is None


def copy(out: Array, x: Array) -> None:
    """`out` has as many elements as `x`, in any shape. It has the same type, or both are types of index."""
    if _suits_numpy(out):
        out[...] = x.reshape(out.shape)
    elif out.dtype == x.dtype:
        parallel_for(_copy_loop(), out.nbytes, 2 * out.nbytes, out.ravel().view(UINT8), x.ravel().view(UINT8))
    else:
        parallel_for(_convert_loop(x.dtype, out.dtype), out.size, out.nbytes + x.nbytes, out.ravel(), x.ravel())


def full(out: Array, element: Array) -> None:
    if _suits_numpy(out):
        out[...] = element
    else:
        parallel_for(_fill_loop(out.dtype), out.size, out.nbytes, stored(out).ravel(), stored(element).ravel())


def clear(out: Array) -> None:
    full(out, np.zeros((), out.dtype))


def zeroed(shape: Shape) -> Array:
    """Scratch for counts."""
    clear(counts := scratch(shape, INT64))
    return counts
