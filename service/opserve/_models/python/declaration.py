"""`@opserve.model`, and the check of what such a function returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opserve._models.signature import Port
from opserve_client._wire.messages import datatype_named
from opserve_client._wire.tensors import BYTES, NAMES, canonical
from opserve_kernels._api import INEXACT, Array, DType

F = TypeVar("F", bound=Callable[..., Any])
Signature: TypeAlias = Mapping[str, tuple[str, Sequence[int]]]
DECLARATION = "__opserve_model__"
_CLIENT = "client"


class Declaration(NamedTuple):
    function: Callable[..., Any]
    inputs: list[Port]
    outputs: list[Port]
    takes_client: bool


def _port(name: str, declared: Any, is_optional: bool = False) -> Port:
    match declared:
        case (str(datatype), [*sizes]) if all(type(size) is int and size >= -1 for size in sizes):
            return Port(
                name, datatype_named(datatype), tuple(None if size < 0 else size for size in sizes), is_optional
            )
    raise TypeError(f'{name} must be declared as ("FP32", [-1, 3]) is, with -1 for any size, not {declared!r}')


def model(*, inputs: Signature, outputs: Signature) -> Callable[[F], F]:
    """Declare the function of a model.py. Each input and output has a datatype and a shape, with -1 for any size.

    The function takes the inputs by name, as read-only arrays. One with a default is optional. It may also take
    `client`, which calls the same server. It returns a dict of the outputs.
    """

    def declare(function: F) -> F:
        if inspect.iscoroutinefunction(function):
            raise TypeError("a model runs on a thread, so it must not be async")
        if _CLIENT in inputs or not outputs:
            raise TypeError(f"a model needs an output, and no input may be named {_CLIENT}")
        signature = inspect.signature(function)
        defaults = {name for name, each in signature.parameters.items() if each.default is not each.empty}
        takes_client = _CLIENT in signature.parameters
        try:
            signature.bind(**dict.fromkeys([*inputs, _CLIENT] if takes_client else inputs))
        except TypeError as error:
            raise TypeError(f"the function's arguments are not the declared inputs: {error}") from None
        input_ports = [_port(name, each, name in defaults) for name, each in inputs.items()]
        output_ports = [_port(name, each) for name, each in outputs.items()]
        setattr(function, DECLARATION, Declaration(function, input_ports, output_ports, takes_client))
        return function

    return declare


def _converted(value: Any, dtype: DType) -> Array:
    """Return a new array of `dtype`, since the function may change its own later. Only a float may be rounded."""
    if dtype == BYTES:
        return canonical(np.array(value, BYTES))
    given = np.asarray(value)
    if given.dtype not in NAMES or given.dtype == BYTES or (given.dtype.kind == "c" and dtype.kind != "c"):
        raise ValueError
    with np.errstate(over="raise", invalid="raise"):
        converted = given.astype(dtype, order="C")
    if dtype not in INEXACT and given.dtype != dtype and not np.array_equal(converted, given):
        raise ValueError
    return canonical(converted)


def checked_outputs(returned: Any, ports: Sequence[Port]) -> dict[str, Array]:
    """Raise a ValueError that says what is wrong. It quotes no value, which may be another caller's."""
    names = [port.name for port in ports]
    if not isinstance(returned, Mapping):
        raise ValueError(f"a {type(returned).__name__}, in place of a dict of {', '.join(names)}")
    if set(returned) != set(names):
        missing = [name for name in names if name not in returned]
        raise ValueError(f"no {missing[0]!r}" if missing else f"more outputs than {', '.join(names)}")
    outputs = {}
    for port in ports:
        try:
            tensor = _converted(returned[port.name], port.dtype)
        except (TypeError, ValueError, ArithmeticError, RuntimeError):
            raise ValueError(f"values for {port.name!r} that are not {NAMES[port.dtype]}") from None
        if not port.accepts(tensor):
            raise ValueError(f"{port.name!r} with the shape {list(tensor.shape)}, in place of {port.shown_shape}")
        outputs[port.name] = tensor
    return outputs
