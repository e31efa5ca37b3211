"""Resolves a definition's names into one flat list of steps over numbered slots. Saved pipelines are inlined."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, check_inputs
from opserve._pipelines.definition import MAX_STEPS, Definition, StepDefinition
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import ModelStep, OpStep, SignatureStep, Step
from opserve._pipelines.table_step import VERSION, TableStep
from opserve._runtime.names import OP_MODEL_PREFIX, check_tensor_name, name_problem, stored_table_name, table_and_verb
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._tables.calls import check_controls
from opserve._tables.filters import references_in
from opserve._tables.references import SIGILS, reference_in
from opserve._tables.verbs import KEY_ARGUMENTS, find_verb, with_flat_columns
from opserve._tensors.controls import expected_version, out_name, resident_name
from opserve._tensors.writes import written_name
from opserve_client._wire.table_values import COLUMN_PREFIX, VALID_PREFIX
from opserve_kernels._api import (
    InvalidArgumentError,
    OpError,
    OpVariant,
    TooLargeError,
    backend_named,
    check_given,
    find_op,
    show,
    suggest,
    with_declared_names,
)

_MAX_DEPTH = 16


class Names(NamedTuple):
    """What a step's `model` and `op` may name."""

    find_model: Callable[[str, str | None], tuple[int, RunnableModel | SavedPipeline]]
    ops: Mapping[str, OpVariant]


@dataclass(slots=True)
class FinalWrite:
    """The write that a program's last step makes."""

    name: str
    in_place: bool
    if_version: int | None
    is_table: bool = False


@dataclass(slots=True)
class Program:
    """Steps over numbered slots. `inputs`, `residents` and `outputs` give the slots of those by name."""

    inputs: dict[str, int] = field(default_factory=dict)
    residents: dict[str, int] = field(default_factory=dict)
    first_readers: dict[str, str] = field(default_factory=dict)  # A missing resident tensor is blamed on this step.
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)
    write: FinalWrite | None = None
    last_readers: dict[int, Step | None] = field(default_factory=dict)  # An output's slot has None.
    models: dict[str, None] = field(default_factory=dict)  # This has "name:version" of each model that a step names.
    uses_device: bool = False  # A step names a back end that has a device.
    saved_bytes: int = 0  # This is the length of the saved pipelines that it includes.

    @property
    def tables(self) -> list[str]:
        """Return the stored name of each step's table."""
        return [step.table for step in self.steps if isinstance(step, TableStep)]

    @property
    def has_models(self) -> bool:
        return any(isinstance(step, ModelStep) for step in self.steps)

    @property
    def client_steps_end(self) -> int:
        """Return how many steps there are up to the last model that takes `client`. They must hold no lock."""
        ends = (at + 1 for at, step in enumerate(self.steps) if isinstance(step, ModelStep) and step.model.takes_client)
        return max(ends, default=0)

    def input_ports(self) -> Iterator[tuple[str, Port]]:
        """Yield the name of an input with each port, of a model or of a saved pipeline, that it goes straight to."""
        names = {slot: name for name, slot in self.inputs.items()}
        for step in self.steps:
            if not isinstance(step, ModelStep | SignatureStep):
                continue
            for port in step.ports:
                if port.name in step.operands and step.operands[port.name] in names:
                    yield names[step.operands[port.name]], port

    @property
    def updates_rows_only(self) -> bool:
        """Return whether the last step updates rows of a tensor that nothing else reads, not even as its result."""
        if self.write and self.write.is_table:
            step = self.steps[-1]
            return self.tables.count(self.write.name) == 1 and not (isinstance(step, TableStep) and step.has_filter)
        if self.write is None:
            return False
        last = self.steps[-1]
        if not isinstance(last, OpStep) or last.allocates:
            return False
        used = [*self.outputs.values(), *(slot for step in self.steps for slot in step.operands.values())]
        return used.count(self.residents[self.write.name]) == 1 and last.results["out"] not in used


def in_step(label: str, error: OpError) -> OpError:
    """Return the error with a step's label in front of its message."""
    return type(error)(f"{label}: {error}") if label else error


def step_path(label: str) -> str:
    """Return the names in a step's label, as in `embed.tokenizer` for a step within a saved pipeline."""
    return label.replace("': step '", ".").removeprefix("step '").removesuffix("'")


def _without(step: StepDefinition, references: Sequence[str]) -> StepDefinition:
    """Return a step without the arguments that refer to optional inputs which were left out."""
    if not references:
        return step
    spellings = [*references, *({"ref": each} for each in references)]
    args = {name: value for name, value in step.args.items() if value not in spellings}
    return step.model_copy(update={"args": args})


