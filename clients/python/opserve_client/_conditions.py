"""Refuses `t.where(condition, other)`, which means something else in PyTorch and pandas."""

from collections.abc import Mapping
from typing import Any

from opserve_client._handle_methods import PREDICATES
from opserve_client._reference import Node, is_tensor
from opserve_client._wire.tensors import DATATYPES

_KEEP_BOOL: tuple[str, ...] = (
    "bitwise_",
    "concat",
    "gather",
    "max",
    "min",
    "reshape",
    "transpose",
    "unsqueeze",
    "where",
)
_KEEP_BOOL += ("pad", "slice", "squeeze", "take_along_axis")


def is_bool(value: Any) -> bool:
    """Return whether an argument is known to be a BOOL tensor."""
    while is_tensor(value) and isinstance(node := value._source, Node):
        op = node.action.get("op", "")
        if not op.startswith(_KEEP_BOOL):
            return op in PREDICATES or str(node.args.get("datatype")).upper() == "BOOL"
        value = node.args["y"] if is_tensor(node.args.get("y")) else node.args.get("x")
    return hasattr(value, "dtype") and value.dtype == DATATYPES["BOOL"]


def check_where(arguments: Mapping[str, Any]) -> None:
    if is_bool(arguments.get("x")) and not is_bool(arguments["condition"]):
        raise TypeError(
            "t.where(mask, other) takes t as the condition, and picks from mask;"
            " to keep t where mask holds, write mask.where(t, other) or client.where(mask, t, other);"
            " if t is meant as the condition, write t.astype(bool).where(x, y)"
        )
