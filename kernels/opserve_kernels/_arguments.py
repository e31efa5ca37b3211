"""Turns a caller's arguments into the tensors and parameters that an op declares."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

import numpy as np

from opserve_kernels._catalogue.axes import mixed_type
from opserve_kernels._catalogue.declaration import Op, ScalarRule, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.numbers import Number, list_as_tensor, number_as_tensor, with_exact_integers
from opserve_kernels._catalogue.parameters import MAX_RANK, NUMBER
from opserve_kernels._datatypes import BYTES, INEXACT, INT64, NAMES, Array, DType, names_of
from opserve_kernels._errors import DatatypeError, InvalidArgumentError, show, suggest
from opserve_kernels._placement import DeviceTensor

T = TypeVar("T")
_UNTYPED = frozenset({bool, int, float, str, dict, list, tuple})


def with_declared_names(op: Op, arguments: dict[str, T]) -> dict[str, T]:
    """Return the arguments under the names that the op declares, in place of NumPy's and PyTorch's."""
    if op.spellings.keys().isdisjoint(arguments):
        return arguments
    given: dict[str, str] = {}
    for name in arguments:
        declared = op.spellings.get(name, name)
        earlier = given.setdefault(declared, name)
        if earlier != name:
            raise InvalidArgumentError(f"{earlier} and {name} are the same argument of {op.name}; give one of them")
    return {declared: arguments[name] for declared, name in given.items()}


def check_names(op: Op, arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in op.argument_names:
            if name in op.false_friends:
                raise InvalidArgumentError(f"{op.name} has no argument {name!r}: {op.false_friends[name]}")
            known = ", ".join(op.argument_names)
            raise InvalidArgumentError(
                f"{op.name} has no argument {show(name)} (it takes {known}){suggest(name, op.argument_names)}"
            )


def check_given(op: Op, arguments: Mapping[str, Any], pending: Container[str]) -> None:
    """Run the checks that do not need the values of the `pending` arguments, which may be a `TensorSpec` or None."""
    check_names(op, arguments)
    for tensor in op.tensors:
        value = arguments.get(tensor.name)
        if isinstance(value, TensorSpec | np.ndarray):
            _checked(op, tensor, value)
        elif value is None and not tensor.optional and tensor.name not in pending:
            raise InvalidArgumentError(f"{op.name} needs the tensor {tensor.name!r}")
        elif isinstance(value, str | dict):
            _number(tensor, value)
    read_parameters(op, arguments, pending)


def read_parameters(op: Op, arguments: Mapping[str, Any], pending: Container[str] = ()) -> dict[str, Any]:
    parameters = {}
    for parameter in op.parameters:
        if parameter.name in pending:
            continue
        value = arguments.get(parameter.name)
        if value is None and parameter.required:
            raise InvalidArgumentError(f"{op.name} needs the argument {parameter.name!r}")
        parameters[parameter.name] = parameter.default if value is None else parameter.read(value)
    return parameters


def read_tensors(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return each tensor argument as an aligned, C-ordered array in native byte order. A `TensorSpec` is kept as is."""
    typed: dict[str, Any] = {}
    untyped = []
    for tensor in op.tensors:
        value = arguments.get(tensor.name)
        if value is None:
            if not tensor.optional:
                raise InvalidArgumentError(f"{op.name} needs the tensor {tensor.name!r}")
            continue
        if type(value) is TensorSpec or type(value) is DeviceTensor:
            typed[tensor.name] = _checked(op, tensor, value)
            continue
        text = _as_text(tensor.name, value) if BYTES in tensor.datatypes else None
        if text is not None:
            typed[tensor.name] = _checked(op, tensor, text)
        elif type(value) in _UNTYPED:
            untyped.append(tensor)
        else:
            typed[tensor.name] = _checked_numbers(op, tensor, _as_array(tensor.name, value))
    # Lists are converted first, because a bare number's type may depend on a list's type.
    for tensor in untyped:
        values = arguments[tensor.name]
        if isinstance(values, list | tuple):
            typed[tensor.name] = _checked_numbers(op, tensor, _from_list(tensor, values, typed))
    numbers = {}
    for tensor in untyped:
        if tensor.name not in typed:
            number = _from_number(tensor, arguments[tensor.name], _type_of(tensor.partner, typed))
            numbers[tensor.name] = _checked(op, tensor, number)
    return typed | numbers