class _Scope:
    """The names that one pipeline's references can use."""

    def __init__(self, inputs: Mapping[str, int], free_slots: Iterator[int]) -> None:
        self.inputs = inputs
        self._free_slots = free_slots
        self.steps: dict[str, dict[str, int]] = {}
        self.giving_columns: set[str] = set()  # Only the run can tell which columns these steps have.

    def has(self, reference: str) -> bool:
        return reference in self.inputs or reference.partition(".")[0] in self.steps

    def slot(self, reference: str) -> int:
        if reference in self.inputs:
            return self.inputs[reference]
        name, dot, output = reference.partition(".")
        if name not in self.steps:
            hint = suggest(name, [*self.inputs, *self.steps])
            raise InvalidArgumentError(f"{show('$' + reference)} is no input and no earlier step{hint}")
        results = self.steps[name]
        if name in self.giving_columns and output.startswith((COLUMN_PREFIX, VALID_PREFIX)):
            return results.setdefault(output, next(self._free_slots))
        if not dot and len(results) == 1 and name not in self.giving_columns:
            return next(iter(results.values()))
        if not dot or output not in results:
            outputs = list(results)
            if name in self.giving_columns:
                outputs.append("columns.NAME")
            choices = ", ".join(f"${name}.{each}" for each in outputs) or "nothing"
            raise InvalidArgumentError(f"{show('$' + reference)} names no one output; step {name!r} gives {choices}")
        return results[output]


