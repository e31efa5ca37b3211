"""The ops that sort and search, as NumPy calls."""

import numpy as np

from opserve_kernels._datatypes import NAMES, Array, DType, exact_common_type, working_type
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError
from opserve_kernels._memory import charge_memory, unmapped

_WIDEST = np.dtype(np.longdouble)


def _comparable(x: Array, y: Array) -> DType:
    """Return a type that holds every value of both tensors."""
    if x.dtype == y.dtype:
        return working_type(x.dtype)
    common = exact_common_type(x.dtype, y.dtype)
    if common is None and np.finfo(_WIDEST).nmant < 63:
        raise UnsupportedError(f"this CPU has no type that holds {NAMES[x.dtype]} and {NAMES[y.dtype]}; cast one first")
    return _WIDEST if common is None else common


def _as(dtype: DType, x: Array) -> Array:
    if x.dtype != dtype:
        charge_memory((dtype.itemsize + 4) * x.size)
    return x.astype(working_type(x.dtype), copy=False).astype(dtype, copy=False)


@np.errstate(all="ignore")
def isin(out: Array, x: Array, y: Array) -> None:
    dtype = _comparable(x, y)
    charge_memory((4 * dtype.itemsize + 24) * (x.size + y.size))
    out[...] = np.isin(_as(dtype, unmapped(x)), _as(dtype, unmapped(y)))


@np.errstate(all="ignore")
def searchsorted(out: Array, x: Array, y: Array, side: str) -> None:
    dtype = _comparable(x, y)
    charge_memory(out.nbytes)
    out[...] = _as(dtype, x).searchsorted(_as(dtype, y), "left" if side == "left" else "right")


@np.errstate(all="ignore")
def unique(x: Array) -> list[Array]:
    charge_memory((4 * x.itemsize + 48) * x.size)
    values, inverse, counts = np.unique(_as(working_type(x.dtype), x).ravel(), return_inverse=True, return_counts=True)
    return [values.astype(x.dtype, copy=False), inverse.reshape(x.shape), counts]


def nonzero(out: Array, x: Array) -> None:
    charge_memory(out.nbytes)
    coordinates = unmapped(x).nonzero()
    if len(coordinates[0]) != len(out):  # They were counted earlier, and a mapped file may have changed since.
        raise InvalidArgumentError("x changed while it was being read")
    np.stack(coordinates, axis=1, out=out)
