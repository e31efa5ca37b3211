"""Checks every index before a kernel uses it, on every back end."""

from functools import lru_cache

import numpy as np

from opserve_kernels._catalogue.declaration import Bounds, Offsets
from opserve_kernels._datatypes import INT64, Array, DType, Shape
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._native.jit import INT, Loop, reads, specialised
from opserve_kernels._native.pool import parallel_for

_REPEATS = 256  # The sizes are repeated this many times, so that short coordinates still fill SIMD vectors.
_STRIP = 1 << 16


@specialised
def _scan_loop(dtype: DType, wraps: bool) -> Loop:
    def find_outside(indices: Array, sizes: Array, start: int, stop: int) -> None:
        for chunk in range(start, stop):
            run = indices[chunk * sizes.size : (chunk + 1) * sizes.size]
            # An index that is out of range, on either side, sets the sign bit of `margins`.
            margins = 0
            for i in range(run.size):
                margins |= (run[i] + sizes[i] if wraps else run[i]) | (sizes[i] - 1 - run[i])
            if margins < 0:
                raise RuntimeError

    return Loop(find_outside, (reads(dtype), reads(INT64)))


@specialised
def _offsets_loop(dtype: DType) -> Loop:
    def find_misplaced(offsets: Array, count: int, start: int, stop: int) -> None:
        if (offsets[0] != 0 or offsets[-1] > count) if offsets.size else count:
            raise RuntimeError
        before, after, falls = offsets[start:], offsets[start + 1 : stop + 1], False
        for i in range(after.size):
            falls |= after[i] < before[i]
        if falls:
            raise RuntimeError

    return Loop(find_misplaced, (reads(dtype), INT))


@lru_cache(maxsize=256)
def _repeated(sizes: Shape) -> Array:
    return np.tile(np.array(sizes, INT64), _REPEATS)


def _first_outside(indices: Array, bounds: Bounds) -> str:
    coordinates, highs = indices.reshape(-1, len(bounds.sizes)), np.array(bounds.sizes)
    lows = -highs if bounds.wraps else 0 * highs
    strips = (coordinates[row : row + _STRIP] for row in range(0, len(coordinates), _STRIP))
    outside = ((strip < lows) | (strip >= highs) for strip in strips)
    at = next(n * _STRIP * len(highs) + int(found.argmax()) for n, found in enumerate(outside) if found.any())
    position, axis = [int(each) for each in np.unravel_index(at, indices.shape)], at % len(highs)
    return f"{bounds.tensor}{position} is {indices.flat[at]}, outside [{lows[axis]}, {highs[axis]})"


def _first_misplaced(offsets: Array, rule: Offsets) -> str:
    if not offsets.size or offsets[0] != 0:
        return f"{rule.tensor} must start with 0, so that each of the {rule.length} indices is in a bag"
    at = 1 + ((offsets[1:] < offsets[:-1]) | (offsets[1:] > rule.length)).argmax()
    return f"{rule.tensor}[{at}] is {offsets[at]}, outside [{offsets[at - 1]}, {rule.length}]"


def check_bounds(indices: Array, rule: Bounds | Offsets) -> None:
    try:
        if isinstance(rule, Offsets):
            parallel_for(_offsets_loop(indices.dtype), indices.size, indices.nbytes, indices, rule.length)
        elif indices.size:
            loop, sizes = _scan_loop(indices.dtype, rule.wraps), _repeated(rule.sizes)
            parallel_for(loop, -(-indices.size // sizes.size), indices.nbytes, indices.ravel(), sizes)
    except RuntimeError:
        problem = _first_misplaced(indices, rule) if isinstance(rule, Offsets) else _first_outside(indices, rule)
        raise InvalidArgumentError(problem) from None
