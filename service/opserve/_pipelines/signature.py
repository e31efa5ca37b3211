"""A saved pipeline's outputs, for its metadata. The shape rules work on sizes, so two sets of sizes are tried."""

from contextlib import suppress

import numpy as np

from opserve._models.signature import Port
from opserve._pipelines.linking import FindModel, Program, link
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import Known, OpStep
from opserve._store.store import Store
from opserve_kernels._catalogue.declaration import UNKNOWN, Spec
from opserve_kernels._errors import OpError

_TRIAL_SIZE = 5040  # Most reshapes divide it.
_NO_LIMIT = 1 << 200


def linked(name: str, version: int, saved: SavedPipeline, find_model: FindModel) -> Program:
    return link(saved.definition, [port.name for port in saved.inputs], find_model, f"{name}/{version}")


def _trial(program: Program, saved: SavedPipeline, store: Store, size: int, number: int) -> list[Known]:
    """The outputs if every free size were `size`, and every parameter that is a reference were `number`."""

    def settled(spec: Spec) -> Spec:
        return spec._replace(shape=tuple(size if each == UNKNOWN else each for each in spec.shape))

    known: dict[int, Known] = {
        program.inputs[port.name]: settled(Spec(port.dtype, tuple(port.shown_shape))) for port in saved.inputs
    }
    for name, slot in program.residents.items():
        with suppress(OpError):
            known[slot] = Spec(store.find(name).array.dtype, store.find(name).array.shape)
    for step in program.steps:
        operands = {name: known.get(slot) for name, slot in step.operands.items()}
        if isinstance(step, OpStep):
            operands |= {name: np.array(number) for name in operands if name not in step.form.op.tensor_names}
        with suppress(OpError):
            known |= {step.results[name]: settled(spec) for name, spec in step.plan(operands, _NO_LIMIT, {}).items()}
    return [known.get(slot) for slot in program.outputs.values()]


def output_ports(program: Program, saved: SavedPipeline, store: Store) -> list[Port | str]:
    """A port for each output, or only its name where no trial gets that far."""
    trials = (_trial(program, saved, store, _TRIAL_SIZE * factor, factor) for factor in (1, 2))
    return [
        Port(name, one.dtype, tuple(a if a == b else None for a, b in zip(one.shape, two.shape, strict=True)))
        if one is not None and two is not None and len(one.shape) == len(two.shape)
        else name
        for name, one, two in zip(program.outputs, *trials, strict=True)
    ]
