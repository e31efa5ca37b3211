"""Copies and fills, on all threads."""

from opserve_kernels._datatypes import UINT8, Array, DType
from opserve_kernels._native.board import shared_out
from opserve_kernels._native.intrinsics import copy_bytes
from opserve_kernels._native.jit import INT, Loop, reads, specialised, stored, writes
from opserve_kernels._native.pool import PIECE_BYTES, split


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


def copy(out: Array, x: Array) -> None:
    """`out` has the same bytes as `x`, in any shape."""
    if out.nbytes < PIECE_BYTES:
        out[...] = x.reshape(out.shape)
    else:
        split(_copy_loop(), out.nbytes, 2 * out.nbytes, out.ravel().view(UINT8), x.ravel().view(UINT8))


def full(out: Array, element: Array) -> None:
    if out.nbytes < PIECE_BYTES:
        out[...] = element
    else:
        split(_fill_loop(out.dtype), out.size, out.nbytes, stored(out).ravel(), stored(element).ravel())
