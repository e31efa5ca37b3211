"""Checks every index before any kernel, of any back end, uses one."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from opserve_kernels._catalogue.declaration import Bounds
from opserve_kernels._datatypes import INT64, Array, DType
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._native.board import shared_out
from opserve_kernels._native.jit import INT, Loop, reads, specialised
from opserve_kernels._native.pool import split

_REPEATS = 256  # The sizes are repeated this often, so that short coordinates still fill vectors.


@specialised
def _scan_loop(dtype: DType, wraps: bool) -> Loop:
    def find_outside(indices: Array, sizes: Array, start: int, stop: int) -> None:
        if shared_out(start, stop):
            return
        for chunk in range(start, stop):
            run = indices[chunk * sizes.size : (chunk + 1) * sizes.size]
            # The top bit of `margins` is set by an index that is below its range, or not below its size.
            margins = 0
            for i in range(run.size):
                margins |= (run[i] + sizes[i] if wraps else run[i]) | (sizes[i] - 1 - run[i])
            if margins < 0:
                raise RuntimeError

    return Loop(find_outside, (reads(dtype), reads(INT64), INT, INT))


def _refusal(indices: Array, bounds: Bounds) -> InvalidArgumentError:
    coordinates, highs = indices.reshape(-1, len(bounds.sizes)), np.array(bounds.sizes)
    lows = -highs if bounds.wraps else 0 * highs
    at = int(((coordinates < lows) | (coordinates >= highs)).argmax())
    position, axis = [int(each) for each in np.unravel_index(at, indices.shape)], at % len(highs)
    return InvalidArgumentError(
        f"{bounds.tensor}{position} is {indices.flat[at]}, outside [{lows[axis]}, {highs[axis]})"
    )


@lru_cache(maxsize=256)
def bounds_checker(dtype: DType, bounds: Bounds) -> Callable[[Array], None]:
    loop, sizes = _scan_loop(dtype, bounds.wraps), np.tile(np.array(bounds.sizes, INT64), _REPEATS)

    def check(indices: Array) -> None:
        if indices.size:
            try:
                split(loop, -(-indices.size // sizes.size), indices.nbytes, indices.ravel(), sizes)
            except RuntimeError:
                raise _refusal(indices, bounds) from None

    return check
