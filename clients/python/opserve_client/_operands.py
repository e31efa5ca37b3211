"""Reads the arguments of an op method."""

import inspect
from collections.abc import Mapping
from typing import Any

from opserve_client._errors import InvalidArgumentError
from opserve_client._op_methods import (
    FALSE_FRIENDS,
    FITTING_OPS,
    INDEX_ARGUMENTS,
    LIST_TYPES,
    REQUIRED,
    SPELLINGS,
    TYPED_LIKE_X,
    OpMethods,
)
from opserve_client._options import Options
from opserve_client._reference import is_tensor
from opserve_client._values import as_dtype, as_indices, as_model_input, as_parameter, as_tensor, is_bare_number
from opserve_client._wire.tensors import BYTES, DATATYPES, Array, DType

_ALIASES = {"input": ["x"], "other": ["y"], **SPELLINGS}
_FLOATS = {DATATYPES[name] for name in ("FP16", "BF16", "FP32", "FP64")}
_JSON_TYPES = {DATATYPES[name] for name in ("BOOL", "INT64", "UINT64", "FP64")}
_MAX_JSON_VALUES = 1 << 20


def _is_given(op: str, name: str, value: Any) -> bool:
    default = inspect.signature(getattr(OpMethods, op)).parameters[name].default
    return value is not None and (type(value) is not type(default) or value != default)


def resolve_aliases(
    op: str, tensors: Mapping[str, Any], parameters: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tensors that were given and the parameters, each under the name that the op declares."""
    given, renamed = {**tensors, **parameters}, set()
    for option, value in options.items():
        if advice := FALSE_FRIENDS.get(op, {}).get(option):
            raise TypeError(f"{op}() takes no {option!r}: {advice}")
        name = next((name for name in _ALIASES.get(option, ()) if name in given), None)
        if name is None and (option in _ALIASES or option not in Options.__annotations__):
            raise TypeError(f"{op}() got an unexpected keyword argument {option!r}")
        if name is not None:
            if name in renamed or _is_given(op, name, given[name]):
                raise TypeError(f"{op}() got both {name!r} and its alias {option!r}")
            given[name] = value
            renamed.add(name)
    if op == "arange" and given.get("stop", 0) is None:  # As in NumPy, a lone number is the end.
        given["start"], given["stop"] = 0, given["start"]
    for name in REQUIRED.get(op, ()):
        if name in given and given[name] is None:
            raise TypeError(f"{op}() needs the argument {name!r}")
    present = {name: given[name] for name in tensors if given[name] is not None}
    return present, {name: given[name] for name in parameters}


def _operand(op: str, name: str, value: Any, x: Any) -> Any:
    if is_tensor(value):
        return value
    if is_bare_number(value):
        return as_parameter(name, value)
    if isinstance(value, list | tuple) and name in INDEX_ARGUMENTS:
        return as_indices(name, value)
    if isinstance(value, list | tuple) and (op, name) in LIST_TYPES:
        return as_dtype(name, value, DATATYPES[LIST_TYPES[op, name]])
    if isinstance(value, list | tuple) and name in TYPED_LIKE_X:
        if hasattr(x, "dtype"):
            return as_dtype(name, value, x.dtype)
        if is_tensor(x):  # Only the server knows the type of x, so it converts the list.
            return as_parameter(name, value)
    return as_tensor(name, value)


def _are_compatible(op: str, first: DType, second: DType) -> bool:
    """Return whether the op accepts operands of these two types without a cast."""
    if first == second or BYTES in (first, second):
        return True
    return not op.startswith("bitwise_") and any(
        one in _FLOATS and other.kind in "biu" for one, other in ((first, second), (second, first))
    )


def _round_trips_json(array: Array) -> bool:
    """Return whether the server would read `array.tolist()` as exactly this tensor."""
    if array.dtype not in _JSON_TYPES or not 0 < array.size <= _MAX_JSON_VALUES:
        return False
    return array.dtype.kind != "u" or int(array.max()) >= 2**63


def _coerce_list(op: str, name: str, values: Any, partner: Any) -> Any:
    """Convert a list operand. It takes the type of `partner` if the op would refuse the list's own type."""
    dtype = getattr(partner, "dtype", None)
    try:
        array = as_tensor(name, values)
    except InvalidArgumentError:
        if dtype is None:
            raise
        return as_dtype(name, values, dtype)  # A float type accepts integers too large for any integer type.
    if dtype is not None and _are_compatible(op, array.dtype, dtype):
        return array
    # Only the server knows an expression's type, and a resident tensor's may have changed.
    if is_tensor(partner) and (dtype is None or partner._is_resident) and _round_trips_json(array):
        return array.tolist()
    return array if dtype is None else as_dtype(name, values, dtype)


def op_arguments(
    op: str, tensors: Mapping[str, Any], parameters: Mapping[str, Any], options: Options
) -> dict[str, Any]:
    """Convert each argument to a handle, an array or a plain value."""
    listed = None
    if op in FITTING_OPS:
        listed = next((name for name in ("y", "x") if isinstance(tensors.get(name), list | tuple | range)), None)
    arguments: dict[str, Any] = {}
    for name, value in tensors.items():
        arguments[name] = value if name == listed else _operand(op, name, value, arguments.get("x"))
    if listed:
        arguments[listed] = _coerce_list(op, listed, tensors[listed], arguments.get("x" if listed == "y" else "y"))
    for name, value in {
        "backend": options.get("backend"),
        "if_version": options.get("if_version"),
        **parameters,
    }.items():
        if value is not None:
            arguments[name] = value if is_tensor(value) else as_parameter(name, value)
    return arguments


def model_arguments(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if is_tensor(value) else as_model_input(name, value) for name, value in inputs.items()}
