"""Ops that reduce a tensor over some of its axes."""

import math
from functools import partial
from itertools import pairwise

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.axes import normal_axis
from opserve_kernels._catalogue.declaration import Op, Plan, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import BOOLEAN, INTEGER, INTEGER_LIST, Parameter, datatype_among
from opserve_kernels._datatypes import (
    BOOL,
    EVERY,
    FP64,
    INDICES,
    INEXACT,
    INT32,
    INT64,
    INTEGERS,
    NAMES,
    ORDERED,
    UINT64,
    UNSIGNED,
    DType,
    Shape,
)
from opserve_kernels._errors import InvalidArgumentError, TooLargeError
from opserve_kernels._layout import around

_EMPTY_AXIS_RESULTS = {"sum": 0, "prod": 1, "all": 1, "any": 0, "mean": math.nan}


def require_exact_mean(dtype: DType, count: int) -> None:
    """Check that an integer mean has few enough values to be exact. It sums 32-bit parts in 64-bit accumulators."""
    if dtype in INTEGERS and dtype.itemsize >= 4 and count >= 2**32:
        raise TooLargeError(f"a mean of {NAMES[dtype]} takes fewer than 2^32 values, not {count}")


def _reduced_shape(shape: Shape, axes: Shape, keep_dim: bool) -> Shape:
    if keep_dim:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def _reduced_axes(shape: Shape, dims: Shape) -> Shape:
    axes = sorted([normal_axis("dim", dim, shape) for dim in dims])
    for axis, following in pairwise(axes):
        if axis == following:
            raise InvalidArgumentError(f"axis {axis} is named twice in dims {list(dims)}")
    return tuple(axes if axes and shape else range(len(shape)))


def _result_type(name: str, dtype: DType) -> DType:
    if name in ("all", "any"):
        return BOOL
    if name in ("sum", "prod") and dtype not in INEXACT:
        return UINT64 if dtype in UNSIGNED else INT64
    return FP64 if name == "mean" and dtype == BOOL else dtype


def _no_values(name: str, x: TensorOrSpec) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} of {NAMES[x.dtype]} {list(x.shape)} over an empty axis has no answer")


def _reduction_rule(name: str, x: TensorOrSpec, dims: Shape | None, keep_dim: bool, reduce_all: bool) -> Plan:
    axes = _reduced_axes(x.shape, () if reduce_all or dims is None else dims)
    out = TensorSpec(_result_type(name, x.dtype), _reduced_shape(x.shape, axes, keep_dim))
    count = math.prod([x.shape[axis] for axis in axes])
    if name == "mean":
        require_exact_mean(x.dtype, count)
    if count:
        return Plan(out, {"axes": axes})
    if name not in _EMPTY_AXIS_RESULTS or (name == "mean" and x.dtype in INTEGERS):
        raise _no_values(name, x)
    return Plan(out, constant=_EMPTY_AXIS_RESULTS[name])


def _search_rule(
    name: str, x: TensorOrSpec, axis: int | None, output_dtype: DType, keep_dim: bool, flatten: bool
) -> Plan:
    axes = _reduced_axes(x.shape, ()) if flatten or axis is None else (normal_axis("axis", axis, x.shape),)
    axes = axes[: len(x.shape)]  # Rank 0 accepts an axis, but has none to search.
    count = math.prod([x.shape[axis] for axis in axes])
    if not count:
        raise _no_values(name, x)
    if output_dtype == INT32 and count > 2**31:
        raise InvalidArgumentError(f"output_dtype INT32 cannot hold a position among {count} values")
    outer = math.prod(x.shape[: axes[0]]) if axes else 1
    inner = math.prod(x.shape[axes[-1] + 1 :]) if axes else 1
    return Plan(TensorSpec(output_dtype, _reduced_shape(x.shape, axes, keep_dim)), {"layout": (outer, count, inner)})


