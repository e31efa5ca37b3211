"""Keeps compiled loops on disk, in one file each. It overrides private methods of Numba's cache.

Numba's own index misses edits to other source files, and two processes that fill it together can corrupt it.
"""

import ast
import contextlib
import hashlib
import pickle
import uuid
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

_PACKAGE = Path(__file__).parents[1]
# They are read at import, so that a process whose files change under it never saves old code under a new digest.
_SOURCES = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for path in _PACKAGE.rglob("*.py")
}
_CHECKSUM_BYTES = 32


def _imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


@cache
def _imports_of(module: str) -> list[str]:
    names = _imported_names(ast.parse(_SOURCES[module]), module.rpartition(".")[0])
    return [name for name in names if name in _SOURCES]


@cache
def build_digest(module: str) -> bytes:
    """Hash all that decides the machine code of a module's loops: its source, its imports, the compiler and the CPU."""
    sources: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) not in sources:
            sources[name] = _SOURCES[name]
            waiting += _imports_of(name)
    target = cpu_target.target_context.codegen().magic_tuple()
    settings = (target, numba.config.BOUNDSCHECK, numba.__version__, np.__version__)
    return hashlib.sha256(repr((sources, settings)).encode()).digest()


class _CacheFile:
    """A checksum and then the compiled loop. A file that is missing, cut short or damaged is compiled again."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self, key: None) -> Any:
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            if hashlib.sha256(data[_CHECKSUM_BYTES:]).digest() == data[:_CHECKSUM_BYTES]:
                return pickle.loads(data[_CHECKSUM_BYTES:])
        return None

    def save(self, key: None, compiled: Any) -> None:
        data, staged = serialize.dumps(compiled), self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            staged.write_bytes(hashlib.sha256(data).digest() + data)
            staged.replace(self._path)
        finally:
            staged.unlink(missing_ok=True)


class DiskCache(FunctionCache):  # type: ignore[misc]
    """The cache of one loop, whose name holds its digest. Numba picks the folder."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CacheFile(Path(self._cache_path, f"{self._impl.filename_base}.nbc"))

    def _index_key(self, signature: Any, codegen: Any) -> None:
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the next start some time, and fails no request.
            super().save_overload(signature, compiled)
