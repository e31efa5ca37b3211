"""An op in Numba, as a plug-in: opserve serve --ops examples/moving_average.py"""

import numba
import numpy as np
from numpy.typing import NDArray

import opserve


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _smooth(x: NDArray[np.float32], alpha: float, out: NDArray[np.float32]) -> None:
    """Without the GIL, this runs beside other requests."""
    for row in range(x.shape[0]):
        level = np.float64(x[row, 0])
        for at in range(x.shape[1]):
            level += alpha * (x[row, at] - level)
            out[row, at] = level


@opserve.op
def moving_average(x: NDArray[np.float32], alpha: float = 0.5) -> NDArray[np.float32]:
    """The exponential moving average along the last axis."""
    if not (x.ndim and 0 < alpha <= 1):
        raise opserve.InvalidArgumentError("x needs an axis, and alpha must be above 0 and at most 1")
    out = np.empty_like(x)
    if x.size:
        _smooth(x.reshape(-1, x.shape[-1]), alpha, out.reshape(-1, x.shape[-1]))
    return out
