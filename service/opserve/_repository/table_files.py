"""Serves the models folder's `.npy`, `.safetensors` and `.labels.txt` files as read-only resident tensors."""

import hashlib
import logging
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opserve._repository.layout import LABELS, SHARD_INDEX
from opserve._repository.skipped import pointer_hint
from opserve._runtime.budget import Lease
from opserve._runtime.names import MAX_NAME_LENGTH, name_problem
from opserve._storage.formats.npy import read_header
from opserve._storage.formats.safetensors import Span, read_entries, read_shard_index, span_of
from opserve._storage.mapped_file import MappedFile
from opserve._storage.resident import Resident
from opserve._storage.store import Store
from opserve_client._wire.tensors import BYTES, canonical, from_bytes
from opserve_kernels._api import TooLargeError

_log = logging.getLogger("opserve")
_BYTES_PER_LABEL = 64
_NOT_IN_A_NAME = re.compile("[^A-Za-z0-9._-]")


class _Table(NamedTuple):
    """What one file or set of shards gave. Both mappings are by tensor name."""

    name: str
    tensors: dict[str, Resident]
    problems: dict[str, str]

    def retire(self) -> None:
        for tensor in self.tensors.values():
            tensor.retire()


def _tensor_names(table: str, keys: Collection[str]) -> dict[str, str]:
    """Give each safetensors key a tensor name. A name that is too long, or that collides once escaped, gets a hash."""
    names = {key: f"{table}.{_NOT_IN_A_NAME.sub('_', key)}" for key in keys}
    uses = Counter(names.values())
    for key, name in names.items():
        if len(name) > MAX_NAME_LENGTH or (uses[name] > 1 and name != f"{table}.{key}"):
            digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:8]
            names[key] = f"{name[: MAX_NAME_LENGTH - 9]}-{digest}"
    return names


def _is_shard_index(path: Path) -> bool:
    return path.name.lower().endswith(SHARD_INDEX)


def with_shards(paths: Collection[Path]) -> set[Path]:
    found = set(paths)
    for path in filter(_is_shard_index, paths):
        with suppress(OSError, ValueError):
            found.update(read_shard_index(path))
    return found


@contextmanager
def _reporting(table: _Table, name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TooLargeError) as error:
        table.problems[name] = f"{path.name}: {pointer_hint(path) or error}"


