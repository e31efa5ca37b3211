"""Reads the arguments of an op method."""

import inspect
from collections.abc import Mapping
from typing import Any

from opserve_client._errors import InvalidArgumentError
from opserve_client._op_methods import (
    ALIASES,
    INDEX_ARGUMENTS,
    LIST_COERCING_OPS,
    LIST_TYPES,
    REFUSED_KEYWORDS,
    REQUIRED,
    TYPED_LIKE_X,
    OpMethods,
)
from opserve_client._options import Options
from opserve_client._reference import is_tensor
from opserve_client._values import as_dtype, as_indices, as_model_input, as_parameter, as_tensor, is_bare_number
from opserve_client._wire.tensors import BYTES, DATATYPES, Array, DType

_ALL_ALIASES = {"input": ["x"], "other": ["y"], **ALIASES}
_FLOATS = {DATATYPES[name] for name in ("FP16", "BF16", "FP32", "FP64")}
_JSON_TYPES = {DATATYPES[name] for name in ("BOOL", "INT64", "UINT64", "FP64")}
_MAX_JSON_VALUES = 1 << 20


def _is_given(op: str, name: str, value: Any) -> bool:
    """Return whether the caller passed this argument, judging by whether it differs from the method's default."""
    default = inspect.signature(getattr(OpMethods, op)).parameters[name].default
    if value is None:
        return False
    return type(value) is not type(default) or bool(value != default)


def _aliased_argument(op: str, option: str, arguments: Mapping[str, Any]) -> str | None:
    """Return the argument that a keyword is an alias of, or None if it is an ordinary option such as `timeout`."""
    advice = REFUSED_KEYWORDS.get(op, {}).get(option)
    if advice:
        raise TypeError(f"{op}() takes no {option!r}: {advice}")
    for name in _ALL_ALIASES.get(option, ()):
        if name in arguments:
            return name
    if option in _ALL_ALIASES or option not in Options.__annotations__:
        raise TypeError(f"{op}() got an unexpected keyword argument {option!r}")
    return None


def resolve_aliases(
    op: str, tensors: Mapping[str, Any], parameters: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the tensors that were given and the parameters, each under the name that the op declares."""
    given = {**tensors, **parameters}
    renamed = set()
    for option, value in options.items():
        name = _aliased_argument(op, option, given)
        if name is not None:
            if name in renamed or _is_given(op, name, given[name]):
                raise TypeError(f"{op}() got both {name!r} and its alias {option!r}")
            given[name] = value
            renamed.add(name)
    if op == "arange" and given.get("stop", 0) is None:  # As in NumPy, a lone number is the end.
        given["stop"] = given["start"]
        given["start"] = 0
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
    if not isinstance(value, list | tuple):
        return as_tensor(name, value)
    # A list has no datatype of its own, so the argument that it is given for decides.
    if name in INDEX_ARGUMENTS:
        return as_indices(name, value)
    if (op, name) in LIST_TYPES:
        return as_dtype(name, value, DATATYPES[LIST_TYPES[op, name]])
    if name in TYPED_LIKE_X:
        if hasattr(x, "dtype"):
            return as_dtype(name, value, x.dtype)
        if is_tensor(x):  # Only the server knows the type of x, so it converts the list.
            return as_parameter(name, value)
    return as_tensor(name, value)


def _are_compatible(op: str, first: DType, second: DType) -> bool:
    """Return whether the op accepts operands of these two types without a cast."""
    if first == second or BYTES in (first, second):
        return True
    if op.startswith("bitwise_"):
        return False
    # The other ops can mix a float with an integer or a boolean.
    if first in _FLOATS:
        return second.kind in "biu"
    return second in _FLOATS and first.kind in "biu"


def _round_trips_json(array: Array) -> bool:
    """Return whether the server would read `array.tolist()` as exactly this tensor."""
    if array.dtype not in _JSON_TYPES or not 0 < array.size <= _MAX_JSON_VALUES:
        return False
    if array.dtype.kind == "u":  # The server reads integers as INT64 unless one is too large for it.
        return int(array.max()) >= 2**63
    return True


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


def _list_to_coerce(op: str, tensors: Mapping[str, Any]) -> str | None:
    """Return the name of the operand, y or x, that is a list and may take the other operand's type."""
    if op in LIST_COERCING_OPS:
        for name in ("y", "x"):
            if isinstance(tensors.get(name), list | tuple | range):
                return name
    return None


def op_arguments(
    op: str, tensors: Mapping[str, Any], parameters: Mapping[str, Any], options: Options
) -> dict[str, Any]:
    """Convert each argument to a handle, an array or a plain value."""
    list_name = _list_to_coerce(op, tensors)
    arguments: dict[str, Any] = {}
    for name, value in tensors.items():
        if name == list_name:
            arguments[name] = value  # It is converted below, once the other operand's type is known.
        else:
            arguments[name] = _operand(op, name, value, arguments.get("x"))
    if list_name:
        partner = arguments.get("x" if list_name == "y" else "y")
        arguments[list_name] = _coerce_list(op, list_name, tensors[list_name], partner)
    all_parameters = {"backend": options.get("backend"), "if_version": options.get("if_version"), **parameters}
    for name, value in all_parameters.items():
        if value is not None:
            arguments[name] = value if is_tensor(value) else as_parameter(name, value)
    return arguments


def model_arguments(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if is_tensor(value) else as_model_input(name, value) for name, value in inputs.items()}
