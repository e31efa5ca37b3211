"""Refuses `t.where(condition, other)`, which means something else in PyTorch and pandas."""

from collections.abc import Mapping
from typing import Any

from opserve_client._handle_methods import PREDICATES
from opserve_client._reference import Node, is_tensor
from opserve_client._wire.tensors import DATATYPES

# An op whose name starts with one of these returns BOOL when its operands are BOOL.
_BOOL_PRESERVING_PREFIXES = (
    "bitwise_",
    "concat",
    "gather",
    "max",
    "min",
    "pad",
    "reshape",
    "slice",
    "squeeze",
    "take_along_axis",
    "transpose",
    "unsqueeze",
    "where",
)


def is_bool(value: Any) -> bool:
    """Return whether an argument is known to be a BOOL tensor, without asking the server."""
    while is_tensor(value) and isinstance(value._source, Node):
        node = value._source
        op = node.action.get("op", "")
        if not op.startswith(_BOOL_PRESERVING_PREFIXES):
            return op in PREDICATES or str(node.args.get("datatype")).upper() == "BOOL"
        # This op keeps its operand's type, so the operand decides.
        value = node.args.get("y")
        if not is_tensor(value):
            value = node.args.get("x")
    return hasattr(value, "dtype") and value.dtype == DATATYPES["BOOL"]


def check_where(arguments: Mapping[str, Any]) -> None:
    if is_bool(arguments.get("x")) and not is_bool(arguments["condition"]):
        raise TypeError(
            "t.where(mask, other) takes t as the condition, and picks from mask;"
            " to keep t where mask holds, write mask.where(t, other) or client.where(mask, t, other);"
            " if t is meant as the condition, write t.astype(bool).where(x, y)"
        )
