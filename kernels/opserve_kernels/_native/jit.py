"""Compiles loops on demand, one specialisation at a time, and keeps them on disk."""

import contextlib
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from opserve_kernels._datatypes import BOOL, HALVES, INT16, UINT8, Array, DType
from opserve_kernels._deferral import about_to_block

Compiled: TypeAlias = Callable[..., Any]

INT = numba.int64
FLOAT = numba.float64
# Loops allocate nothing, so slices need no reference counts. Division follows the hardware, without a test for zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_IMPORTED_STEPS = re.compile(r"^from (opserve_kernels\.(?:_datatypes|_native\.\w+)) import", re.MULTILINE)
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


def scalar(function: Callable[..., Any], *, reassociate: bool = False) -> Compiled:
    """A step of a loop. It is always inlined: cached loops must not share symbols, whose names can collide."""
    flags = {"reassoc"} if reassociate else False
    compiled: Compiled = numba.njit(forceinline=True, fastmath=flags, **_NO_WRAPPERS, **_OPTIONS)(function)
    return compiled


class Loop(NamedTuple):
    function: Callable[..., Any]
    argument_types: tuple[Any, ...]
    called_natively: bool = False  # whether it also needs an entry for C


@cache
def _build_digest(module: str) -> bytes:
    """Covers what Numba's own key misses: the steps that a module imports, and the bounds-check switch."""
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) not in sources:
            sources[name] = Path(inspect.getfile(sys.modules[name])).read_text()
            waiting += _IMPORTED_STEPS.findall(sources[name])
    target = (cpu_target.target_context.codegen().magic_tuple(), numba.config.BOUNDSCHECK, np.__version__)
    return hashlib.sha256(repr((sources, target)).encode()).digest()


class _DiskCache(FunctionCache):  # type: ignore[misc]
    """One file for each specialisation, so that processes which fill the cache together cannot mix them up."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature  # The rest is in the file's name. Numba's key pickles the closure, which differs on each run.

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the next start some time, and fails no request.
            super().save_overload(signature, compiled)


def _compile(loop: Loop, key: tuple[Hashable, ...]) -> Compiled:
    digest = hashlib.sha256(_build_digest(loop.function.__module__) + repr(key).encode()).hexdigest()[:20]
    loop.function.__qualname__ = f"{loop.function.__name__}_{digest}"
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=not loop.called_natively, **_OPTIONS)(loop.function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = _DiskCache(loop.function)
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
        about_to_block()
        return _compile(factory(*key), key)

    return compiled
