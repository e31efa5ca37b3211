"""Gather and scatter ops."""

import math

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.axes import broadcast, normal_axis, require_one_datatype, require_sizes
from opserve_kernels._catalogue.declaration import (
    Bounds,
    Op,
    Plan,
    RowUpdate,
    ScalarRule,
    Tensor,
    TensorOrSpec,
    TensorSpec,
)
from opserve_kernels._catalogue.parameters import INTEGER, INTEGER_LIST, Parameter
from opserve_kernels._datatypes import BOOL, BYTES, EVERY, INTEGERS, Shape
from opserve_kernels._errors import InvalidArgumentError


def _gather_rule(x: TensorOrSpec, indices: TensorOrSpec, axis: int, batch_dims: int) -> Plan:
    if not x.shape:
        raise InvalidArgumentError("x must have rank 1 or more, not 0")
    axis = normal_axis("axis", axis, x.shape)
    rank = len(indices.shape)
    if not -rank <= batch_dims <= rank:
        raise InvalidArgumentError(f"batch_dims {batch_dims} is outside [{-rank}, {rank}] for indices of rank {rank}")
    if batch_dims < 0:
        batch_dims += rank
    if batch_dims > axis:
        raise InvalidArgumentError(f"batch_dims {batch_dims} must not exceed axis {axis}")
    batch = x.shape[:batch_dims]
    if batch != indices.shape[:batch_dims]:
        raise InvalidArgumentError(
            f"the batch sizes differ: {list(batch)} in x, {list(indices.shape[:batch_dims])} in indices"
        )
    layout = (math.prod(batch), math.prod(x.shape[batch_dims:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    shape = x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1 :]
    return Plan(TensorSpec(x.dtype, shape), {"layout": layout}, (Bounds("indices", (x.shape[axis],)),))


def _take_along_axis_rule(x: TensorOrSpec, indices: TensorOrSpec, axis: int) -> Plan:
    if not x.shape or len(x.shape) != len(indices.shape):
        raise InvalidArgumentError(f"x {list(x.shape)} and indices {list(indices.shape)} must have one rank, above 0")
    axis = normal_axis("axis", axis, x.shape)
    shape = broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    return Plan(TensorSpec(x.dtype, shape), {"axis": axis}, (Bounds("indices", (x.shape[axis],)),))


def _addressed(shape: Shape, index: TensorOrSpec) -> tuple[Shape, Bounds]:
    """Return the shape of what `index` selects from a tensor of `shape`, and the bounds of its coordinates."""
    if not index.shape:
        raise InvalidArgumentError("index must have rank 1 or more, not 0")
    depth = index.shape[-1]
    if depth > len(shape):
        raise InvalidArgumentError(f"index has {depth} coordinates on its last axis, too many for shape {list(shape)}")
    return index.shape[:-1] + shape[depth:], Bounds("index", shape[:depth])


def _gather_nd_rule(x: TensorOrSpec, index: TensorOrSpec) -> Plan:
    shape, bounds = _addressed(x.shape, index)
    return Plan(TensorSpec(x.dtype, shape), bounds=(bounds,))


def _scatter_nd_rule(index: TensorOrSpec, updates: TensorOrSpec, shape: Shape) -> Plan:
    require_sizes(shape)
    expected, bounds = _addressed(shape, index)
    if updates.shape != expected:
        raise InvalidArgumentError(
            f"updates must have shape {list(expected)} for index {list(index.shape)} into {list(shape)},"
            f" not {list(updates.shape)}"
        )
    return Plan(TensorSpec(updates.dtype, shape), bounds=(bounds,))


def scatter_onto_rule(x: TensorOrSpec, index: TensorOrSpec, updates: TensorOrSpec) -> Plan:
    require_one_datatype(x=x, updates=updates)
    return _scatter_nd_rule(index, updates, x.shape)


_NUMERIC = EVERY - {BOOL}
INDEX = Tensor("index", INTEGERS)
TABLE = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]

OPS = (
    Op(
        "gather",
        "The slices of x along an axis, at the given indices.",
        (Tensor("x", EVERY | {BYTES}), Tensor("indices", INTEGERS)),
        (
            Parameter("axis", INTEGER, 0, "The axis that the indices pick from."),
            Parameter("batch_dims", INTEGER, 0, "How many leading axes x and indices share."),
        ),
        _gather_rule,
        cost=costs.picking,
        example={"x": TABLE, "indices": [2, 0]},
        false_friends={"dim": "PyTorch's gather is take_along_axis here, and this op's argument is axis"},
    ),
    Op(
        "take_along_axis",
        "One element of x for each index along an axis, as PyTorch's `gather` gives. The other axes broadcast.",
        (Tensor("x"), Tensor("indices", INTEGERS)),
        (Parameter("axis", INTEGER, -1, "The axis that the indices pick from."),),
        _take_along_axis_rule,
        cost=costs.picking,
        example={"x": TABLE, "indices": [[1], [0], [1]]},
    ),
    Op(
        "gather_nd",
        "The slices of x at the coordinates along the last axis of index.",
        (Tensor("x"), INDEX),
        (),
        _gather_nd_rule,
        cost=costs.picking,
        example={"x": TABLE, "index": [[2, 1], [0, 0]]},
    ),
    Op(
        "scatter_nd",
        "Zeros of the given shape, with updates added at the coordinates in index.",
        (INDEX, Tensor("updates", _NUMERIC)),
        (Parameter("shape", INTEGER_LIST, None, "The shape of the result.", required=True),),
        _scatter_nd_rule,
        cost=costs.scattering,
        example={"index": [[1], [1]], "updates": [2.0, 3.0], "shape": [3]},
    ),
    Op(
        "scatter_nd_add",
        "x with updates added at the coordinates in index. Duplicates add up.",
        (Tensor("x", _NUMERIC), INDEX, Tensor("updates", _NUMERIC, ScalarRule.FITTED, "x", typed_like="x")),
        (),
        scatter_onto_rule,
        mutates="x",
        row_update=RowUpdate("index", "updates"),
        cost=costs.scattering,
        example={"x": TABLE, "index": [[0], [0]], "updates": [[10.0, 10.0], [1.0, 1.0]]},
    ),
)
