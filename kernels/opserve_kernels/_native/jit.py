"""Compiles loops on demand, one specialisation at a time, and keeps them on disk."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Hashable
from functools import cache, partial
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
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_STORAGE = {BOOL: UINT8, **dict.fromkeys(HALVES, INT16)}


def storage(dtype: DType) -> DType:
    """Return the type that loops see. Numba has no 16-bit floats, so those travel as their bits."""
    return _STORAGE.get(dtype, dtype)


def stored(array: Array) -> Array:
    """Return a view of an array in the type that loops see."""
    return array.view(_STORAGE[array.dtype]) if array.dtype in _STORAGE else array


def reads(dtype: DType, rank: int = 1) -> Any:
    """Return the type of a loop's input. It is read-only, so that it also accepts views of request bodies."""
    return numba.types.Array(numba.from_dtype(storage(dtype)), rank, "C", readonly=True)


def writes(dtype: DType, rank: int = 1) -> Any:
    """Return the type of a loop's output."""
    return numba.types.Array(numba.from_dtype(storage(dtype)), rank, "C")


def inline_jit(function: Callable[..., Any], *, reassociate: bool = False) -> Compiled:
    """Compile a step of a loop. It is always inlined, since the symbols that cached loops shared could collide."""
    flags = {"reassoc"} if reassociate else False
    compiled: Compiled = numba.njit(forceinline=True, fastmath=flags, no_cpython_wrapper=True, **_OPTIONS)(function)
    return compiled


class Loop(NamedTuple):
    """A function for `parallel_for`, with the types of its arguments before the last two, `start` and `stop`."""

    function: Callable[..., Any]
    argument_types: tuple[Any, ...]
    takes_range: bool = True  # Only the thread pool's own functions have no `start` and `stop`.


def _spelling(option: Hashable) -> object:
    """Describe a loop's option in a way that is the same in every process, and changes when its code does."""
    if isinstance(option, partial):
        return [_spelling(each) for each in (option.func, *option.args)]
    if inspect.isfunction(option):
        assert "<" not in option.__qualname__, "a lambda or a nested function has no name to be cached under"
        return option.__qualname__, build_digest(option.__module__)
    return option


def _compile(loop: Loop, options: tuple[Hashable, ...]) -> Compiled:
    identity = build_digest(loop.function.__module__) + repr([*map(_spelling, options)]).encode()
    loop.function.__qualname__ = f"{loop.function.__name__}_{hashlib.sha256(identity).hexdigest()[:20]}"
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(loop.function)
    with contextlib.suppress(RuntimeError):  # No folder is writable, so each process compiles its own.
        dispatcher._cache = DiskCache(loop.function)
    dispatcher.compile((*loop.argument_types, INT, INT) if loop.takes_range else loop.argument_types)
    dispatcher.disable_compile()
    compiled: Compiled = dispatcher
    return compiled


def entry_point(compiled: Any) -> tuple[int, tuple[Any, ...]]:
    """Return the address of a loop's machine code, which has Numba's calling convention, and its argument types."""
    [(types, result)] = compiled.overloads.items()
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name)), types


def specialised(factory: Callable[..., Loop]) -> Callable[..., Compiled]:
    """Turn a function that writes a loop for some types and options into one that returns that loop compiled."""

    @cache
    def compiled(*options: Hashable) -> Compiled:
        may_block()
        with no_fork:
            return _compile(factory(*options), options)

    return compiled
