"""Turns callers' Python values into tensors and parameters."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opserve_client._errors import InvalidArgumentError
from opserve_client._wire.json_data import json_number
from opserve_client._wire.tensors import NAMES, Array, DType, canonical, show

TensorLike: TypeAlias = npt.ArrayLike | Any  # DLPack producers share no type.


def is_bare_number(value: object) -> bool:
    return isinstance(value, bool | int | float) and not isinstance(value, np.generic)


def as_tensor(name: str, value: Any) -> Array:
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
        if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
            array = np.array(value, object)  # Fixed-width strings would lose trailing zero bytes.
        return canonical(array)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is not a tensor: {error}") from None


def as_indices(name: str, values: Any) -> Array:
    """A list of indices is INT64. One that holds floats is left for the server to refuse."""
    array = as_tensor(name, values)
    return array.astype(np.int64, copy=False) if array.dtype.kind == "i" or not array.size else array


def in_type(name: str, values: Any, dtype: DType) -> Array:
    """A list in the type of the tensor beside it. Floats round; anything else must be exact."""
    given = as_tensor(name, values)
    rounds = dtype.kind not in "biu"
    try:
        if given.dtype.kind in "biuf" or given.dtype.kind == dtype.kind:
            given = given if rounds else np.array(values, object)
            with np.errstate(all="ignore"):
                tensor = given.astype(dtype)
            if np.all(np.isinf(tensor) == np.isinf(given) if rounds else tensor == given):
                return tensor
    except (OverflowError, TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"{name} holds values that do not fit {NAMES[dtype]}: {show(values)}")


def as_parameter(name: str, value: Any) -> Any:
    """`value` as JSON can carry it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_parameter(name, item) for item in value]
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    if not isinstance(value, bool | int | float | str):
        raise InvalidArgumentError(f"{name} cannot be {show(value)}")
    return json_number(value)
