"""Builds a model's files in a hidden folder, checks that they load, and only then moves them into place."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from onnx.external_data_helper import ExternalDataInfo

from opserve._models.configuration import Configuration
from opserve._models.onnx_graph import read_graph
from opserve._models.onnx_model import OnnxModel
from opserve._models.onnx_weights import external_tensors
from opserve._models.runnable import RunnableModel
from opserve._models.settings import within_folder
from opserve._models.signature import Port
from opserve._models.tokenizer import TokenizerModel
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.signature import check_runnable
from opserve._repository.importer import facts
from opserve._repository.importer.recipes import Recipe
from opserve._repository.importer.source import CannotImportError, Source
from opserve._repository.layout import entries, name_of
from opserve._runtime.errors import NotFoundError
from opserve._runtime.names import model_name_problem

_BATCH = 32


class Choices(NamedTuple):
    """The command's flags. Those that are None are read from the model's files."""

    file: str | None = None
    task: str | None = None
    pooling: str | None = None
    max_length: int | None = None


def _write_json(path: Path, document: dict[str, Any]) -> None:
    """Write a JSON object. A list of objects, such as a pipeline's steps, gets one line for each."""
    members = []
    for name, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            text = "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        else:
            text = json.dumps(value)
        members.append(f'  "{name}": {text}')
    path.write_text("{\n" + ",\n".join(members) + "\n}\n")


def _copy_model(source: Source, name: str, folder: Path) -> None:
    """Copy an ONNX file and its external weights."""
    folder.mkdir()
    path = Path(shutil.copyfile(source.file(name), folder / "model.onnx"))
    try:
        model = read_graph(path)
    except Exception as error:
        raise CannotImportError(f"{name} is not an ONNX file: {error}") from None
    for location in {within_folder(ExternalDataInfo(tensor).location) for tensor, _ in external_tensors(model)}:
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.file(str(PurePosixPath(name).parent / location)), folder / location)


def _batching(inputs: Sequence[Port], outputs: Sequence[Port], pad_id: int | None) -> dict[str, Any]:
    if pad_id is None or all(port.name != "attention_mask" for port in inputs):
        return {"max_batch_size": _BATCH}
    pad = {port.name: pad_id if port.name == "input_ids" else 0 for port in inputs}
    trim = [port.name for port in outputs if len(port.shown_shape) == 3 and port.shown_shape[1] < 0]
    return {"max_batch_size": _BATCH, "pad": pad, "trim": trim}


def _check_runs(name: str, pipeline: Path, parts: dict[str, RunnableModel]) -> None:
    def find(wanted: str, version: str | None) -> tuple[int, RunnableModel]:
        if wanted not in parts:
            raise NotFoundError(wanted)
        return 1, parts[wanted]

    check_runnable(name, 1, SavedPipeline(pipeline, Configuration()), find)


def _build(source: Source, stage: Path, name: str, choices: Choices, say: Callable[[str], object]) -> str:
    def at(suffix: str) -> Path:
        return stage / f"{name}.{suffix}"

    onnx_name = source.onnx_name(choices.file)
    task = choices.task
    if not task:
        task = "embed" if choices.pooling else facts.task_of(source)
    if (choices.pooling and task != "embed") or (choices.max_length and task == "classify-image"):
        raise CannotImportError(f"the task {task} takes no {'--pooling' if choices.pooling else '--max-length'}")
    pooling = choices.pooling
    if task == "embed" and not pooling and not facts.has_layers_after_pooling(source):
        pooling = facts.pooling_of(source)
    tokenizer = None if task == "classify-image" else facts.tokenizer_of(source, choices.max_length)
    say(f"Fetching {onnx_name}")
    _copy_model(source, onnx_name, at("model"))
    say("Checking that it loads")
    model = OnnxModel(at("model") / "model.onnx", None, Configuration())
    dynamic_axes = 2 if tokenizer else 1
    if any(size != -1 for port in model.inputs for size in port.shown_shape[:dynamic_axes]):
        raise CannotImportError(f"{onnx_name} takes a fixed batch or length; export it with dynamic axes")
    recipe = Recipe(name, model.inputs, model.outputs)
    parts: dict[str, RunnableModel] = {f"{name}.model": model}
    if tokenizer is None:
        source.file("preprocessor_config.json")  # This raises an error if it is missing, which `json` does not.
        recipe.read_images(source.json("preprocessor_config.json"))
    else:
        tokenizer.save(str(at("tokenizer.json")))
        parts[f"{name}.tokenizer"] = TokenizerModel(at("tokenizer.json"))
        texts = ["text", "text_pair"] if task == "rerank" else ["text"]
        recipe.read_text(*texts)
    if task == "embed":
        recipe.embed(pooling)
    elif task == "rerank":
        recipe.rerank()
    else:
        is_multi_label = source.json("config.json").get("problem_type") == "multi_label_classification"
        labels = recipe.classify(facts.labels_of(source), is_multi_label)
        at("labels.txt").write_text("".join(f"{label}\n" for label in labels), "utf-8")
    pad_id = tokenizer.padding["pad_id"] if tokenizer else None
    settings = _batching(model.inputs, model.outputs, pad_id)
    _write_json(at("model") / "opserve.json", settings)
    _write_json(at("pipeline.json"), recipe.document)
    _check_runs(name, at("pipeline.json"), parts)
    return task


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
    ours = {name + suffix for suffix in ("", ".model", ".tokenizer", ".labels", ".opserve")}
    taken = [entry.name for entry in entries(models) if name_of(entry) in ours]
    if taken:
        raise CannotImportError(f"{models} already has {', '.join(taken)}; remove that, or give another --name")


def import_into(models: Path, name: str, source: Source, choices: Choices, say: Callable[[str], object]) -> str:
    """Import a model, and return its task."""
    models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=models) as hidden:  # Servers pass over hidden entries.
        task = _build(source, Path(hidden), name, choices, say)
        check_name_is_free(models, name)
        files = sorted(Path(hidden).iterdir(), key=lambda file: file.name.endswith(".pipeline.json"))
        _move_in(files, models)  # The pipeline comes last, so that it never lacks a part.
    say(f"Wrote {', '.join(file.name for file in files)} in {models}")
    return task
