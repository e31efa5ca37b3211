"""Arithmetic ops, which prepare a model's output for a core op."""

from dataclasses import replace
from functools import partial

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.axes import broadcast, mixed_type, normal_axis, result_type
from opserve_kernels._catalogue.declaration import (
    Nonzero,
    NotNegative,
    Op,
    Plan,
    ScalarRule,
    Tensor,
    TensorOrSpec,
    TensorSpec,
    ValueRule,
)
from opserve_kernels._catalogue.parameters import BOOLEAN, INTEGER, Parameter
from opserve_kernels._datatypes import (
    BOOL,
    EVERY,
    FLOATS,
    INTEGERS,
    NAMES,
    ORDERED,
    DType,
    component,
)
from opserve_kernels._errors import DatatypeError, InvalidArgumentError
from opserve_kernels._layout import around


def _float_type(name: str, x: TensorOrSpec, y: TensorOrSpec) -> DType:
    dtype = result_type(x, y)
    if dtype not in FLOATS:
        raise DatatypeError(f"{name} takes floats, not {NAMES[dtype]}; cast x or y first")
    return dtype


_INTEGER_RULES: dict[str, ValueRule] = {
    "remainder": Nonzero("y"),
    "floor_divide": Nonzero("y"),
    "pow": NotNegative("y"),
}


def _arithmetic_rule(name: str, x: TensorOrSpec, y: TensorOrSpec) -> Plan:
    dtype = _float_type(name, x, y) if name == "divide" else result_type(x, y)
    if name == "subtract" and dtype == BOOL:
        raise DatatypeError("subtract does not take two BOOL tensors; cast them, or use logical_xor")
    if name in _INTEGER_RULES and dtype == BOOL:
        raise DatatypeError(f"{name} does not take two BOOL tensors; cast them first")
    rules = (_INTEGER_RULES[name],) if name in _INTEGER_RULES and dtype in INTEGERS else ()
    return Plan(TensorSpec(dtype, broadcast(x.shape, y.shape)), bounds=rules)


def _clip_rule(x: TensorOrSpec, **limits: TensorOrSpec) -> Plan:
    out = TensorSpec(x.dtype, x.shape)
    for name, limit in limits.items():
        dtype = mixed_type(out.dtype, limit.dtype)
        if dtype is None:
            raise DatatypeError(f"x is {NAMES[x.dtype]} and {name} is {NAMES[limit.dtype]}; cast one of them first")
        out = TensorSpec(dtype, broadcast(out.shape, limit.shape))
    return Plan(out)


def _unary_rule(x: TensorOrSpec) -> Plan:
    return Plan(TensorSpec(component(x.dtype), x.shape))


def _where_rule(condition: TensorOrSpec, x: TensorOrSpec, y: TensorOrSpec) -> Plan:
    return Plan(TensorSpec(result_type(x, y), broadcast(condition.shape, broadcast(x.shape, y.shape))))


