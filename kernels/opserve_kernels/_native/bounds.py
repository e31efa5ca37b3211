"""Checks every index before any kernel, of any back end, uses one."""

from typing import Any

import numpy as np

from opserve_kernels._catalogue.declaration import Bounds
from opserve_kernels._datatypes import INT64, Array, DType
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._native.jit import INT, Loop, reads, specialised
from opserve_kernels._native.pool import split

_REPEATS = 64  # The sizes are repeated this often, so that short coordinates still fill vectors.


@specialised
def _scan_loop(dtype: DType, wraps: bool) -> Loop:
    def first_outside(indices: Array, sizes: Array, start: int, stop: int) -> Any:
        for chunk in range(start, stop):
            run = indices[chunk * sizes.size : (chunk + 1) * sizes.size]
            outside = False
            for i in range(run.size):
                outside |= (run[i] >= sizes[i]) | (run[i] < (-sizes[i] if wraps else 0))
            if outside:
                for i in range(run.size):
                    if run[i] >= sizes[i] or run[i] < (-sizes[i] if wraps else 0):
                        return chunk * sizes.size + i
        return -1

    return Loop(first_outside, (reads(dtype), reads(INT64), INT, INT))


def check_bounds(indices: Array, bounds: Bounds) -> None:
    if not indices.size:
        return
    flat = indices.reshape(-1)
    sizes = np.array([bounds.sizes], INT64).repeat(_REPEATS, axis=0).reshape(-1)
    loop = _scan_loop(indices.dtype, bounds.wraps)
    found: list[int] = []
    split(lambda start, stop: found.append(loop(flat, sizes, start, stop)), -(-flat.size // sizes.size), flat.nbytes)
    if max(found) < 0:
        return
    at = min(position for position in found if position >= 0)
    size = bounds.sizes[at % len(bounds.sizes)]
    position = [int(coordinate) for coordinate in np.unravel_index(at, indices.shape)]
    raise InvalidArgumentError(
        f"{bounds.tensor}{position} is {flat[at]}, outside [{-size if bounds.wraps else 0}, {size})"
    )