class _Linker:
    def __init__(self, names: Names, input_names: Iterable[str]) -> None:
        self._names = names
        self._slots = itertools.count()
        self._step_count = 0
        self.program = Program(self._new_slots(input_names))

    def _new_slots(self, names: Iterable[str]) -> dict[str, int]:
        return dict(zip(names, self._slots, strict=False))

    def _reference(self, value: Any, scope: _Scope, label: str) -> int | None:
        if type(value) is not str:
            return None
        name = resident_name(value)
        if name is None:
            return scope.slot(value[1:]) if value.startswith("$") else None
        check_tensor_name(name)
        self.program.first_readers.setdefault(name, label)
        return self._resident_slot(name)

    def _resident_slot(self, name: str) -> int:
        if name not in self.program.residents:
            self.program.residents[name] = next(self._slots)
        return self.program.residents[name]

    def _guessed_slot(self, text: str, scope: _Scope) -> int | None:
        """Return the slot of what a bare string would name, if it turns out not to be text."""
        name = text[1:]
        if text.startswith("@"):
            return None if name_problem(name) else self._resident_slot(name)
        return scope.slot(name) if scope.has(name) else None

    def _take_table_operands(
        self, literals: dict[str, Any], scope: _Scope, label: str
    ) -> tuple[dict[str, int], dict[str, str]]:
        """Do as `_take_operands`, and also return the bare strings that may yet be text."""
        wanted = []
        for name, value in literals.items():
            reference = reference_in(value)
            if reference:
                wanted.append((name, reference.target, name in KEY_ARGUMENTS and not reference.is_explicit))
        if reference_in(literals.get("filter")) is None:
            wanted += [
                (each.target, each.target, not each.is_explicit) for each in references_in(literals.get("filter"))
            ]
        operands = {}
        guesses = {}
        for name, target, is_guess in wanted:
            slot = self._guessed_slot(target, scope) if is_guess else self._reference(target, scope, label)
            if slot is None:
                continue
            operands[name] = slot
            if is_guess:
                guesses[name] = target
            if name in literals:
                literals[name] = None
        return operands, guesses

    def _required_reference(self, what: str, value: Any, scope: _Scope, label: str) -> int:
        slot = self._reference(value, scope, label)
        if slot is None:
            raise InvalidArgumentError(f'{what} must be a reference, "$name" or "@name", not {show(value)}')
        return slot

    def _take_operands(self, literals: dict[str, Any], scope: _Scope, label: str) -> dict[str, int]:
        """Return the slots of the arguments that are references, and set those to None in `literals`."""
        operands = {}
        for name, value in list(literals.items()):
            slot = self._reference(value, scope, label)
            if slot is not None:
                operands[name] = slot
                literals[name] = None
        return operands

    def link(
        self, definition: Definition, inputs: dict[str, int], label: str, within: tuple[str, ...]
    ) -> dict[str, int]:
        """Append a pipeline's steps, and return its outputs. `within` names the saved pipelines that it lies in."""
        if definition.ports is not None:
            check_inputs(definition.ports, dict.fromkeys(inputs))
            self.program.steps.append(SignatureStep(label, inputs, {}, definition.ports))
        scope = _Scope(inputs, self._slots)
        left_out = [f"${port.name}" for port in definition.ports or () if port.name not in inputs]
        for written in definition.steps:
            step = _without(written, left_out)
            try:
                if step.name in scope.steps or step.name in inputs:
                    raise InvalidArgumentError("an input or an earlier step has the same name")
                step_label = f"{label}: step {step.name!r}" if label else f"step {step.name!r}"
                scope.steps[step.name] = self._step(step, scope, step_label, within)
            except OpError as error:
                raise in_step(f"step {step.name!r}", error) from None
        return {
            name: self._required_reference(f"output {show(name)}", value, scope, label)
            for name, value in definition.outputs.items()
        }

    def _step(self, step: StepDefinition, scope: _Scope, label: str, within: tuple[str, ...]) -> dict[str, int]:
        self._step_count += 1
        if self._step_count > MAX_STEPS:
            raise TooLargeError(f"with those of saved pipelines, there are more steps than the limit of {MAX_STEPS}")
        if self.program.write is not None:
            raise InvalidArgumentError(f"only the last step may write, but {self.program.steps[-1].label} does")
        if step.table is not None:
            return self._table_step(step, step.table, step.op or "", scope, label)
        parts = table_and_verb(step.model or "")
        if parts:
            return self._table_step(step, *parts, scope, label)
        if step.model is None or step.model.startswith(OP_MODEL_PREFIX):
            return self._op_step(step, scope, label)
        version, model = self._names.find_model(step.model, step.version)
        self.program.models[f"{step.model}:{version}"] = None
        operands = {
            name: self._required_reference(show(name), value, scope, label) for name, value in step.args.items()
        }
        if not isinstance(model, SavedPipeline):
            check_inputs([*model.inputs, *model.optional_inputs], dict.fromkeys(operands))
            results = self._new_slots(port.name for port in model.outputs)
            self.program.steps.append(ModelStep(label, operands, results, model))
            return results
        path = (*within, f"{step.model}/{version}")
        if path[-1] in within:
            raise InvalidArgumentError(f"saved pipelines form a cycle: {' -> '.join(path)}")
        if len(path) > _MAX_DEPTH:
            raise TooLargeError(f"saved pipelines are nested more than {_MAX_DEPTH} deep")
        self.program.saved_bytes += model.text_bytes
        return self.link(model.definition, operands, label, path)

    def _op_step(self, step: StepDefinition, scope: _Scope, label: str) -> dict[str, int]:
        op_name = step.op if step.model is None else step.model.removeprefix(OP_MODEL_PREFIX)
        variant = find_op(op_name or "", self._names.ops)
        literals = with_declared_names(variant.op, dict(step.args))
        backend = literals.pop("backend", None)
        if_version = expected_version(literals.pop("if_version", None))
        mutated = resident_name(literals.get(variant.mutates or ""))
        target = written_name(variant, out_name(literals.pop("out", None)), mutated)
        if target is not None:
            check_tensor_name(target)
            self.program.write = FinalWrite(target, mutated is not None, if_version)
        elif if_version is not None:
            raise InvalidArgumentError("if_version is for a step that writes a resident tensor")
        operands = self._take_operands(literals, scope, label)
        check_given(variant.op, literals, operands)
        results = self._new_slots(variant.op.outputs)
        backend = None if backend is None else backend_named(backend)
        linked = OpStep(label, operands, results, variant, literals, backend)
        if linked.backend and linked.backend.device:
            self.program.uses_device = True
        linked.is_in_place = bool(self.program.write and self.program.write.in_place)
        linked.allocates = not (linked.is_in_place and variant.op.row_update)
        self.program.steps.append(linked)
        return results

    def _table_step(self, step: StepDefinition, table: str, op: str, scope: _Scope, label: str) -> dict[str, int]:
        verb = find_verb(op)
        name = stored_table_name(table)
        literals = with_flat_columns(verb, step.args)
        refuse_unknown(verb.name, "argument", (name for name in literals if name.startswith(SIGILS)))
        backend = literals.pop("backend", None)
        if_version = expected_version(literals.pop("if_version", None))
        backend = None if backend is None else backend_named(backend)
        if backend and backend.device:
            self.program.uses_device = True
        check_controls(backend, literals.pop("out", None))
        if verb.writes:
            self.program.write = FinalWrite(name, True, if_version, is_table=True)
        elif if_version is not None:
            raise InvalidArgumentError("if_version is for a step that writes")
        operands, guesses = self._take_table_operands(literals, scope, label)
        verb.read_parameters(literals, operands)
        if verb.gives_columns:
            scope.giving_columns.add(step.name)
        results = self._new_slots(verb.outputs or [VERSION])
        self.program.steps.append(TableStep(label, operands, results, name, verb, literals, guesses, backend))
        return results


def link(definition: Definition, input_names: Iterable[str], names: Names, saved_as: str | None = None) -> Program:
    """Link a definition for some inputs. For a saved pipeline, `saved_as` is "name/version"."""
    linker = _Linker(names, input_names)
    program = linker.program
    program.outputs = linker.link(definition, program.inputs, "", (saved_as,) if saved_as else ())
    if not program.outputs and program.write is None:
        raise InvalidArgumentError("a pipeline needs outputs, unless its last step writes a resident tensor or a table")
    return program
