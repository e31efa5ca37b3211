"""Checks tensor values that must follow a rule, such as indices. Every back end uses these checks and their messages.

A compiled loop only raises `RuntimeError` to say that some value is bad. NumPy then finds the first, for the message.
"""

from contextlib import suppress
from functools import lru_cache

import numpy as np

from opserve_kernels._catalogue.declaration import Bounds, Fits, Nonzero, NotNegative, Offsets, ValueRule
from opserve_kernels._datatypes import INT64, NAMES, UINT64, Array, DType, Shape, unsigned_like, working_type
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._memory import charge_memory
from opserve_kernels._native.jit import INT, Loop, reads, specialised, stored
from opserve_kernels._native.maps import SMALL
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.values import loader

_REPEATS = 256  # The sizes are repeated this many times, so that short coordinates still fill SIMD vectors.
_STRIP = 1 << 13  # Temporaries for this many values are too small to charge to the memory budget.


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
        if offsets.size:
            if offsets[0] != 0 or offsets[-1] > count:
                raise RuntimeError
        elif count:
            raise RuntimeError
        before = offsets[start:]
        after = offsets[start + 1 : stop + 1]
        decreases = False
        for i in range(after.size):
            decreases |= after[i] < before[i]
        if decreases:
            raise RuntimeError

    return Loop(find_misplaced, (reads(dtype), INT))


@specialised
def _range_loop(dtype: DType) -> Loop:
    load = loader(dtype)

    def find_unfit(values: Array, limits: Array, start: int, stop: int) -> None:
        run = values[start:stop]
        below = limits[0]
        above = limits[1]
        fit = True
        for i in range(run.size):
            fit &= (load(run[i]) > below) & (load(run[i]) < above)
        if not fit:
            raise RuntimeError

    return Loop(find_unfit, (reads(dtype), reads(working_type(dtype))))


def limits_of(dtype: DType, rule: Fits) -> Array:
    """Return the two floats that a value of `dtype` must lie strictly between."""
    real = working_type(dtype)
    ends = np.iinfo(rule.dtype)
    lowest = real.type(ends.min)
    below = min(lowest - 1, np.nextafter(lowest, real.type(-np.inf)))
    return np.array([below, ends.max + 1], real)


def _check_fits(x: Array, rule: Fits) -> None:
    limits = limits_of(x.dtype, rule)
    if x.size > SMALL and x.flags.c_contiguous:
        with suppress(RuntimeError):
            parallel_for(_range_loop(x.dtype), x.size, x.nbytes, stored(x).ravel(), limits)
            return
    for first in range(0, x.size, _STRIP):
        strip = x.flat[first : first + _STRIP].astype(limits.dtype)
        fit = (strip > limits[0]) & (strip < limits[1])
        if not fit.all():
            at = np.unravel_index(first + fit.argmin(), x.shape)
            raise InvalidArgumentError(
                f"{rule.tensor}{[*map(int, at)]} is {x[at]}, which does not fit {NAMES[rule.dtype]}"
            )


def _check_integers(values: Array, rule: Nonzero | NotNegative) -> None:
    if not values.size:
        return
    is_divisor = isinstance(rule, Nonzero)
    ordered = values.view(unsigned_like(values.dtype)) if is_divisor else values
    at = np.unravel_index(ordered.argmin(), values.shape)
    is_invalid = values[at] == 0 if is_divisor else values[at] < 0
    if is_invalid:
        why = "an integer cannot be divided by zero" if is_divisor else "an integer has no negative power"
        raise InvalidArgumentError(
            f"{rule.tensor}{[*map(int, at)]} is {values[at]}, and {why}; cast x or y to a float first"
        )


def usual_indices(name: str, indices: Array) -> Array:
    """Return indices of another integer type as INT64."""
    charge_memory(8 * indices.size)
    if indices.dtype == UINT64 and indices.max(initial=0) >= 2**63:
        at = np.unravel_index((indices >= 2**63).argmax(), indices.shape)
        raise InvalidArgumentError(f"{name}{[*map(int, at)]} is {indices[at]}, which is too large for an index")
    return indices.astype(INT64)


@lru_cache(maxsize=256)
def _repeated(sizes: Shape) -> Array:
    return np.tile(np.array(sizes, INT64), _REPEATS)


def _first_outside(indices: Array, bounds: Bounds) -> str:
    coordinates = indices.reshape(-1, len(bounds.sizes))
    highs = np.array(bounds.sizes)
    lows = -highs if bounds.wraps else np.zeros_like(highs)
    strips = (coordinates[row : row + _STRIP] for row in range(0, len(coordinates), _STRIP))
    outside = ((strip < lows) | (strip >= highs) for strip in strips)
    strip_number, is_outside = next((number, mask) for number, mask in enumerate(outside) if mask.any())
    at = strip_number * _STRIP * len(highs) + int(is_outside.argmax())
    position = [int(each) for each in np.unravel_index(at, indices.shape)]
    axis = at % len(highs)
    return f"{bounds.tensor}{position} is {indices.flat[at]}, outside [{lows[axis]}, {highs[axis]})"


def _first_misplaced(offsets: Array, rule: Offsets) -> str:
    if not offsets.size or offsets[0] != 0:
        return f"{rule.tensor} must start with 0, so that each of the {rule.length} indices is in a bag"
    is_misplaced = (offsets[1:] < offsets[:-1]) | (offsets[1:] > rule.length)
    at = 1 + is_misplaced.argmax()
    return f"{rule.tensor}[{at}] is {offsets[at]}, outside [{offsets[at - 1]}, {rule.length}]"


def check_bounds(indices: Array, rule: ValueRule) -> None:
    if isinstance(rule, Nonzero | NotNegative):
        _check_integers(indices, rule)
        return
    if isinstance(rule, Fits):
        _check_fits(indices.real, rule)
        return
    if isinstance(rule, Bounds) and rule.padding is not None:
        charge_memory(indices.nbytes + indices.size)
        indices = np.where(indices == rule.padding, 0, indices)
    try:
        if isinstance(rule, Offsets):
            parallel_for(_offsets_loop(indices.dtype), indices.size, indices.nbytes, indices, rule.length)
        elif indices.size:
            loop = _scan_loop(indices.dtype, rule.wraps)
            sizes = _repeated(rule.sizes)
            parallel_for(loop, -(-indices.size // sizes.size), indices.nbytes, indices.ravel(), sizes)
    except RuntimeError:
        problem = _first_misplaced(indices, rule) if isinstance(rule, Offsets) else _first_outside(indices, rule)
        raise InvalidArgumentError(problem) from None
