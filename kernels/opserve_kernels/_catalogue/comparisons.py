"""Comparison, logical and bitwise ops."""

import math

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.axes import broadcast, require_one_datatype
from opserve_kernels._catalogue.declaration import Op, Plan, ScalarRule, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import BOOLEAN, FLOAT, Parameter
from opserve_kernels._datatypes import BOOL, INTEGERS
from opserve_kernels._errors import InvalidArgumentError

_VERDICT = TensorSpec(BOOL, ())


def _predicate_rule(x: TensorOrSpec, y: TensorOrSpec) -> Plan:
    return Plan(TensorSpec(BOOL, broadcast(x.shape, y.shape)))


def _equal_all_rule(x: TensorOrSpec, y: TensorOrSpec) -> Plan:
    if x.shape != y.shape:
        return Plan(_VERDICT, constant=False)
    return Plan(_VERDICT, constant=True if 0 in x.shape else None)


def _isclose_rule(x: TensorOrSpec, y: TensorOrSpec, rtol: float, atol: float, equal_nan: bool) -> Plan:
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not 0 <= tolerance < math.inf:
            raise InvalidArgumentError(f"{name} must be finite and not negative, but is {tolerance}")
    return Plan(TensorSpec(BOOL, broadcast(x.shape, y.shape)), {"rtol": rtol, "atol": atol, "equal_nan": equal_nan})


def _allclose_rule(x: TensorOrSpec, y: TensorOrSpec, rtol: float, atol: float, equal_nan: bool) -> Plan:
    pairs = _isclose_rule(x, y, rtol, atol, equal_nan)
    return Plan(_VERDICT, pairs.settings, constant=True if 0 in pairs.out.shape else None, intermediate=pairs.out)


def _bitwise_rule(x: TensorOrSpec, y: TensorOrSpec) -> Plan:
    require_one_datatype(x=x, y=y)
    return Plan(TensorSpec(x.dtype, broadcast(x.shape, y.shape)))


_BITS = INTEGERS | {BOOL}
_COMPARED = (
    Tensor("x", scalar_rule=ScalarRule.COMPARED, partner="y"),
    Tensor("y", scalar_rule=ScalarRule.COMPARED, partner="x"),
)
_FITTED = (Tensor("x", _BITS, ScalarRule.FITTED, "y"), Tensor("y", _BITS, ScalarRule.FITTED, "x"))
_TOLERANCES = (
    Parameter("rtol", FLOAT, 1e-5, "The relative tolerance, as a share of the magnitude of `y`."),
    Parameter("atol", FLOAT, 1e-8, "The absolute tolerance."),
    Parameter("equal_nan", BOOLEAN, False, "Count two NaNs as close."),
)
_NUMBERS = {"x": [1.0, 2.0, 3.0], "y": [1.0, 0.0, 4.0]}
_TRUTHS = {"x": [True, True, False], "y": [True, False, False]}


def _comparison(name: str, symbol: str, *aliases: str) -> Op:
    doc = f"Whether x {symbol} y, by exact value."
    return Op(name, doc, _COMPARED, (), _predicate_rule, aliases, mutates="x", example=_NUMBERS)


def _logical(name: str, which: str) -> Op:
    doc = f"Whether {which} nonzero."
    return Op(f"logical_{name}", doc, _COMPARED, (), _predicate_rule, mutates="x", example=_TRUTHS)


def _bitwise(name: str) -> Op:
    doc = f"The bitwise {name.upper()} of two tensors of one type."
    return Op(f"bitwise_{name}", doc, _FITTED, (), _bitwise_rule, mutates="x", example={"x": [12, 5], "y": [10, 3]})


OPS = (
    _comparison("equal", "=="),
    _comparison("not_equal", "!="),
    _comparison("less_than", "<", "less"),
    _comparison("less_equal", "<="),
    _comparison("greater_than", ">"),
    _comparison("greater_equal", ">="),
    Op(
        "equal_all",
        "Whether the shapes are identical and every pair is equal.",
        _COMPARED,
        (),
        _equal_all_rule,
        example=_NUMBERS,
    ),
    Op(
        "isclose",
        "Whether x is within atol + rtol * abs(y) of y.",
        _COMPARED,
        _TOLERANCES,
        _isclose_rule,
        example=_NUMBERS,
    ),
    Op("allclose", "Whether `isclose` holds for every pair.", _COMPARED, _TOLERANCES, _allclose_rule, example=_NUMBERS),
    _logical("and", "both x and y are"),
    _logical("or", "x or y is"),
    _logical("xor", "exactly one of x and y is"),
    Op(
        "logical_not",
        "Whether x is zero.",
        (Tensor("x"),),
        (),
        lambda x: Plan(TensorSpec(BOOL, x.shape)),
        mutates="x",
        example={"x": [True, False]},
    ),
    _bitwise("and"),
    _bitwise("or"),
    _bitwise("xor"),
    Op(
        "bitwise_not",
        "Every bit of x inverted.",
        (Tensor("x", _BITS),),
        (),
        lambda x: Plan(TensorSpec(x.dtype, x.shape)),
        ("bitwise_invert",),
        mutates="x",
        example={"x": [0, 5]},
    ),
    Op(
        "is_empty",
        "Whether x has no elements.",
        (Tensor("x"),),
        (),
        lambda x: Plan(_VERDICT),
        cost=costs.picking,
        example={"x": [1.0]},
    ),
)
