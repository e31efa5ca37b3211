"""Writes results into callers' own tensors."""

from typing import Any

import numpy as np

from opserve_client._errors import InvalidArgumentError
from opserve_client._torch import copy_to_torch, is_torch
from opserve_client._values import as_array
from opserve_client._wire.tensors import Array


def is_fillable(name: str, target: Any) -> bool:
    """Return whether `fill` would write to `target` and not a copy. A read-only array passes, and `fill` refuses it."""
    if isinstance(target, np.ndarray) or is_torch(target):
        return True
    view = as_array(name, target)
    if not view.flags.writeable:
        return False
    # If converting the target makes a copy, two conversions share no memory.
    return view.size == 0 or np.may_share_memory(view, as_array(name, target))


def fill(name: str, target: Any, result: Array) -> None:
    array = as_array(name, target)
    native_dtype = array.dtype.newbyteorder("=")
    if native_dtype.name != result.dtype.name or array.shape != result.shape:
        raise InvalidArgumentError(
            f"{name} is {array.dtype} {list(array.shape)}, but the result is {result.dtype} {list(result.shape)}"
        )
    if is_torch(target):
        try:
            copy_to_torch(target, result)
        except RuntimeError as error:
            raise InvalidArgumentError(f"{name} cannot be written: {error}") from None
    elif array.flags.writeable:
        array[...] = result
    else:
        raise InvalidArgumentError(f"{name} is read-only")