def _type_of(name: str | None, typed: Mapping[str, Array]) -> DType | None:
    return typed[name].dtype if name is not None and name in typed else None


def _is_plain(array: Array) -> bool:
    """Return whether kernels can read the array without a copy."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def _as_array(name: str, value: Any) -> Array:
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is not a tensor: {error}") from None
    if _is_plain(array):
        return array
    native_dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, native_dtype, ["C", "A"])


def _is_string_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "SU"


def _as_text(name: str, value: Any) -> Array | None:
    """Return bytes, a list of strings or an array of them as a BYTES tensor, and None for anything else."""
    first = value
    if isinstance(value, np.ndarray) and value.dtype == BYTES:
        first = next(value.flat, b"")
        if isinstance(first, bytes):  # Only the first is checked, so that a large table of labels stays cheap.
            return _as_array(name, value)
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(value, str) or not (isinstance(first, bytes | str) or _is_string_array(first)):
        return None
    items = np.array(value, BYTES)  # Strings of a fixed width would lose their trailing zero bytes.
    try:
        encoded = (item if isinstance(item, bytes) else item.encode() for item in items.flat)
        return np.fromiter(encoded, BYTES, items.size).reshape(items.shape)
    except (AttributeError, UnicodeEncodeError):
        raise InvalidArgumentError(f"{name} mixes text with other values: {show(value)}") from None


def _from_list(tensor: Tensor, values: object, typed: Mapping[str, Array]) -> Array:
    array = _as_array(tensor.name, values)
    if tensor.is_index and not array.size:
        return array.astype(INT64)
    required = _type_of(tensor.typed_like, typed)
    if required is not None:
        return list_as_tensor(tensor.name, values, required)
    if tensor.list_type is not None:
        return list_as_tensor(tensor.name, values, tensor.list_type)
    # A list keeps its own type if the op accepts that type together with the other operand's.
    partner = _type_of(tensor.partner, typed) if tensor.scalar_rule is ScalarRule.FITTED else None
    if partner not in INEXACT:
        array = with_exact_integers(tensor.name, values, array)
    if partner is not None and (array.dtype not in tensor.datatypes or mixed_type(array.dtype, partner) is None):
        return list_as_tensor(tensor.name, values, partner)
    return array


def _number(tensor: Tensor, value: Any) -> Number:
    try:
        number: Number = NUMBER.read(value)
    except (ValueError, TypeError):
        raise InvalidArgumentError(f"{tensor.name} must be a tensor or a number, not {show(value)}") from None
    return number


def _from_number(tensor: Tensor, value: Any, partner: DType | None) -> Array:
    return number_as_tensor(tensor.name, _number(tensor, value), tensor.scalar_rule, partner)


def _checked_numbers(op: Op, tensor: Tensor, array: Array) -> TensorOrSpec | DeviceTensor:
    """Check a tensor that did not start as text. NumPy holds odd values as objects, which must not pass for BYTES."""
    if BYTES in tensor.datatypes and array.dtype.kind in "OSU":
        raise InvalidArgumentError(f"{tensor.name} holds values that are neither all numbers nor all text")
    return _checked(op, tensor, array)


def _checked(op: Op, tensor: Tensor, array: TensorOrSpec | DeviceTensor) -> TensorOrSpec | DeviceTensor:
    if array.dtype not in tensor.datatypes:
        found = NAMES.get(array.dtype, "BYTES" if array.dtype.kind in "OSU" else str(array.dtype))
        allowed = ", ".join(names_of(tensor.datatypes))
        raise DatatypeError(f"{op.name} does not take {found} for {tensor.name}; it takes {allowed}")
    if len(array.shape) > MAX_RANK:
        raise InvalidArgumentError(f"{tensor.name} has rank {len(array.shape)}; the limit is {MAX_RANK}")
    return array
