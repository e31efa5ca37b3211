"""Checks that several shape rules share."""

from opserve_kernels._catalogue.declaration import TensorOrSpec
from opserve_kernels._datatypes import FLOATS, INEXACT, NAMES, DType, Shape
from opserve_kernels._errors import DatatypeError, InvalidArgumentError


def normal_axis(name: str, axis: int, shape: Shape) -> int:
    """Check `axis` and return it as a non-negative number. Rank 0 accepts 0 and -1."""
    rank = max(len(shape), 1)
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"{name} {axis} is outside [{-rank}, {rank}) for shape {list(shape)}")
    return axis % rank


def broadcast(first: Shape, second: Shape) -> Shape:
    if first == second:
        return first
    rank = max(len(first), len(second))
    padded_first = (1,) * (rank - len(first)) + first
    padded_second = (1,) * (rank - len(second)) + second
    pairs = list(zip(padded_first, padded_second, strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise InvalidArgumentError(f"shapes {list(first)} and {list(second)} do not broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def require_one_datatype(**tensors: TensorOrSpec) -> None:
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        found = " and ".join(NAMES[tensor.dtype] for tensor in tensors.values())
        raise DatatypeError(f"{' and '.join(tensors)} must have one datatype, not {found}")


def require_sizes(shape: Shape) -> None:
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"shape must have no negative size, but is {list(shape)}")


def mixed_type(x: DType, y: DType) -> DType | None:
    """Return the result type of an arithmetic op, `where` or `concat` on two types, or None if they cannot be mixed.

    No type is widened implicitly, so a float keeps the type that a model expects.
    """
    for first, second in ((x, y), (y, x)):
        if first == second or (first in FLOATS and second not in INEXACT):
            return first
    return None


def result_type(x: TensorOrSpec, y: TensorOrSpec) -> DType:
    dtype = mixed_type(x.dtype, y.dtype)
    if dtype is None:
        raise DatatypeError(f"x is {NAMES[x.dtype]} and y is {NAMES[y.dtype]}; cast one of them first")
    return dtype
