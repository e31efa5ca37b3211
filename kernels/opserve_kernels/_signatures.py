"""Remembers what was worked out for a call, by the types, shapes and parameters of its arguments.

On small tensors, checking a call costs more than its kernel.
"""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from opserve_kernels._arguments import is_plain
from opserve_kernels._catalogue.declaration import Op, TensorSpec
from opserve_kernels._catalogue.parameters import MAX_RANK

T = TypeVar("T")
_MAX_REMEMBERED = 4096
_MAX_KEY_BYTES = 1 << 14
_EXACT = frozenset({bool, int, str, type(None)})


def signature(name: str, arguments: Mapping[str, Any]) -> Hashable:
    """Equal for calls that differ only in their tensors' values. None for a call that cannot be remembered."""
    parts: list[Any] = [name]
    for argument, value in arguments.items():
        kind = type(value)
        if kind is np.ndarray:
            parts += (argument, value.dtype, value.shape, value.flags.num)
        elif kind in _EXACT or kind is TensorSpec:
            parts += (argument, kind, value)
        elif kind is float or (kind is list and len(value) <= MAX_RANK and _EXACT.issuperset(map(type, value))):
            parts += (argument, kind, repr(value))  # As text, the two zeros differ, and so do 1 and True.
        else:
            return None
    return tuple(parts)


def shaped_arguments(op: Op, arguments: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The arguments that are tensors as they stand, or None if the signature does not settle the others."""
    shaped = tuple(name for name, value in arguments.items() if isinstance(value, np.ndarray | TensorSpec))
    for name, value in arguments.items():
        if name in shaped:
            if name not in op.tensor_names or not (isinstance(value, TensorSpec) or is_plain(value)):
                return None
        elif isinstance(value, list) and name in op.tensor_names:
            return None
    return shaped


def remember(memory: dict[Hashable, T], key: Hashable, value: T, limit: int = _MAX_REMEMBERED) -> T:
    """Keep `value` in a memory of bounded size, and return it."""
    if len(memory) >= limit:
        memory.clear()
    if isinstance(key, tuple) and sum(map(sys.getsizeof, key)) <= _MAX_KEY_BYTES:
        memory[key] = value
    return value
