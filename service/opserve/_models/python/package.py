"""Imports a model's folder as a package of its own, afresh at each load.

The sources are read at the load, so that an import within a function cannot see a later edit.
"""

import hashlib
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_PREFIX = "opserve_model_"
_changing_finders = threading.RLock()


class _Source(NamedTuple):
    path: Path
    text: bytes


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name.isidentifier()]
        yield from (Path(parent, name) for name in files if name.endswith(".py") and name[:-3].isidentifier())


class Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, folder: Path) -> None:
        sources = {}
        self._packages: dict[tuple[str, ...], Path] = {(): folder}
        for path in sorted(_python_files(folder)):
            parts = path.relative_to(folder).with_suffix("").parts
            sources[parts[:-1] if parts[-1] == "__init__" else parts] = _Source(path, path.read_bytes())
            self._packages |= {parts[:depth]: folder.joinpath(*parts[:depth]) for depth in range(len(parts))}
        self._sources = sources
        # The same files get the same name, since Numba's cache refers to a function's module.
        self.name = _PREFIX + hashlib.sha256(repr(sources).encode()).hexdigest()[:16]

    def _is_ours(self, module: str) -> bool:
        return module.partition(".")[0] == self.name

    def find_spec(self, fullname: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        parts = tuple(fullname.split(".")[1:])
        if not self._is_ours(fullname) or not (parts in self._sources or parts in self._packages):
            return None
        source = self._sources.get(parts)
        origin = str(source.path) if source else None
        spec = importlib.machinery.ModuleSpec(fullname, self, origin=origin, is_package=parts in self._packages)
        spec.has_location = source is not None
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self._sources.get(tuple(module.__name__.split(".")[1:]))
        if source is not None:
            exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))

    def mentions(self, word: bytes) -> bool:
        return word in self._sources["model",].text

    def import_model(self) -> ModuleType:
        """Run model.py, in place of any earlier import of the same files."""
        self._forget(lambda module: True)
        with _changing_finders:
            sys.meta_path = [self, *sys.meta_path]
        return importlib.import_module(f"{self.name}.model")

    def close(self) -> None:
        """Let the modules go, unless a later load has replaced them."""
        with _changing_finders:  # The list is replaced, since another thread's import may be walking it.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._forget(lambda module: getattr(module, "__loader__", None) is self)

    def _forget(self, is_due: Callable[[ModuleType], bool]) -> None:
        for name, module in sys.modules.copy().items():
            if self._is_ours(name) and is_due(module):
                sys.modules.pop(name, None)
