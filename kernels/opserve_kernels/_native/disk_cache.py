"""Keeps compiled loops on disk, in one file each.

Numba's own cache misses edits to other source files, and two processes that fill it together can corrupt it.
"""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import numba
import numpy as np

from opserve_kernels._code_files import cache_folders, read_code, write_code
from opserve_kernels._native.cpus import Cpu, portable_cpus_for, this_cpu

_PACKAGE = Path(__file__).parents[1]
# The sources are read at import, so that old code is never saved under a new digest if the files change later.
_SOURCES = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_bytes()
    for path in _PACKAGE.rglob("*.py")
}
PORTABLE_FOLDER = _PACKAGE / "_native/__pycache__/portable"
# The ast module would be exact, but on Python 3.11 it fails when two threads use it at once.
_IMPORT = re.compile(r"^[ \t]*(?:from +(\S+) +)?import +(\([^)]*\)|.*)", re.MULTILINE)


def _imported_names(source: str, package: str) -> Iterator[str]:
    """Yield all that may name an imported module. A word that names none does no harm."""
    for origin, listed in _IMPORT.findall(source):
        names = re.findall(r"[\w.]+", listed)
        if origin:
            base = resolve_name(origin, package)
            yield base
            yield from (f"{base}.{name}" for name in names)
        else:
            yield from names


@cache
def _imports_of(module: str) -> list[str]:
    names = _imported_names(_SOURCES[module].decode(), module.rpartition(".")[0])
    return [name for name in names if name in _SOURCES]


@cache
def build_digest(module: str) -> bytes:
    """Hash what decides the machine code of a module's loops, apart from the CPU: sources, imports and compiler."""
    sources: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in sources:
            sources[name] = _SOURCES[name]
            waiting += _imports_of(name)
    settings = (sys.implementation.cache_tag, numba.config.BOUNDSCHECK, numba.__version__, np.__version__)
    return hashlib.sha256(repr((sources, settings)).encode()).digest()


def _file_name(name: str, cpu: Cpu) -> str:
    cpu_digest = hashlib.sha256(repr(tuple(cpu)).encode()).hexdigest()
    return f"{name}.{cpu_digest[:12]}.nbc"


def load(name: str, cpu: Cpu, folders: Iterable[Path]) -> bytes | None:
    return read_code(_file_name(name, cpu), folders)


def load_best(name: str) -> bytes | None:
    """Return the code that was compiled for this very CPU, or else portable code that it can run."""
    code = load(name, this_cpu(), cache_folders())
    if code:
        return code
    for cpu in portable_cpus_for(this_cpu()):
        code = load(name, cpu, [PORTABLE_FOLDER])
        if code:
            return code
    return None


def save(name: str, cpu: Cpu, folders: Iterable[Path], code: bytes) -> bool:
    return write_code(_file_name(name, cpu), folders, code)
