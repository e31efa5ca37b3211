"""Reads the arguments of an op method."""

from collections.abc import Mapping
from typing import Any

from opserve_client._op_methods import INDEX_ARGUMENTS, TYPED_LIKE_X
from opserve_client._options import Options
from opserve_client._reference import is_tensor
from opserve_client._values import as_indices, as_parameter, as_tensor, in_type, is_bare_number

_ALIASES = {"input": "x", "other": "y"}


def with_aliases(op: str, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that were given, under their own names."""
    tensors = dict(tensors)
    for option, value in options.items():
        if option not in Options.__annotations__ or (option in _ALIASES and _ALIASES[option] not in tensors):
            raise TypeError(f"{op}() got an unexpected keyword argument {option!r}")
        if option in _ALIASES:
            if tensors[_ALIASES[option]] is not None:
                raise TypeError(f"{op}() got both {_ALIASES[option]!r} and its alias {option!r}")
            tensors[_ALIASES[option]] = value
    return {name: value for name, value in tensors.items() if value is not None}


def _operand(name: str, value: Any, x: Any) -> Any:
    if is_tensor(value):
        return value
    if is_bare_number(value):
        return as_parameter(name, value)
    if isinstance(value, list | tuple) and name in INDEX_ARGUMENTS:
        return as_indices(name, value)
    if isinstance(value, list | tuple) and name in TYPED_LIKE_X:
        if hasattr(x, "dtype"):
            return in_type(name, value, x.dtype)
        if is_tensor(x):  # Only the server will know its type.
            return as_parameter(name, value)
    return as_tensor(name, value)


def op_arguments(tensors: Mapping[str, Any], parameters: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Each argument as a handle, an array or a plain value."""
    arguments: dict[str, Any] = {}
    for name, value in tensors.items():
        arguments[name] = _operand(name, value, arguments.get("x"))
    for name, value in {
        "backend": options.get("backend"),
        "if_version": options.get("if_version"),
        **parameters,
    }.items():
        if value is not None:
            arguments[name] = value if is_tensor(value) else as_parameter(name, value)
    return arguments


def model_arguments(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if is_tensor(value) else as_tensor(name, value) for name, value in inputs.items()}
