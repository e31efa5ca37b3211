"""The loaded models. Requests read them without a lock: a load replaces a model's entry whole."""

import logging
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from opserve._errors import NotFoundError, StartupError
from opserve._models.layout import Source, scan
from opserve._models.table_files import TableFiles
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.signature import linked
from opserve._store.store import Store
from opserve_kernels._errors import InvalidArgumentError, OpError, show, suggest

if TYPE_CHECKING:
    from opserve._models.onnx_model import OnnxModel

Model: TypeAlias = "OnnxModel | SavedPipeline"
_log = logging.getLogger("opserve")


class _Entry(NamedTuple):
    models: Mapping[int, Model] = {}
    failures: Mapping[int, str] = {}
    idle_reason: str = "not loaded"


def _open(path: Path, on_cuda: bool) -> Model:
    if path.suffix.lower() == ".json":
        return SavedPipeline(path)
    from opserve._models.onnx_model import OnnxModel  # A server without models starts without ONNX Runtime.

    return OnnxModel(path, on_cuda)


def _load_versions(name: str, source: Source, on_cuda: bool) -> _Entry:
    models, failures = {}, {}
    for version, path in source.files.items():
        try:
            models[version] = _open(path, on_cuda)
        except Exception as error:
            failures[version] = f"{path.name}: {error}"
            _log.warning("version %d of model %r did not load: %r", version, name, failures[version])
    return _Entry(models, failures, source.problem or next(reversed(failures.values()), "not loaded"))


class Repository:
    def __init__(self, root: Path | None, only_name: str | None, store: Store, on_cuda: bool) -> None:
        self._on_cuda = on_cuda
        self._root = root.absolute() if root else None
        self._only_name = only_name
        self._loading = threading.Lock()
        self._tables = TableFiles(self._root, store)
        sources = self._scan()
        if only_name is not None and (problem := sources[only_name].problem if sources else "there is no model"):
            raise StartupError(f"--model-name needs --models to hold one model, under a valid name: {problem}")
        self._entries = {name: _load_versions(name, source, self._on_cuda) for name, source in sources.items()}
        for name, source in sources.items():
            if source.problem:
                _log.warning("model %r is not served: %r", name, source.problem)
            for version in self._entries[name].models:
                if unlinked := self.problem(name, version):
                    _log.warning("version %d of pipeline %r cannot run: %r", version, name, unlinked)

    def _scan(self) -> dict[str, Source]:
        return scan(self._root, self._only_name) if self._root is not None and self._root.exists() else {}

    def find(self, name: str, version: str | None) -> tuple[int, Model]:
        """A loaded version of a model, by default the highest."""
        return self._find_among(self._entries, name, version)

    def problem(self, name: str, version: int, entries: Mapping[str, _Entry] | None = None) -> str | None:
        """Why a loaded version cannot run: a saved pipeline may name a model that is gone, or itself."""
        entries = entries or dict(self._entries)
        try:
            if isinstance(model := self._find_among(entries, name, str(version))[1], SavedPipeline):
                linked(name, version, model, partial(self._find_among, entries))
        except OpError as error:
            return str(error)
        return None

    @staticmethod
    def _find_among(entries: Mapping[str, _Entry], name: str, version: str | None) -> tuple[int, Model]:
        entry = entries.get(name)
        if entry is None:
            raise NotFoundError(f"there is no model {show(name)}{suggest(name, list(entries))}")
        if not entry.models:
            raise NotFoundError(f"model {show(name)} is not served: {entry.idle_reason}")
        number = (
            max(entry.models) if version is None else {str(n): n for n in (*entry.models, *entry.failures)}.get(version)
        )
        if number is None:
            raise NotFoundError(f"model {name!r} has no version {show(version)}; it has {sorted(entry.models)}")
        if number not in entry.models:
            raise NotFoundError(f"version {number} of model {name!r} is not served: {entry.failures[number]}")
        return number, entry.models[number]

    def versions(self, name: str) -> list[int]:
        return sorted(self._entries.get(name, _Entry()).models)

    def load(self, name: str) -> None:
        """Load or reload the model and the table files of a name. If that fails, what was served stays served."""
        with self._loading:
            sources = self._scan()
            has_tables = bool(self._tables.paths(name))
            if name not in sources and not has_tables:
                raise NotFoundError(f"the models folder has no model or table {show(name)}{suggest(name, sources)}")
            if name in sources:
                self._load_model(name, sources[name])
            if has_tables and (problem := self._tables.load(name)):
                raise InvalidArgumentError(f"table {show(name)} did not load: {problem}")

    def _load_model(self, name: str, source: Source) -> None:
        old, new = self._entries.get(name, _Entry()), _load_versions(name, source, self._on_cuda)
        highest = max(source.files, default=0)
        if highest in new.models and (unlinked := self.problem(name, highest, {**self._entries, name: new})):
            new = new._replace(failures={**new.failures, highest: unlinked}, idle_reason=unlinked)
        if problem := source.problem or new.failures.get(highest):
            self._entries[name] = new._replace(models=old.models)
            raise InvalidArgumentError(f"model {show(name)} did not load: {problem}")
        kept = {version: model for version, model in old.models.items() if version in new.failures}
        self._entries[name] = new._replace(models={**kept, **new.models})

    def unload(self, name: str) -> None:
        """Requests under way keep their reference, so they finish."""
        with self._loading:
            had_tables = self._tables.unload(name) or self._tables.paths(name)
            if name in self._entries or name in self._scan():
                self._entries[name] = _Entry(idle_reason="unloaded")
            elif not had_tables:
                raise NotFoundError(f"there is no model or table {show(name)}")

    def index(self) -> Iterator[dict[str, str]]:
        """Every version that is served or lies in the folder, with its state."""
        sources, entries = self._scan(), dict(self._entries)
        for name in sorted({*sources, *entries}):
            source, entry = sources.get(name, Source({})), entries.get(name, _Entry())
            for version in sorted({*source.files, *entry.models}):
                idle = "not loaded" if entry.models or entry.failures else entry.idle_reason
                problem = self.problem(name, version, entries) if version in entry.models else idle
                reason = entry.failures.get(version, problem or "")
                state = "UNAVAILABLE" if problem else "READY"
                yield {"name": name, "version": str(version), "state": state, "reason": reason}
            if source.problem:
                yield {"name": name, "version": "", "state": "UNAVAILABLE", "reason": source.problem}
        for name, problem in self._tables.problems.items():
            yield {"name": name, "version": "", "state": "UNAVAILABLE", "reason": problem}