def _top_k_rule(x: TensorOrSpec, k: int, axis: int, largest: bool, clamp: bool) -> Plan:
    if not x.shape:
        raise InvalidArgumentError("x must have rank 1 or more, not 0")
    axis = normal_axis("axis", axis, x.shape)
    if clamp:
        k = min(k, x.shape[axis])
    if not 0 <= k <= x.shape[axis]:
        raise InvalidArgumentError(f"k is {k}, outside [0, {x.shape[axis]}] for axis {axis} of shape {list(x.shape)}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return Plan(
        TensorSpec(x.dtype, shape),
        {"layout": around(x.shape, axis), "largest": largest},
        extra_outputs=(TensorSpec(INT64, shape),),
    )


def _cumsum_rule(x: TensorOrSpec, axis: int | None) -> Plan:
    if axis is None and len(x.shape) > 1:
        raise InvalidArgumentError(f"cumsum needs the argument 'axis' for shape {list(x.shape)}")
    layout = around(x.shape or (1,), normal_axis("axis", axis or 0, x.shape))
    return Plan(TensorSpec(_result_type("sum", x.dtype), x.shape or (1,)), {"layout": layout})


_KEEP_DIM = Parameter("keep_dim", BOOLEAN, False, "Keep each reduced axis, with size 1.")
_MATRIX = [[1.0, 5.0, 3.0], [4.0, 2.0, 0.0]]


def _reduction(name: str, doc: str, datatypes: frozenset[DType] = EVERY) -> Op:
    parameters = (
        Parameter("dims", INTEGER_LIST, None, "The axes to reduce. Absent or empty: all of them."),
        _KEEP_DIM,
        Parameter("reduce_all", BOOLEAN, False, "Reduce every axis, whatever `dims` says."),
    )
    rule = partial(_reduction_rule, name)
    return Op(name, doc, (Tensor("x", datatypes),), parameters, rule, example={"x": _MATRIX, "dims": [1]})


def _search(name: str, doc: str) -> Op:
    parameters = (
        Parameter("axis", INTEGER, None, "The axis to search. Absent: the whole tensor, in C order."),
        Parameter("output_dtype", datatype_among(INDICES), INT64, "The datatype of the positions."),
        _KEEP_DIM,
        Parameter("flatten", BOOLEAN, False, "Search the whole tensor, whatever `axis` says."),
    )
    rule = partial(_search_rule, name)
    return Op(name, doc, (Tensor("x", ORDERED),), parameters, rule, example={"x": _MATRIX, "axis": 1})


OPS = (
    _reduction("max", "The largest value; NaN if there is one.", ORDERED),
    _reduction("min", "The smallest value; NaN if there is one.", ORDERED),
    _reduction("sum", "The sum. Integers widen to 64 bits, and wrap there."),
    _reduction("mean", "The mean. An integer mean is exact, truncated toward zero."),
    _reduction("prod", "The product. Integers widen to 64 bits, and wrap there."),
    _reduction("all", "Whether every value is nonzero."),
    _reduction("any", "Whether some value is nonzero."),
    _search("argmax", "The position of the first largest value, or of the first NaN."),
    _search("argmin", "The position of the first smallest value, or of the first NaN."),
    Op(
        "top_k",
        "The k best `values` and their `indices`, sorted. Ties go to the lower index, and NaN is the largest value.",
        (Tensor("x", ORDERED),),
        (
            Parameter("k", INTEGER, None, "How many to keep.", required=True),
            Parameter("axis", INTEGER, -1, "The axis that `top_k` picks from."),
            Parameter("largest", BOOLEAN, True, "Whether the best are the largest."),
            Parameter("clamp", BOOLEAN, False, "Give all there are, where there are fewer than k."),
        ),
        _top_k_rule,
        outputs=("values", "indices"),
        cost=costs.selecting,
        example={"x": _MATRIX, "k": 2},
    ),
    Op(
        "cumsum",
        "The running sums along an axis, with the type and accuracy of `sum`.",
        (Tensor("x"),),
        (Parameter("axis", INTEGER, None, "The axis that `cumsum` runs along. It is required above rank 1."),),
        _cumsum_rule,
        example={"x": _MATRIX, "axis": 1},
    ),
)