def _matmul_rule(x: TensorOrSpec, y: TensorOrSpec, transpose_y: bool) -> Plan:
    dtype = _float_type("matmul", x, y)
    if not x.shape or not y.shape:
        raise InvalidArgumentError("x and y must have rank 1 or more, not 0")
    transpose_y = transpose_y and len(y.shape) > 1
    depth, *columns = y.shape[:-3:-1] if transpose_y else y.shape[-2:]
    if x.shape[-1] != depth:
        note = ", transposed," if transpose_y else ""
        raise InvalidArgumentError(
            f"x {list(x.shape)} has {x.shape[-1]} columns, but y {list(y.shape)}{note} has {depth} rows"
        )
    shape = (*broadcast(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *columns)
    return Plan(TensorSpec(dtype, shape), {"transpose_y": transpose_y}, constant=None if depth else 0)


def _along_axis_rule(x: TensorOrSpec, axis: int) -> Plan:
    layout = around(x.shape or (1,), normal_axis("axis", axis, x.shape))
    return Plan(TensorSpec(x.dtype, x.shape), {"layout": layout})


def operands(datatypes: frozenset[DType] = EVERY) -> tuple[Tensor, Tensor]:
    return Tensor("x", datatypes, ScalarRule.FITTED, "y"), Tensor("y", datatypes, ScalarRule.FITTED, "x")


def _arithmetic(name: str, doc: str, datatypes: frozenset[DType] = EVERY) -> Op:
    example = {"x": [1.0, 6.0], "y": [2.0, 3.0]}
    return Op(name, doc, operands(datatypes), (), partial(_arithmetic_rule, name), example=example)


def _unary(name: str, doc: str, datatypes: frozenset[DType] = FLOATS) -> Op:
    return Op(name, doc, (Tensor("x", datatypes),), (), _unary_rule, example={"x": [0.5, 2.0]})


def _limit(name: str) -> Tensor:
    return Tensor(name, ORDERED, ScalarRule.FITTED, "x", typed_like="x", optional=True)


def _slow(name: str, doc: str) -> Op:
    """Declare arithmetic that processors have no vector instructions for."""
    return replace(_arithmetic(name, doc, ORDERED), cost=costs.slow_elements)


def _along_axis(name: str, doc: str) -> Op:
    axis = Parameter("axis", INTEGER, -1, "The axis to work along.")
    return Op(name, doc, (Tensor("x", FLOATS),), (axis,), _along_axis_rule, example={"x": [3.0, 4.0]})


OPS = (
    _arithmetic("add", "x + y."),
    _arithmetic("subtract", "x - y."),
    _arithmetic("multiply", "x * y."),
    _arithmetic("divide", "x / y. At least one must be a float.", ORDERED),
    _slow("floor_divide", "x / y, rounded down. Dividing an integer by zero is an error."),
    _slow("remainder", "What `floor_divide` leaves over, with the sign of y."),
    _slow("pow", "x to the power y. Integers are exact and wrap, and have no negative power."),
    _arithmetic("maximum", "The larger of x and y; NaN if either is.", ORDERED),
    _arithmetic("minimum", "The smaller of x and y; NaN if either is.", ORDERED),
    Op(
        "clip",
        "x, raised to min and then lowered to max.",
        (Tensor("x", ORDERED), _limit("min"), _limit("max")),
        (),
        _clip_rule,
        example={"x": [-1.0, 0.5, 2.0], "min": [0.0], "max": [1.0]},
    ),
    Op(
        "where",
        "x where the condition is nonzero, and y elsewhere.",
        (Tensor("condition"), *operands()),
        (),
        _where_rule,
        example={"condition": [True, False], "x": [1.0, 2.0], "y": [3.0, 4.0]},
    ),
    Op(
        "matmul",
        "The matrix product, as in NumPy. At least one of x and y must be a float.",
        operands(ORDERED),
        (Parameter("transpose_y", BOOLEAN, False, "Swap the last two axes of y first."),),
        _matmul_rule,
        cost=costs.matrix_product,
        example={"x": [[1.0, 2.0]], "y": [[3.0], [4.0]]},
    ),
    _unary("abs", "The magnitude of x. That of a complex number is real.", EVERY),
    _unary("round", "The nearest whole number. A tie goes to the even one.", INTEGERS | FLOATS),
    _unary("sqrt", "The square root."),
    _unary("exp", "e to the power x, within 4 units in the last place."),
    _unary("log", "The natural logarithm, within 4 units in the last place."),
    _unary("sigmoid", "1 / (1 + exp(-x))."),
    _along_axis("softmax", "exp(x), scaled to sum to 1 along an axis."),
    _along_axis("log_softmax", "The logarithm of `softmax`. Nothing overflows, and -inf stays -inf."),
    _along_axis("normalize", "x scaled to an L2 norm of 1 along an axis. A zero vector stays zero."),
)
