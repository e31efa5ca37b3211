"""Turns callers' Python values into tensors and parameters."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opserve_client._columnar import from_column, is_columnar
from opserve_client._errors import InvalidArgumentError
from opserve_client._torch import from_torch, is_torch
from opserve_client._wire.json_data import json_number
from opserve_client._wire.tensors import BYTES, DATATYPES, NAMES, Array, DType, canonical, show

TensorLike: TypeAlias = npt.ArrayLike | Any  # Objects that support DLPack have no common type.


class Untyped(np.ndarray[Any, Any]):
    """Numbers that were given as a plain list. The server converts them to the datatype of the model's input."""


def is_bare_number(value: object) -> bool:
    return isinstance(value, bool | int | float) and not isinstance(value, np.generic)


def _without_torch(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_torch, value))
    return from_torch(value) if is_torch(value) else value


def as_array(name: str, value: Any) -> Array:
    """Convert `value` to a NumPy array, sharing its memory if possible."""
    if type(value) is np.ndarray:
        return value
    try:
        if is_torch(value):
            return from_torch(value)
        if is_columnar(value):
            return from_column(value)
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        try:
            return np.asarray(value)
        except (RuntimeError, TypeError):  # A list may hold torch tensors that NumPy cannot convert.
            return np.asarray(_without_torch(value))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is not a tensor: {error}") from None


def _holds_integers(value: Any) -> bool:
    if isinstance(value, Sequence) and not isinstance(value, str | memoryview):
        return all(map(_holds_integers, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biu"
    return isinstance(value, int)


def _exact_integers(name: str, values: Any) -> Array:
    """Convert integers to INT64 or UINT64 exactly. NumPy would round a mix of the two types to floats."""
    given = np.array(values, object)
    integers = list(map(int, given.flat))
    low = min(integers)
    high = max(integers)
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return np.array(integers, dtype).reshape(given.shape)
    raise InvalidArgumentError(f"{name} holds integers that fit neither INT64 nor UINT64: {show(values)}")


def as_tensor(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if not isinstance(value, np.ndarray):
        if array.dtype.kind in "SU":
            array = np.array(value, object)  # Fixed-width strings would lose trailing zero bytes.
        elif array.dtype.kind in "fO" and array.size and _holds_integers(value):
            return _exact_integers(name, value)
    try:
        return canonical(array)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is not a tensor: {error}") from None


def as_model_input(name: str, value: Any) -> Array:
    """Convert a model's input. Plain Python numbers are marked `Untyped`, so that they take the input's datatype."""
    tensor = as_tensor(name, value)
    first = value
    while isinstance(first, list | tuple | range) and first:
        first = first[0]
    is_plain = is_bare_number(first) or isinstance(first, list | tuple | range)
    return tensor.view(Untyped) if is_plain else tensor


def as_indices(name: str, values: Any) -> Array:
    """Convert a list of indices to INT64. A list of floats keeps its type, so that the server refuses it."""
    array = as_tensor(name, values)
    return array.astype(np.int64, copy=False) if array.dtype.kind == "i" or not array.size else array


def as_dtype(name: str, values: Any, dtype: DType) -> Array:
    """Convert a list to `dtype`, the other operand's type. Floats are rounded, and other types must be exact."""
    given = as_tensor(name, values) if dtype == BYTES else as_array(name, values)
    rounds = dtype.kind not in "biu"
    try:
        if given.dtype == BYTES and _holds_integers(values):
            given = given.astype(np.float64)
        if given.dtype.kind in "biuf" or given.dtype.kind == dtype.kind:
            if not rounds:
                given = np.array(values, object)  # Python's own numbers compare exactly, whatever their size.
            with np.errstate(all="ignore"):
                tensor = given.astype(dtype)
            # A float may lose precision, but it must not overflow to an infinity.
            if rounds and np.all(np.isinf(tensor) == np.isinf(given)):
                return tensor
            if not rounds and np.all(tensor == given):
                return tensor
    except (OverflowError, TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"{name} holds values that do not fit {NAMES[dtype]}: {show(values)}")


def as_parameter(name: str, value: Any) -> Any:
    """Convert `value` to a form that JSON can represent."""
    if isinstance(value, np.ndarray | np.generic) or is_torch(value):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_parameter(name, item) for item in value]
    if isinstance(value, dict) and all(isinstance(member, str) for member in value):
        return {member: as_parameter(name, item) for member, item in value.items()}
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    if not isinstance(value, bool | int | float | str):
        raise InvalidArgumentError(f"{name} cannot be {show(value)}")
    return json_number(value)


def as_datatype(given: Any) -> str:
    """Return the protocol's name of a datatype, such as FP32. NumPy's types and their names are accepted too."""
    wanted = str(as_parameter("datatype", given)).upper()
    for name, dtype in DATATYPES.items():
        if wanted in (name, dtype.name.upper()):
            return name
    raise InvalidArgumentError(f"datatype must be one of {', '.join(DATATYPES)}, not {given!r}")