class TableFiles:
    """Keeps `store.files` in step with the files that are loaded."""

    def __init__(self, root: Path | None, store: Store, found: Mapping[Path, str]) -> None:
        self._root = root
        self._store = store
        self._loaded: dict[Path, _Table] = {}
        self._changing = threading.Lock()
        self.problems: dict[str, str] = {}
        self._publish({path: self._read(path, name) for path, name in found.items()})

    def has(self, path: Path) -> bool:
        return path in self._loaded

    def load(self, name: str, paths: Collection[Path]) -> str | None:
        """Load or reload the files of a name. If one gives no tensor at all, change nothing and return why."""
        with self._changing:
            fresh = {path: self._read(path, name) for path in paths}
            failed = [table for table in fresh.values() if table.problems and not table.tensors]
            if not failed:
                self._replace(name, fresh)
                return None
            for table in fresh.values():
                table.retire()
            return next(iter(failed[0].problems.values()))

    def unload(self, name: str) -> bool:
        """Return whether anything was loaded under this name."""
        with self._changing:
            return self._replace(name, {})

    def _reload_changed(self, name: str) -> None:
        with self._changing:
            tables = {path: table for path, table in self._loaded.items() if table.name == name}
            files = {tensor.file for table in tables.values() for tensor in table.tensors.values()}
            if not any(file and file.has_changed() for file in files):  # Another request came first.
                return
            # A file that is still being written lacks tensors, which must not drop out of the list for good.
            fresh = {path: self._read(path, name) for path in tables}
            if all(fresh[path].problems.keys() <= table.problems.keys() for path, table in tables.items()):
                self._replace(name, fresh)
                _log.warning("table %r was overwritten in place, and has been loaded again", name)
            else:
                for table in fresh.values():
                    table.retire()

    def _replace(self, name: str, fresh: dict[Path, _Table]) -> bool:
        old = {path: table for path, table in self._loaded.items() if table.name == name}
        self._publish({path: table for path, table in self._loaded.items() if path not in old} | fresh)
        for table in old.values():
            table.retire()
        return bool(old)

    def _publish(self, tables: dict[Path, _Table]) -> None:
        claims: dict[str, list[tuple[bool, Path, Resident]]] = {}
        problems: dict[str, str] = {}
        for path, table in tables.items():
            problems |= table.problems
            for name, tensor in table.tensors.items():
                # A tensor from a subfolder, or whose key had to be escaped, loses to one that has its name outright.
                is_preferred = self._root in (path, path.parent) and tensor.key is None
                claims.setdefault(name, []).append((is_preferred, path, tensor))
        served = {}
        for name, claimed in claims.items():
            preferred = [tensor for is_preferred, _, tensor in claimed if is_preferred]
            winners = preferred or [tensor for _, _, tensor in claimed]
            if len(claimed) > 1:
                problems[name] = " and ".join(path.name for _, path, _ in claimed) + " claim the same name"
            if len(winners) == 1:
                served[name] = winners[0]
        for name, problem in problems.items() - self.problems.items():
            _log.warning("tensor %r: %r", name, problem)
        self._loaded = tables
        self.problems = problems
        self._store.files = served

    def _read(self, path: Path, name: str) -> _Table:
        table = _Table(name, {}, {})
        with _reporting(table, name, path):
            problem = name_problem(name)
            if problem:
                raise ValueError(problem)
            if _is_shard_index(path):
                self._read_shards(table, read_shard_index(path))
            elif path.suffix.lower() == ".npy":
                self._read_npy(table, self._map(path, name))
            elif path.name.lower().endswith(LABELS):
                self._read_labels(table, self._map(path, name))
            else:
                self._read_safetensors(table, self._map(path, name))
        return table

    def _map(self, path: Path, name: str) -> MappedFile:
        return MappedFile(path, partial(self._reload_changed, name))

    def _read_npy(self, table: _Table, file: MappedFile) -> None:
        dtype, shape, fortran_order, size = read_header(file.data)
        if dtype.kind in "SU":
            raise ValueError("it holds text; serve text as NAME.labels.txt, with one label a line")
        table.tensors[table.name] = self._resident(file, Span(dtype, shape, size, len(file.data), fortran_order))

    def _read_labels(self, table: _Table, file: MappedFile) -> None:
        with Lease(self._store.budget) as lease:
            lease.resize(3 * len(file.data), "the labels")
            text = str(file.data, "utf-8-sig").encode()
            lease.resize(len(text) + _BYTES_PER_LABEL * max(text.count(b"\n"), text.count(b"\r")), "the labels")
            labels = np.array(text.splitlines(), BYTES)
            table.tensors[table.name] = Resident(labels, file.version, lease.transfer(), file)

    def _read_shards(self, table: _Table, shards: Mapping[Path, list[str]]) -> None:
        names = _tensor_names(table.name, [key for keys in shards.values() for key in keys])
        for shard, keys in shards.items():
            with _reporting(table, f"{table.name}/{shard.name}", shard):
                self._read_safetensors(table, self._map(shard, table.name), {key: names[key] for key in keys})

    def _read_safetensors(self, table: _Table, file: MappedFile, names: Mapping[str, str] | None = None) -> None:
        entries, data_start = read_entries(file.data)
        for key, name in (names or _tensor_names(table.name, entries)).items():
            with _reporting(table, name, file.path):
                if key not in entries:
                    raise ValueError("it lacks this tensor, which the index of the shards expects there")
                tensor = self._resident(file, span_of(entries[key], data_start))
                tensor.key = None if name == f"{table.name}.{key}" else key
                table.tensors[name] = tensor

    def _resident(self, file: MappedFile, span: Span) -> Resident:
        dtype, shape, start, end, fortran_order = span
        with Lease(self._store.budget) as lease:
            if fortran_order or not dtype.isnative or start % dtype.alignment:
                lease.resize(end - start, "a copy in C order, native byte order and alignment")
            array = from_bytes(file.data[start:end], dtype, shape[::-1] if fortran_order else shape)
            return Resident(canonical(array.T) if fortran_order else array, file.version, lease.transfer(), file)
