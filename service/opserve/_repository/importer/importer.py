"""Builds a model's files in a hidden folder, checks their answers, and only then moves them into place."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from opserve._models.onnx_graph import read_graph
from opserve._repository.importer.check import Tensors, check, lone_answers, samples_for
from opserve._repository.importer.choices import Choices
from opserve._repository.importer.facts import Facts, read_facts
from opserve._repository.importer.files import write_files
from opserve._repository.importer.graph import Graph, ports_of, precision_of
from opserve._repository.importer.library_files import link_safe_files, why_library_cannot_load
from opserve._repository.importer.onnx_copy import copy_onnx
from opserve._repository.importer.source import CannotImportError, Source
from opserve._repository.layout import entries, name_of
from opserve._runtime.names import model_name_problem
from opserve_kernels._api import OpError

if TYPE_CHECKING:
    from opserve._repository.importer.library import Library

Say: TypeAlias = Callable[[str], object]
# This serves a models folder, through a function from a model's name and inputs to its outputs.
Serve: TypeAlias = Callable[[Path], AbstractContextManager[Callable[[str, Tensors], Tensors]]]


class _Import:
    def __init__(self, name: str, facts: Facts, hidden: Path, serve: Serve, say: Say) -> None:
        self.stage = hidden / "models"
        self._name = name
        self._facts = facts
        self._library_folder = hidden / "library"
        self._path = self.stage / f"{name}.model" / "model.onnx"
        self._serve = serve
        self._say = say
        self._expected: list[Tensors] | None = None

    def _open_library(self) -> "Library":
        """Load the model in its library, and note the answers that it gives."""
        problem = why_library_cannot_load(self._facts.source)
        if problem:
            raise CannotImportError(problem)
        self._say("Loading it in its own library")
        from opserve._repository.importer.library import open_library  # Importing PyTorch takes seconds.

        link_safe_files(self._facts.source, self._library_folder)
        library = open_library(self._facts, self._library_folder)
        samples = samples_for(self._facts, library.preprocessing(self._path))
        try:
            self._expected = [lone_answers(library.answer, sample) for sample in samples]
        except (RuntimeError, TypeError, ValueError) as error:
            raise CannotImportError(f"its library does not run it for this task: {error}") from None
        return library

    def _try(self, write_graph: Callable[[], Graph]) -> None:
        shutil.rmtree(self.stage, ignore_errors=True)
        self._path.parent.mkdir(parents=True)
        graph = write_graph()
        model = read_graph(self._path)
        precision = precision_of(model)
        write_files(self.stage, self._name, self._facts, graph, *ports_of(model))
        del model
        self._say("Checking its answers")
        samples = samples_for(self._facts, graph)
        try:
            with self._serve(self.stage) as infer:
                difference = check(partial(infer, self._name), samples, self._expected, precision)
        except OpError as error:
            raise CannotImportError(f"it does not run: {error}") from None
        if self._expected is None:
            self._say(f"A batch and its lone rows differ by at most {difference:.1e}; its library was not at hand")
        else:
            self._say(f"It differs from its library by at most {difference:.1e}")
        if graph.tokenizer is not None:
            self._say(f"Text is cut after {graph.tokenizer.truncation['max_length']} tokens")

    def _from_onnx(self, library: "Library | None") -> None:
        self._say("Fetching its ONNX file")
        preprocessing = library.preprocessing(self._path) if library else None
        self._try(partial(copy_onnx, self._facts, self._path, preprocessing))

    def _without_library(self, obstacle: CannotImportError) -> None:
        if not self._facts.source.onnx_names:
            raise CannotImportError(f"it has no ONNX file, and cannot be exported: {obstacle}")
        try:
            self._from_onnx(None)
        except CannotImportError as error:
            raise CannotImportError(f"{error}\nNor can it be exported: {obstacle}") from None

    def build(self) -> None:
        """Take the model's ONNX file if that gives the right answers, and otherwise export it."""
        choices = self._facts.choices
        try:
            library = self._open_library()
        except CannotImportError as obstacle:
            self._without_library(obstacle)
            return
        if choices.file:
            self._from_onnx(library)
            return
        if self._facts.source.onnx_names and choices.precision != "fp16":
            try:
                self._from_onnx(library)
                return
            except CannotImportError as error:
                self._say(f"Its ONNX file is passed over: {error}")
        self._say("Exporting it to ONNX")
        try:
            self._try(partial(library.export, self._path))
        except CannotImportError as error:
            advice = "leave out --precision fp16" if choices.precision == "fp16" else "it needs a pipeline of your own"
            raise CannotImportError(f"{error}; {advice}") from None


def _move_in(files: Sequence[Path], folder: Path) -> None:
    moved = []
    try:
        for file in files:
            moved.append(file.rename(folder / file.name))
    except BaseException:
        for path in moved:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        raise


def check_name_is_free(models: Path, name: str) -> None:
    problem = model_name_problem(name) or model_name_problem(f"{name}.tokenizer")
    if problem:
        raise CannotImportError(f"{name!r} cannot name a model: {problem}; give --name")
    ours = {name + suffix for suffix in ("", ".model", ".tokenizer", ".labels", ".opserve", ".tokenizer.opserve")}
    taken = [entry.name for entry in entries(models) if name_of(entry) in ours]
    if taken:
        raise CannotImportError(f"{models} already has {', '.join(taken)}; remove that, or give another --name")


def import_into(models: Path, name: str, source: Source, choices: Choices, serve: Serve, say: Say) -> str:
    """Import a model, and return its task."""
    facts = read_facts(source, choices)
    models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=models) as hidden:  # Servers pass over hidden entries.
        work = _Import(name, facts, Path(hidden), serve, say)
        work.build()
        check_name_is_free(models, name)
        files = sorted(work.stage.iterdir(), key=lambda file: file.name.endswith(".pipeline.json"))
        _move_in(files, models)  # The pipeline comes last, so that it never lacks a part.
    say(f"Wrote {', '.join(file.name for file in files)} in {models}")
    return facts.task
