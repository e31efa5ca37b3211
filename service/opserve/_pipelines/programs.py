"""Turns pipelines into programs, and caches the recent ones by their content."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from opserve._pipelines.definition import Definition, read_definition
from opserve._pipelines.fusion import fuse
from opserve._pipelines.linking import Names, Program, link
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import ModelStep
from opserve._runtime.messages import choose_outputs
from opserve._storage.formats.request_json import parse_request_json

_MAX_KEPT_BYTES = 1 << 14


class Usage(NamedTuple):
    """What a request gives to a pipeline, and wants from it."""

    inputs: tuple[str, ...]
    has_unnamed_input: bool
    outputs: tuple[str, ...]
    fuse: bool


class Linked(NamedTuple):
    program: Program
    meaning: Any  # This identifies the pipeline, so that a retried write can be matched to its first try.


def _free_names(definition: Definition) -> Sequence[str]:
    """Return the inputs, in the order in which they are declared or first used."""
    if definition.ports is not None:
        return [port.name for port in definition.ports]
    steps = {step.name for step in definition.steps}
    names = []
    for step in definition.steps:
        for argument in step.args.values():
            values = argument.values() if isinstance(argument, dict) else [argument]
            for value in values:
                if isinstance(value, str) and value.startswith("$") and value[1:].partition(".")[0] not in steps:
                    names.append(value[1:])
    return names


class Programs:
    """A cache of programs. A program holds its models, so the repository makes a new cache whenever they change."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._cached = lru_cache(maxsize=256)(self._link)

    def clear(self) -> None:
        """Release the models now, rather than at the next garbage collection."""
        self._cached.cache_clear()

    def saved(self, name: str, version: int, saved: SavedPipeline, usage: Usage) -> Linked:
        return self._cached((name, version, saved), usage)

    def sent(self, document: Any, usage: Usage, text_bytes: int) -> Linked:
        if isinstance(document, str):
            document = parse_request_json(document.encode(errors="replace"))
        if text_bytes > _MAX_KEPT_BYTES:  # What makes it long is data, which will differ next time.
            return self._link_sent(document, usage)
        return self._cached(json.dumps(document), usage)

    def _link(self, source: str | tuple[str, int, SavedPipeline], usage: Usage) -> Linked:
        if isinstance(source, str):
            return self._link_sent(json.loads(source), usage)
        name, version, saved = source
        program = self._program(saved.definition, usage, f"{name}/{version}")
        program.saved_bytes += saved.text_bytes
        return Linked(program, name)

    def _link_sent(self, document: Any, usage: Usage) -> Linked:
        definition = read_definition(document)
        steps = [(step.name, step.op, step.model or step.table, step.version, step.args) for step in definition.steps]
        return Linked(self._program(definition, usage, None), [steps, definition.outputs])

    def _program(self, definition: Definition, usage: Usage, saved_as: str | None) -> Program:
        input_names = list(usage.inputs)
        if usage.has_unnamed_input:  # It stands for the first input that the request does not name.
            input_names += [name for name in _free_names(definition) if name not in usage.inputs][:1]
        program = link(definition, input_names, self._names, saved_as)
        program.outputs = {name: program.outputs[name] for name in choose_outputs(usage.outputs, [*program.outputs])}
        if usage.fuse:
            fuse(program)
        program.last_readers = {slot: step for step in program.steps for slot in step.operands.values()}
        program.last_readers |= dict.fromkeys(program.outputs.values())
        for step in program.steps:
            if isinstance(step, ModelStep):
                step.wanted = [name for name, slot in step.results.items() if slot in program.last_readers]
                step.wanted = step.wanted or list(step.results)
        return program
