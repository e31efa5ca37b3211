"""Works out what a saved pipeline gives, and whether it can run at all, by trying its shape rules on made-up sizes."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from opserve._models.signature import Port
from opserve._pipelines.linking import Names, Program, in_step, link
from opserve._pipelines.planning import NO_LIMIT, plan_steps
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import OpStep, PlannedValue, Planning
from opserve._storage.formats.table_schema import Schema
from opserve._storage.store import Store
from opserve_kernels._api import UNKNOWN, DatatypeError, OpError, TensorSpec

_TRIAL_SIZE = 5040  # Most reshapes divide it.


def linked(name: str, version: int, saved: SavedPipeline, names: Names) -> Program:
    return link(saved.definition, [port.name for port in saved.inputs], names, f"{name}/{version}")


def _declared(program: Program, saved: SavedPipeline) -> dict[int, TensorSpec]:
    return {program.inputs[port.name]: TensorSpec(port.dtype, tuple(port.shown_shape)) for port in saved.inputs}


def _trial(
    program: Program, given: Mapping[int, TensorSpec], size: int, number: int, schemas: Mapping[str, Schema]
) -> tuple[list[PlannedValue], list[OpError]]:
    """Return the outputs and the errors if every free size were `size`, and every referenced parameter `number`."""

    def settled(spec: TensorSpec) -> TensorSpec:
        return spec._replace(shape=tuple(size if each == UNKNOWN else each for each in spec.shape))

    known: dict[int, PlannedValue] = {slot: settled(spec) for slot, spec in given.items()}
    errors = []
    for step in program.steps:
        operands = {name: known.get(slot) for name, slot in step.operands.items()}
        if isinstance(step, OpStep):
            operands |= {name: np.array(number) for name in operands if name not in step.variant.op.tensor_names}
        planning = Planning(NO_LIMIT, lambda model, inputs: model.declared_outputs(inputs), schemas)
        try:
            results = step.plan(operands, planning)
        except OpError as error:
            errors.append(in_step(step.label, error))
            continue
        known |= {step.results[name]: settled(spec) for name, spec in results.items()}
    return [known.get(slot) for slot in program.outputs.values()], errors


def check_runnable(name: str, version: int, saved: SavedPipeline, names: Names) -> None:
    """Raise an error that every request would meet. Resident tensors count as unknown, since they may change."""
    program = linked(name, version, saved, names)
    declared = _declared(program, saved)
    plan_steps(program.steps, declared, Planning(NO_LIMIT))
    for size in (1, _TRIAL_SIZE):  # Only a datatype error counts, since any other may go away with other sizes.
        _, errors = _trial(program, declared, size, 1, {})
        for error in errors:
            if isinstance(error, DatatypeError):
                raise error


def output_ports(
    program: Program, saved: SavedPipeline, store: Store, schemas: Mapping[str, Schema]
) -> list[Port | str]:
    """Return a port for each output, or only its name where no trial gets that far."""
    given = _declared(program, saved)
    for name, slot in program.residents.items():
        with suppress(OpError):
            given[slot] = TensorSpec(store.find(name).array.dtype, store.find(name).array.shape)
    # A size that is the same in two trials with different free sizes is fixed.
    first_trial, _ = _trial(program, given, _TRIAL_SIZE, 1, schemas)
    second_trial, _ = _trial(program, given, 2 * _TRIAL_SIZE, 2, schemas)
    ports: list[Port | str] = []
    for name, one, two in zip(program.outputs, first_trial, second_trial, strict=True):
        if one is None or two is None or len(one.shape) != len(two.shape):
            ports.append(name)
        else:
            shape = tuple(a if a == b else None for a, b in zip(one.shape, two.shape, strict=True))
            ports.append(Port(name, one.dtype, shape))
    return ports
