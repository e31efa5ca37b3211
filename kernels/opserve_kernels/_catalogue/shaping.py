"""Ops that change a tensor's shape or datatype."""

import math

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.arithmetic import operands
from opserve_kernels._catalogue.axes import normal_axis, result_type
from opserve_kernels._catalogue.declaration import UNKNOWN, Fits, Op, Plan, ScalarRule, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.numbers import Number, number_as_tensor
from opserve_kernels._catalogue.parameters import INTEGER, INTEGER_LIST, NUMBER, Parameter, datatype_among
from opserve_kernels._datatypes import EVERY, INEXACT, INT64, INTEGERS, DType, Shape
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._placement import count_nonzero


def _concat_rule(x: TensorOrSpec, y: TensorOrSpec, axis: int) -> Plan:
    dtype = result_type(x, y)
    axis = normal_axis("axis", axis, x.shape)
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    if not x.shape or len(x.shape) != len(y.shape) or (before, after) != (y.shape[:axis], y.shape[axis + 1 :]):
        raise InvalidArgumentError(f"shapes {list(x.shape)} and {list(y.shape)} cannot be joined along axis {axis}")
    return Plan(TensorSpec(dtype, (*before, x.shape[axis] + y.shape[axis], *after)), {"axis": axis})


def _cast_rule(x: TensorOrSpec, datatype: DType) -> Plan:
    bounds = (Fits("x", datatype),) if x.dtype in INEXACT and datatype in INTEGERS else ()
    return Plan(TensorSpec(datatype, x.shape), bounds=bounds)


def _reshape_rule(x: TensorOrSpec, shape: Shape) -> Plan:
    count = math.prod(x.shape)
    fixed = math.prod(size for size in shape if size != -1)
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
    axis %= rank
    return Plan(TensorSpec(x.dtype, (*x.shape[:axis], 1, *x.shape[axis:])))


def _distinct_axes(name: str, axes: Shape, shape: Shape) -> list[int]:
    if axes and not shape:
        raise InvalidArgumentError(f"{name} is {list(axes)}, but x has rank 0")
    normal = [normal_axis("axis", axis, shape) for axis in axes]
    if len(set(normal)) < len(normal):
        raise InvalidArgumentError(f"{name} {list(axes)} names an axis of shape {list(shape)} twice")
    return normal


def _squeeze_rule(x: TensorOrSpec, axis: Shape | None) -> Plan:
    ones = [at for at, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else _distinct_axes("axis", axis, x.shape)
    wrong = set(axes) - set(ones)
    if wrong:
        raise InvalidArgumentError(
            f"axis {min(wrong)} of shape {list(x.shape)} cannot be dropped, since its size is not 1"
        )
    return Plan(TensorSpec(x.dtype, tuple(size for at, size in enumerate(x.shape) if at not in axes)))


def _slice_rule(x: TensorOrSpec, starts: Shape, ends: Shape, axes: Shape | None, steps: Shape | None) -> Plan:
    if axes is None:
        axes = tuple(range(len(starts)))
    if steps is None:
        steps = (1,) * len(starts)
    for name, given in (("ends", ends), ("axes", axes), ("steps", steps)):
        if len(given) != len(starts):
            raise InvalidArgumentError(f"{name} {list(given)} must be as long as starts {list(starts)}")
    if 0 in steps:
        raise InvalidArgumentError(f"steps must hold no 0, but is {list(steps)}")
    ranges = [range(size) for size in x.shape]
    for axis, start, end, step in zip(_distinct_axes("axes", axes, x.shape), starts, ends, steps, strict=True):
        taken = ranges[axis][start:end:step]
        ranges[axis] = taken if len(taken) > 1 else range(taken.start, taken.start + len(taken))
    return Plan(TensorSpec(x.dtype, tuple(map(len, ranges))), {"ranges": tuple(ranges)})


def _pad_rule(x: TensorOrSpec, before: Shape | None, after: Shape | None, value: Number) -> Plan:
    if before is None:
        before = (0,) * len(x.shape)
    if after is None:
        after = (0,) * len(x.shape)
    for name, counts in (("before", before), ("after", after)):
        if len(counts) != len(x.shape) or min(counts, default=0) < 0:
            raise InvalidArgumentError(
                f"{name} must hold a count of 0 or more for each axis of shape {list(x.shape)}, not {list(counts)}"
            )
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    element = number_as_tensor("value", value, ScalarRule.FITTED, x.dtype)
    return Plan(TensorSpec(x.dtype, shape), {"before": before, "element": element})


def _nonzero_rule(x: TensorOrSpec) -> Plan:
    count = UNKNOWN if isinstance(x, TensorSpec) else count_nonzero(x)
    return Plan(TensorSpec(INT64, (count, len(x.shape))))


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
        "squeeze",
        "x without some axes of size 1.",
        _X,
        (Parameter("axis", INTEGER_LIST, None, "The axes to drop. Absent: all of size 1."),),
        _squeeze_rule,
        example={"x": [[1.0], [2.0]], "axis": 1},
    ),
    Op(
        "slice",
        "A part of x. Starts and ends count from the end if negative, and are clamped, as in Python.",
        _X,
        (
            Parameter("starts", INTEGER_LIST, None, "The first position on each of the axes.", required=True),
            Parameter("ends", INTEGER_LIST, None, "Where each axis ends, which is left out.", required=True),
            Parameter("axes", INTEGER_LIST, None, "The axes to cut. Absent: the first ones."),
            Parameter("steps", INTEGER_LIST, None, "The step on each of the axes. Absent: 1."),
        ),
        _slice_rule,
        cost=costs.picking,
        example={"x": _MATRIX, "starts": [1], "ends": [3], "axes": [1]},
    ),
    Op(
        "pad",
        "x within a border of one value.",
        _X,
        (
            Parameter("before", INTEGER_LIST, None, "How many to add at the start of each axis. Absent: none."),
            Parameter("after", INTEGER_LIST, None, "How many to add at the end of each axis. Absent: none."),
            Parameter("value", NUMBER, 0, "The border's value."),
        ),
        _pad_rule,
        example={"x": _MATRIX, "before": [0, 1], "after": [1, 0]},
    ),
    Op(
        "shape_of",
        "The shape of x as INT64 [rank], which can feed another step's parameter.",
        _X,
        (),
        lambda x: Plan(TensorSpec(INT64, (len(x.shape),))),
        cost=costs.picking,
        example={"x": _MATRIX},
    ),
    Op(
        "nonzero",
        "The coordinates of the nonzero elements, as INT64 [count, rank], ready for `gather_nd`.",
        (Tensor("x", decides_shape=True),),
        (),
        _nonzero_rule,
        cost=costs.slow_elements,
        example={"x": _MATRIX},
    ),
)
