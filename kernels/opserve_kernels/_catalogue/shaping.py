"""Glue ops that rearrange or convert."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from opserve_kernels._blocking import may_scan
from opserve_kernels._catalogue.arithmetic import operands
from opserve_kernels._catalogue.axes import normal_axis, result_type
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, Plan, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import INTEGER, INTEGER_LIST, Parameter, datatype_among
from opserve_kernels._datatypes import EVERY, FP64, INEXACT, INT64, INTEGERS, NAMES, Array, DType, Shape
from opserve_kernels._errors import InvalidArgumentError

_STRIP = 1 << 13


def _concat_rule(x: TensorOrSpec, y: TensorOrSpec, axis: int) -> Plan:
    dtype, axis = result_type(x, y), normal_axis("axis", axis, x.shape)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if not x.shape or len(x.shape) != len(y.shape) or (before, after) != (y.shape[:axis], y.shape[axis + 1 :]):
        raise InvalidArgumentError(f"shapes {list(x.shape)} and {list(y.shape)} cannot be joined along axis {axis}")
    return Plan(TensorSpec(dtype, (*before, x.shape[axis] + y.shape[axis], *after)), {"axis": axis})


def _check_in_range(datatype: DType, tensors: Mapping[str, Array]) -> None:
    x, limits = tensors["x"].real, np.iinfo(datatype)
    may_scan(x.nbytes)

    def fits(values: Array) -> Array:
        whole = np.trunc(values.astype(FP64))
        return np.asarray((whole >= float(limits.min)) & (whole < float(limits.max + 1)))

    with np.errstate(invalid="ignore"):
        if x.size and not fits(np.array([x.min(), x.max()])).all():
            first = next(at for at in range(0, x.size, _STRIP) if not fits(x.flat[at : at + _STRIP]).all())
            at = np.unravel_index(first + fits(x.flat[first : first + _STRIP]).argmin(), x.shape)
            raise InvalidArgumentError(f"x{list(map(int, at))} is {x[at]}, which does not fit {NAMES[datatype]}")


def _cast_rule(x: TensorOrSpec, datatype: DType) -> Plan:
    narrows = x.dtype in INEXACT and datatype in INTEGERS
    return Plan(TensorSpec(datatype, x.shape), check_values=partial(_check_in_range, datatype) if narrows else None)


def _reshape_rule(x: TensorOrSpec, shape: Shape) -> Plan:
    count, fixed = math.prod(x.shape), math.prod(size for size in shape if size != -1)
    sizes = tuple(count // fixed if size == -1 and fixed > 0 else size for size in shape)
    if shape.count(-1) > 1 or any(size < 0 for size in sizes) or math.prod(sizes) != count:
        raise InvalidArgumentError(f"x {list(x.shape)}, with {count} elements, cannot take the shape {list(shape)}")
    return Plan(TensorSpec(x.dtype, sizes))


def _transpose_rule(x: TensorOrSpec, perm: Shape | None) -> Plan:
    axes = tuple(range(len(x.shape)))
    order = axes[::-1] if perm is None else tuple(normal_axis("perm", axis, x.shape) for axis in perm)
    if tuple(sorted(order)) != axes:
        raise InvalidArgumentError(f"perm {list(perm or ())} must name each axis of shape {list(x.shape)} once")
    return Plan(TensorSpec(x.dtype, tuple(x.shape[axis] for axis in order)), {"perm": order})


def _unsqueeze_rule(x: TensorOrSpec, axis: int) -> Plan:
    rank = len(x.shape) + 1
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is outside [{-rank}, {rank}) for shape {list(x.shape)}")
    return Plan(TensorSpec(x.dtype, (*x.shape[: axis % rank], 1, *x.shape[axis % rank :])))


def _nonzero_rule(x: TensorOrSpec) -> Plan:
    return Plan(TensorSpec(INT64, (UNKNOWN if isinstance(x, TensorSpec) else int(np.count_nonzero(x)), len(x.shape))))


_X = (Tensor("x"),)
_MATRIX = [[1.0, 0.0, 3.0], [0.0, 5.0, 6.0]]

OPS = (
    Op(
        "concat",
        "x and y joined along an axis.",
        operands(),
        (Parameter("axis", INTEGER, 0, "The axis to join along."),),
        _concat_rule,
        example={"x": [1.0], "y": [2.0, 3.0]},
    ),
    Op(
        "cast",
        "x in another datatype. A float that an integer type cannot hold is an error.",
        _X,
        (Parameter("datatype", datatype_among(EVERY), None, "The datatype of the result.", required=True),),
        _cast_rule,
        example={"x": [1.5, -2.5], "datatype": "INT32"},
    ),
    Op(
        "reshape",
        "The same elements, in C order, in another shape.",
        _X,
        (Parameter("shape", INTEGER_LIST, None, "The new shape. One size may be -1.", required=True),),
        _reshape_rule,
        example={"x": _MATRIX, "shape": [3, -1]},
    ),
    Op(
        "transpose",
        "x with its axes in another order.",
        _X,
        (Parameter("perm", INTEGER_LIST, None, "The axes of x, in their new order. Absent: reversed."),),
        _transpose_rule,
        example={"x": _MATRIX},
    ),
    Op(
        "unsqueeze",
        "x with a new axis of size 1.",
        _X,
        (Parameter("axis", INTEGER, None, "Where the new axis is in the result.", required=True),),
        _unsqueeze_rule,
        example={"x": [1.0, 2.0], "axis": -1},
    ),
    Op(
        "nonzero",
        "The coordinates of the nonzero elements, as INT64 [count, rank], ready for `gather_nd`.",
        _X,
        (),
        _nonzero_rule,
        example={"x": _MATRIX},
    ),
)
