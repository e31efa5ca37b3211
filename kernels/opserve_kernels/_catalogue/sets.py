"""Ops that look values up among others."""

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, Plan, ScalarRule, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import Parameter, word_among
from opserve_kernels._datatypes import BOOL, INT64, ORDERED
from opserve_kernels._errors import InvalidArgumentError


def _searchsorted_rule(x: TensorOrSpec, y: TensorOrSpec, side: str) -> Plan:
    if len(x.shape) != 1:
        raise InvalidArgumentError(f"x must have rank 1, not shape {list(x.shape)}")
    return Plan(TensorSpec(INT64, y.shape), {"side": side})


def _unique_rule(x: TensorOrSpec) -> Plan:
    inverse = TensorSpec(INT64, x.shape)
    counts = TensorSpec(INT64, (UNKNOWN,))
    return Plan(TensorSpec(x.dtype, (UNKNOWN,)), extra_outputs=(inverse, counts))


_PAIR = (Tensor("x", ORDERED, ScalarRule.COMPARED, "y"), Tensor("y", ORDERED, ScalarRule.COMPARED, "x"))

OPS = (
    Op(
        "isin",
        "Whether each x is among the values of y, by exact value. NaN never is.",
        _PAIR,
        (),
        lambda x, y: Plan(TensorSpec(BOOL, x.shape)),
        cost=costs.sorting,
        example={"x": [1, 2, 3], "y": [3, 1]},
    ),
    Op(
        "searchsorted",
        "Where each y would go in x, by exact value. x must be sorted, with any NaN last; that is not checked.",
        _PAIR,
        (Parameter("side", word_among("left", "right"), "left", "The side of its equals that a value goes to."),),
        _searchsorted_rule,
        cost=costs.binary_search,
        example={"x": [1.0, 3.0, 5.0], "y": [3.0, 6.0]},
    ),
    Op(
        "unique",
        "The distinct `values`, sorted, with each element's place among them as `inverse`, and their `counts`.",
        (Tensor("x", ORDERED),),
        (),
        _unique_rule,
        outputs=("values", "inverse", "counts"),
        cost=costs.sorting,
        example={"x": [7, 3, 7]},
    ),
)
