"""Compiles loops on demand, one specialisation at a time, and keeps them on disk."""

import hashlib
import inspect
import pickle
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy.ma  # noqa: F401  Numba would import it at the first call of a loop, where a fork could catch it half done.
from numba.core import serialize
from numba.core.compiler import CompileResult

from opserve_kernels._caller import this_thread
from opserve_kernels._code_files import cache_folders
from opserve_kernels._datatypes import BOOL, HALVES, INT16, UINT8, Array, DType
from opserve_kernels._forking import no_fork
from opserve_kernels._native import disk_cache
from opserve_kernels._native.cpus import this_cpu
from opserve_kernels._native.disk_cache import build_digest

Compiled: TypeAlias = Callable[..., Any]

INT = numba.int64
FLOAT = numba.float64
# Loops allocate nothing, so slices need no reference counts. Division follows the hardware, without a test for zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_STORAGE = {BOOL: UINT8, **dict.fromkeys(HALVES, INT16)}


def storage(dtype: DType) -> DType:
    """Return the type that loops see. Numba has no 16-bit floats, so loops see those as their bits."""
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


def _cache_key(option: Hashable) -> object:
    """Describe a loop's option in a way that is the same in every process, and changes when its code does."""
    if isinstance(option, partial):
        return [_cache_key(each) for each in (option.func, *option.args)]
    if inspect.isfunction(option):
        assert "<" not in option.__qualname__, "a lambda or a nested function has no name to be cached under"
        return option.__qualname__, build_digest(option.__module__)
    return option


class _CodeHolder:
    """Stands in for a dispatcher's cache, to give it compiled code or to take the code that it compiles."""

    def __init__(self, code: bytes) -> None:
        self.code = code

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(self.code)) if self.code else None

    def save_overload(self, signature: Any, result: Any) -> None:
        self.code = serialize.dumps(result._reduce())


class Specialisation(NamedTuple):
    """One loop, described so that another process can compile it."""

    module: str
    factory: str
    options: tuple[Hashable, ...]

    @property
    def name(self) -> str:
        identity = build_digest(self.module) + repr([*map(_cache_key, self.options)]).encode()
        digest = hashlib.sha256(identity + self.module.encode()).hexdigest()
        return f"{self.factory.strip('_')}_{digest[:20]}"

    def compile(self, code: bytes = b"") -> tuple[Compiled, bytes]:
        """Return the loop and its code. If the code is given, it is only loaded."""
        loop: Loop = inspect.unwrap(getattr(import_module(self.module), self.factory))(*self.options)
        loop.function.__qualname__ = self.name
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(loop.function)
        holder = _CodeHolder(code)
        dispatcher._cache = holder
        dispatcher.compile((*loop.argument_types, INT, INT) if loop.takes_range else loop.argument_types)
        dispatcher.disable_compile()
        return dispatcher, holder.code


Compiler: TypeAlias = Callable[[Specialisation], Future[bytes | None]]


_requested: dict[tuple[str, Compiler], Future[bytes | None]] = {}


def _compiled_code(wanted: Specialisation) -> bytes | None:
    """Return a loop's code from the caller's compiler, or from the disk if the caller has none."""
    caller = this_thread.caller
    if caller.compiler is None:
        return cached_code(wanted)
    key = wanted.name, caller.compiler
    future = _requested.get(key)
    if future is None:
        future = _requested.setdefault(key, caller.compiler(wanted))
    code = caller.wait_for(future)
    _requested.pop(key, None)
    return code


def cached_code(wanted: Specialisation) -> bytes | None:
    return disk_cache.load_best(wanted.name)


def _load_or_compile(wanted: Specialisation) -> Compiled:
    found = _compiled_code(wanted)
    with no_fork:
        compiled, code = wanted.compile(found or b"")
    if not found:
        disk_cache.save(wanted.name, this_cpu(), cache_folders(), code)
    return compiled


def entry_point(compiled: Any) -> tuple[int, tuple[Any, ...]]:
    """Return the address of a loop's machine code, which has Numba's calling convention, and its argument types."""
    [(types, result)] = compiled.overloads.items()
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name)), types


def specialised(factory: Callable[..., Loop]) -> Callable[..., Compiled]:
    """Turn a function that writes a loop for some types and options into one that returns that loop compiled."""

    @cache
    @wraps(factory)
    def compiled(*options: Hashable) -> Compiled:
        return _load_or_compile(Specialisation(factory.__module__, factory.__name__, options))

    return compiled
