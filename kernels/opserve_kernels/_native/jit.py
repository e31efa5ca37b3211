"""Compiles loops on demand, one specialisation at a time, and keeps them on disk."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy.ma  # noqa: F401  Numba would import it at the first call of a loop, where a fork could catch it half done.

from opserve_kernels._blocking import may_block
from opserve_kernels._datatypes import BOOL, HALVES, INT16, UINT8, Array, DType
from opserve_kernels._forking import no_fork
from opserve_kernels._native.disk_cache import DiskCache, build_digest

Compiled: TypeAlias = Callable[..., Any]

INT = numba.int64
FLOAT = numba.float64
# Loops allocate nothing, so slices need no reference counts. Division follows the hardware, without a test for zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_STORAGE = {BOOL: UINT8, **dict.fromkeys(HALVES, INT16)}


def storage(dtype: DType) -> DType:
    """The type that loops see. Numba has no 16-bit floats, so those travel as their bits."""
    return _STORAGE.get(dtype, dtype)


def stored(array: Array) -> Array:
    return array.view(_STORAGE[array.dtype]) if array.dtype in _STORAGE else array


def reads(dtype: DType, rank: int = 1) -> Any:
    """The type of an input. It is read-only, so one specialisation also serves views of request bodies."""
    return numba.types.Array(numba.from_dtype(storage(dtype)), rank, "C", readonly=True)


def writes(dtype: DType, rank: int = 1) -> Any:
    return numba.types.Array(numba.from_dtype(storage(dtype)), rank, "C")


def inline_jit(function: Callable[..., Any], *, reassociate: bool = False) -> Compiled:
    """A step of a loop. It is always inlined: cached loops must not share symbols, whose names can collide."""
    flags = {"reassoc"} if reassociate else False
    compiled: Compiled = numba.njit(forceinline=True, fastmath=flags, **_NO_WRAPPERS, **_OPTIONS)(function)
    return compiled


class Loop(NamedTuple):
    function: Callable[..., Any]
    argument_types: tuple[Any, ...]
    called_natively: bool = False  # whether it also needs an entry for C


def _compile(loop: Loop, key: tuple[Hashable, ...]) -> Compiled:
    digest = hashlib.sha256(build_digest(loop.function.__module__) + repr(key).encode()).hexdigest()[:20]
    loop.function.__qualname__ = f"{loop.function.__name__}_{digest}"
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=not loop.called_natively, **_OPTIONS)(loop.function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = DiskCache(loop.function)
    dispatcher.compile(loop.argument_types)
    dispatcher.disable_compile()
    compiled: Compiled = dispatcher
    return compiled


def native_address(compiled: Any) -> int:
    """Of a loop that is `called_natively`."""
    [result] = compiled.overloads.values()
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def specialised(factory: Callable[..., Loop]) -> Callable[..., Compiled]:
    """Turn a function that writes a loop for some types and options into one that returns it compiled."""

    @cache
    def compiled(*key: Hashable) -> Compiled:
        may_block()
        with no_fork:
            return _compile(factory(*key), key)

    return compiled
