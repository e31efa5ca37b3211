"""Writes the files around an imported graph: its settings, its tokenizer or labels, and its pipeline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opserve._models.signature import Port
from opserve._repository.importer.choices import EMBEDDING_TASKS
from opserve._repository.importer.facts import Facts
from opserve._repository.importer.graph import Graph
from opserve._repository.importer.recipes import Recipe

_IMAGE_BATCH = 32
_TEXT_BATCH = 1024  # What bounds a run of text is its positions, and that bound depends on the device.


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


def _batching(inputs: Sequence[Port], outputs: Sequence[Port], tokenizer: Any) -> dict[str, Any]:
    if tokenizer is None:
        return {"max_batch_size": _IMAGE_BATCH}
    pad = {port.name: 0 for port in inputs if port.name != "prompt_length"}
    pad["input_ids"] = tokenizer.padding["pad_id"]
    trim = [port.name for port in outputs if len(port.shown_shape) == 3 and port.shown_shape[1] < 0]
    return {"max_batch_size": _TEXT_BATCH, "pad": pad, "trim": trim}


def write_files(stage: Path, name: str, facts: Facts, graph: Graph, inputs: list[Port], outputs: list[Port]) -> None:
    task = facts.task
    recipe = Recipe(name, inputs, outputs)
    if graph.preparation is not None:
        recipe.read_images(graph.preparation)
    else:
        graph.tokenizer.save(str(stage / f"{name}.tokenizer.json"))
        if facts.prompts.prompts:
            _write_json(stage / f"{name}.tokenizer.opserve.json", facts.prompts.model_dump(exclude_none=True))
        recipe.read_text(["text", "text_pair"] if task == "rerank" else ["text"], graph.first_position)
    if task in EMBEDDING_TASKS:
        recipe.embed(graph.needs_normalizing)
    elif task == "rerank":
        recipe.rerank()
    elif task == "regress-text":
        recipe.regress()
    else:
        labels = recipe.classify(facts.labels, facts.is_multi_label)
        (stage / f"{name}.labels.txt").write_text("".join(f"{label}\n" for label in labels), "utf-8")
    if task in ("embed", "rerank"):
        recipe.count_tokens()
    if graph.tokenizer is not None:
        recipe.report_truncation()
    _write_json(graph.path.with_name("opserve.json"), _batching(inputs, outputs, graph.tokenizer))
    _write_json(stage / f"{name}.pipeline.json", recipe.document)
