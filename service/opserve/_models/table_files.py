"""`.npy` and `.safetensors` files in the models folder, as read-only resident tensors."""

import logging
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opserve._bodies.npy import read_header
from opserve._models.layout import entries
from opserve._names import name_problem
from opserve._store.budget import Lease
from opserve._store.resident import Resident
from opserve._store.store import Store
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import DATATYPES, canonical, checked_shape, from_bytes
from opserve_kernels._datatypes import DType, Shape
from opserve_kernels._errors import TooLargeError, show

_log = logging.getLogger("opserve")
_SAFETENSORS_TYPES = {
    name.replace("UINT", "U").replace("INT", "I").replace("FP", "F").replace("COMPLEX", "C"): dtype
    for name, dtype in DATATYPES.items()
    if name != "BYTES"
}
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


class _Span(NamedTuple):
    """Where a tensor lies in its file."""

    dtype: DType
    shape: Shape
    start: int
    end: int
    fortran_order: bool = False


class _Loaded(NamedTuple):
    """What one file gave, by tensor name: a tensor, or why there is none."""

    tensors: dict[str, Resident]
    problems: dict[str, str]


def _safetensors_span(entry: Any, data_start: int) -> _Span:
    try:
        kind, shape, (start, end) = entry["dtype"], entry["shape"], checked_shape(entry["data_offsets"])
        return _Span(_SAFETENSORS_TYPES[kind], checked_shape(shape), data_start + start, data_start + end)
    except (TypeError, LookupError, ValueError):
        raise ValueError(f"its datatype is not supported, or its entry is not valid: {show(entry)}") from None


def _safetensors_header(data: memoryview) -> tuple[dict[str, Any], int]:
    length = int.from_bytes(data[:8], "little")
    if length > min(len(data) - 8, _MAX_SAFETENSORS_HEADER):
        raise ValueError("it does not start with a safetensors header")
    header = parse_object(data[8 : 8 + length])
    header.pop("__metadata__", None)
    return header, 8 + length


class TableFiles:
    """Keeps `store.files` in step with the files that are loaded. One thread at a time may change it."""

    def __init__(self, root: Path | None, store: Store) -> None:
        self._root, self._store = root, store
        self._loaded: dict[Path, _Loaded] = {}
        self.problems: dict[str, str] = {}
        self._publish({path: self._read(path) for path in self.paths()})
        for name, problem in self.problems.items():
            _log.warning("tensor %r is not served: %r", name, problem)

    def paths(self, stem: str | None = None) -> list[Path]:
        if self._root is None:
            return []
        found = entries(self._root) if self._root.is_dir() else [self._root]
        return [path for path in found if path.suffix.lower() in (".npy", ".safetensors") and stem in (None, path.stem)]

    def load(self, stem: str) -> str | None:
        """Load or reload the files with this stem. If one cannot be read, change nothing and return why."""
        fresh = {path: self._read(path) for path in self.paths(stem)}
        for loaded in fresh.values():
            if loaded.problems and not loaded.tensors:
                _retire(fresh)
                return next(iter(loaded.problems.values()))
        self._replace(stem, fresh)
        return None

    def unload(self, stem: str) -> bool:
        """Whether anything was loaded under this stem."""
        return self._replace(stem, {})

    def _replace(self, stem: str, fresh: dict[Path, _Loaded]) -> bool:
        old = {path: loaded for path, loaded in self._loaded.items() if path.stem == stem}
        self._publish({path: loaded for path, loaded in self._loaded.items() if path not in old} | fresh)
        _retire(old)
        return bool(old)

    def _publish(self, files: dict[Path, _Loaded]) -> None:
        tensors: dict[str, Resident] = {}
        problems: dict[str, str] = {}
        claimants: dict[str, Path] = {}
        for path, loaded in files.items():
            tensors |= loaded.tensors
            problems |= loaded.problems
            for name in loaded.tensors:
                if claimants.setdefault(name, path) != path:
                    problems[name] = f"{claimants[name].name} and {path.name} claim the same name"
        self._loaded, self.problems = files, problems
        self._store.files = {name: tensor for name, tensor in tensors.items() if name not in problems}

    def _read(self, path: Path) -> _Loaded:
        loaded = _Loaded({}, {})
        try:
            with path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            # The same on every replica and after a restart, and new when the file is.
            version = max(path.stat().st_mtime_ns // 1000, 1)
            described = list(_describe(path, data))
        except (OSError, ValueError) as error:
            return _Loaded({}, {path.stem: f"{path.name}: {error}"})
        for name, span in described:
            try:
                if isinstance(span, ValueError):
                    raise span
                if problem := name_problem(name):
                    raise ValueError(problem)
                loaded.tensors[name] = self._resident(data, span, version)
            except (ValueError, TooLargeError) as error:
                loaded.problems[name] = f"{path.name}: {error}"
        return loaded

    def _resident(self, data: memoryview, span: _Span, version: int) -> Resident:
        dtype, shape, start, end, fortran_order = span
        with Lease(self._store.budget) as lease:
            if fortran_order or not dtype.isnative or start % dtype.alignment:
                lease.resize(end - start, "a copy in C order, native byte order and alignment")
            array = from_bytes(data[start:end], dtype, shape[::-1] if fortran_order else shape)
            return Resident(canonical(array.T) if fortran_order else array, version, lease.hand_over(), from_file=True)


def _describe(path: Path, data: memoryview) -> Iterator[tuple[str, _Span | ValueError]]:
    if path.suffix.lower() == ".npy":
        dtype, shape, fortran_order, size = read_header(data)
        if dtype.kind in "SU":
            raise ValueError("it holds text, and a resident tensor holds numbers")
        yield path.stem, _Span(dtype, shape, size, len(data), fortran_order)
        return
    header, data_start = _safetensors_header(data)
    for key, entry in header.items():
        try:
            yield f"{path.stem}.{key}", _safetensors_span(entry, data_start)
        except ValueError as error:
            yield f"{path.stem}.{key}", error


def _retire(files: dict[Path, _Loaded]) -> None:
    for loaded in files.values():
        for tensor in loaded.tensors.values():
            tensor.retire()
