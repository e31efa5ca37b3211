"""The loaded models. Requests read them without a lock, since a load replaces a model's entry whole."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from opserve._models.configuration import Configuration
from opserve._models.runnable import RunnableModel
from opserve._models.tokenizer import TokenizerModel
from opserve._pipelines.linking import Names
from opserve._pipelines.programs import Programs
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.signature import check_runnable
from opserve._repository.layout import Source, find_models, find_tables, is_pipeline, is_python, is_tokenizer
from opserve._repository.skipped import find_skipped, pointer_hint
from opserve._repository.table_files import TableFiles, with_shards
from opserve._runtime.errors import NotFoundError, StartupError
from opserve._runtime.settings import Settings
from opserve._runtime.statistics import Statistics
from opserve._storage.store import Store
from opserve._tensors.plug_ins import catalogue_with
from opserve_kernels._api import InvalidArgumentError, OpError, OpVariant, backend_named, show, suggest

Model: TypeAlias = RunnableModel | SavedPipeline
_log = logging.getLogger("opserve")


class _Entry(NamedTuple):
    """The versions of one model that loaded, and why the others did not."""

    models: Mapping[int, Model] = {}
    failures: Mapping[int, str] = {}
    problem: str | None = None  # It is set when no file could be chosen for the name.
    is_unloaded: bool = False
    unloaded: Sequence[int] = ()

    @property
    def idle_reason(self) -> str:
        if self.problem:
            return self.problem
        if self.failures:
            return list(self.failures.values())[-1]
        return "unloaded" if self.is_unloaded else "not loaded"


class Scan(NamedTuple):
    """What the folder holds: its models by name, the name of each table file, and advice on what is not served."""

    models: Mapping[str, Source] = {}
    tables: Mapping[Path, str] = {}
    skipped: Mapping[str, str] = {}

    def tables_named(self, name: str) -> list[Path]:
        return [path for path, table in self.tables.items() if table == name]

    def parts_of(self, name: str) -> list[str]:
        """Return the names of the models and the labels that an import writes for a pipeline, where they exist."""
        source = self.models.get(name)
        if source is None or not any(map(is_pipeline, source.files.values())):
            return []
        parts = [f"{name}.{part}" for part in ("tokenizer", "model", "labels")]
        return [part for part in parts if part in self.models or self.tables_named(part)]


def _open(name: str, path: Path, settings: Settings, configuration: Configuration) -> Model:
    if not settings.allow_code and (is_python(path) or configuration.settings.custom_op_libraries):
        what = "Python" if is_python(path) else "custom_op_libraries"
        raise ValueError(f"{what} is code, which runs only in a server that was started with --allow-code")
    if is_python(path):
        from opserve._models.python.model import PythonModel

        return PythonModel(name, path, configuration)
    if is_tokenizer(path):
        return TokenizerModel(path, configuration.prompts)
    if is_pipeline(path):
        return SavedPipeline(path, configuration)
    from opserve._models.onnx_model import OnnxModel  # A server without models starts without ONNX Runtime.

    return OnnxModel(path, backend_named(settings.backend).device, configuration)


def _load_versions(name: str, source: Source, settings: Settings) -> _Entry:
    models = {}
    failures = {}
    if source.problem:
        _log.warning("model %r is not served: %r", name, source.problem)
    for version, path in sorted(source.files.items()):
        try:
            started = time.monotonic()
            models[version] = _open(name, path, settings, source.configuration)
            _log.info("loaded version %d of model %r in %.2f s", version, name, time.monotonic() - started)
        except Exception as error:
            failures[version] = f"{path.name}: {pointer_hint(path) or error}"
            _log.warning("version %d of model %r did not load: %r", version, name, failures[version])
    for warning in dict.fromkeys(warning for model in models.values() for warning in model.warnings):
        _log.warning("model %r: %r", name, warning)
    return _Entry(models, failures, source.problem)


def _find(entries: Mapping[str, _Entry], name: str, version: str | None) -> tuple[int, Model]:
    entry = entries.get(name)
    if entry is None:
        raise NotFoundError(f"there is no model {show(name)}{suggest(name, list(entries))}")
    if not entry.models:
        raise NotFoundError(f"model {show(name)} is not served: {entry.idle_reason}")
    numbers = {str(number): number for number in (*entry.models, *entry.failures)}
    number = max(entry.models) if version is None else numbers.get(version)
    if number is None:
        raise NotFoundError(f"model {name!r} has no version {show(version)}; it has {sorted(entry.models)}")
    if number not in entry.models:
        raise NotFoundError(f"version {number} of model {name!r} is not served: {entry.failures[number]}")
    return number, entry.models[number]


def _pipeline_fault(entries: Mapping[str, _Entry], ops: Mapping[str, OpVariant], name: str, version: int) -> str | None:
    """Return why a loaded version could answer no request, if it is a pipeline that does not fit its models."""
    model = entries[name].models.get(version)
    if isinstance(model, SavedPipeline):
        try:
            check_runnable(name, version, model, Names(partial(_find, entries), ops))
        except OpError as error:
            return str(error)
    return None


def _row(name: str, version: int | None, is_ready: bool, reason: str) -> dict[str, str]:
    state = "READY" if is_ready else "UNAVAILABLE"
    return {"name": name, "version": str(version or ""), "state": state, "reason": reason}


class Repository:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self.root = settings.models.absolute() if settings.models else None
        self._loading = threading.Lock()
        self._skipped: dict[str, str] = {}
        self._faults: dict[tuple[str, int], str] = {}
        self.is_ready = False
        self.ops = catalogue_with(settings.ops)
        self.step_names = Names(self.find, self.ops)
        self.programs = Programs(self.step_names)
        found = self.scan()
        name = settings.model_name
        if name is not None:
            problem: str | None = "; ".join(["there is no model", *found.skipped.values()])
            if name in found.models:
                problem = found.models[name].problem
            if problem:
                raise StartupError(f"--model-name needs --models to hold one model, under a valid name: {problem}")
        self._entries: dict[str, _Entry] = {}
        self.at_start = found

    def load_all(self) -> None:
        """Load what the folder held at the start. Only `is_ready` and `statistics` may be used before this ends."""
        found = self.at_start
        self._tables = TableFiles(self.root, self._store, found.tables)
        self._entries = {name: self._load(name, source) for name, source in found.models.items()}
        self._review(found)
        if not self.is_ready:
            _log.warning("the server is not ready until its models load")

    def _load(self, name: str, source: Source) -> _Entry:
        return _load_versions(name, source, self._settings)

    def scan(self) -> Scan:
        if self.root is None:
            return Scan()
        models = find_models(self.root, self._settings.model_name)
        tables = find_tables(self.root, models)
        served = with_shards(tables) | {file for source in models.values() for file in source.claimants}
        skipped = find_skipped(self.root, served, models)
        for _, advice in sorted(skipped.items() - self._skipped.items()):
            _log.warning("not served: %r", advice)
        self._skipped = skipped
        return Scan(models, tables, skipped)

    def _review(self, found: Scan) -> list[str]:
        """Check the pipelines and the readiness after a change. Return a warning for each pipeline that it broke."""
        entries = self._entries
        outdated = self.programs
        self.programs = Programs(self.step_names)
        outdated.clear()
        loaded = [(name, version) for name, entry in entries.items() for version in entry.models]
        faults = {}
        for name, version in loaded:
            fault = _pipeline_fault(entries, self.ops, name, version)
            if fault:
                faults[name, version] = fault
        warnings = [
            f"version {version} of pipeline {name!r} cannot run: {fault}"
            for (name, version), fault in sorted(faults.items() - self._faults.items())
        ]
        for warning in warnings:
            _log.warning("%r", warning)
        self._faults = faults
        # A ready server stays ready, since a bad file in a shared folder would otherwise take every replica down.
        if self._can_serve(found, {name for name, version in loaded if (name, version) not in faults}):
            self.is_ready = True
        return warnings

    def _can_serve(self, found: Scan, working: set[str]) -> bool:
        """Return whether enough has loaded for the server to be ready. `working` names the models that can run."""
        wanted = [entry for name, entry in self._entries.items() if name in found.models or entry.models]
        if not wanted:
            return True
        has_errors = bool(self._faults) or any(entry.failures or entry.problem for entry in wanted)
        if has_errors and self._settings.strict_readiness:
            return False
        tokenizers = {name for name, source in found.models.items() if source.is_tokenizer}
        if tokenizers == found.models.keys():
            return bool(working)
        return bool(working - tokenizers)  # A tokenizer that lies beside a broken model is of no use alone.

    def find(self, name: str, version: str | None) -> tuple[int, Model]:
        """Return a loaded version of a model, by default the highest."""
        if name not in self._entries:
            advice = self._skipped.get(name)
            if advice:
                raise NotFoundError(f"there is no model {show(name)}: {advice}")
        return _find(self._entries, name, version)

    def fault(self, name: str, version: int) -> str | None:
        """Return why a loaded model or pipeline cannot run, if it cannot."""
        model = self._entries.get(name, _Entry()).models.get(version)
        return model.fault if isinstance(model, RunnableModel) else self._faults.get((name, version))

    def runnable_pipelines(self) -> Iterator[tuple[str, int, SavedPipeline]]:
        for name, entry in dict(self._entries).items():
            for version, model in entry.models.items():
                if isinstance(model, SavedPipeline) and not self.fault(name, version):
                    yield name, version, model

    def has_failures(self, name: str) -> bool:
        return bool(self._entries.get(name, _Entry()).failures)

    def names(self) -> list[str]:
        return sorted(name for name, entry in dict(self._entries).items() if entry.models)

    def versions(self, name: str) -> list[int]:
        return sorted(self._entries.get(name, _Entry()).models)

    def statistics(self) -> Iterator[tuple[str, int, Statistics | None]]:
        """Yield each known version with its statistics, which are None unless it is loaded."""
        for name, entry in sorted(dict(self._entries).items()):
            for version in sorted({*entry.models, *entry.failures, *entry.unloaded}) or [0]:
                yield name, version, entry.models[version].statistics if version in entry.models else None

    def load(self, name: str) -> list[str]:
        """Load or reload the model, the tables and the parts of a name. If that fails, what was served stays served.

        A model loads even if it breaks a pipeline, whose own new version may need it. The warnings name those.
        """
        with self._loading:
            found = self.scan()
            if name not in found.models and not found.tables_named(name):
                hint = f": {found.skipped[name]}" if name in found.skipped else suggest(name, found.models)
                raise NotFoundError(f"the models folder has no model or table {show(name)}{hint}")
            names = [*found.parts_of(name), name]
            # They change all at once, since a new tokenizer would feed the old model wrong ids.
            fresh: dict[str, _Entry] = {}
            for each in names:
                if each in found.models:
                    fresh[each] = self._loaded_entry(each, found.models[each], fresh)
            self._entries = self._entries | fresh
            tables = {each: found.tables_named(each) for each in names}
            problems = {each: self._tables.load(each, files) for each, files in tables.items() if files}
            warnings = self._review(found)
            for each, problem in problems.items():
                if problem:
                    raise InvalidArgumentError(f"table {show(each)} did not load: {problem}")
            return warnings

    def _loaded_entry(self, name: str, source: Source, parts: Mapping[str, _Entry]) -> _Entry:
        """Load a model, without serving it yet. If that fails, note why beside what is served, and raise an error."""
        old = self._entries.get(name, _Entry())
        new = self._load(name, source)
        highest = max(source.files, default=0)
        fault = _pipeline_fault({**self._entries, **parts, name: new}, self.ops, name, highest)
        if fault:
            _log.warning("version %d of pipeline %r did not load: %r", highest, name, fault)
            # The fault may lie in another model, so a version that is already served is not marked as failed.
            if highest not in old.models:
                new = new._replace(failures={**new.failures, highest: fault})
        problem = source.problem or fault or new.failures.get(highest)
        if problem:
            self._entries[name] = new._replace(models=old.models)
            raise InvalidArgumentError(f"model {show(name)} did not load: {problem}")
        kept = {version: model for version, model in old.models.items() if version in new.failures}
        return new._replace(models={**kept, **new.models})

    def unload(self, name: str) -> list[str]:
        """Stop serving a name, and return warnings as `load` does. Requests under way still finish."""
        with self._loading:
            found = self.scan()
            had_tables = self._tables.unload(name) or found.tables_named(name)
            if name in self._entries or name in found.models:
                self._entries[name] = _Entry(is_unloaded=True, unloaded=self.versions(name))
            elif not had_tables:
                raise NotFoundError(f"there is no model or table {show(name)}")
            _log.info("unloaded %r", name)
            return self._review(found)

    def index(self) -> Iterator[dict[str, str]]:
        """List every version that is served or lies in the folder, and then whatever else is not served."""
        found = self.scan()
        entries = dict(self._entries)
        for name in sorted({*found.models, *entries}):
            source = found.models.get(name, Source({}))
            entry = entries.get(name, _Entry())
            for version in sorted({*source.files, *entry.models}):
                model = entry.models.get(version)
                if model is None:
                    idle = "unloaded" if entry.is_unloaded else "not loaded"
                    yield _row(name, version, False, entry.failures.get(version, idle))
                else:
                    fault = self.fault(name, version)
                    reason = fault or entry.failures.get(version, "; ".join(model.warnings))
                    yield _row(name, version, not fault, reason)
            if source.problem:
                yield _row(name, None, False, source.problem)
        idle_tables = [
            (name, f"{path.name}: not loaded") for path, name in found.tables.items() if not self._tables.has(path)
        ]
        hidden = [(name, "a stored tensor of the same name hides it") for name in self._store.hidden_files()]
        for name, reason in (*self._tables.problems.items(), *idle_tables, *hidden, *found.skipped.items()):
            yield _row(name, None, False, reason)
