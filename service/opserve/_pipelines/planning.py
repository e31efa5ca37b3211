"""Checks everything that can be known about a program's run before any step of it."""

from collections.abc import Iterable, Mapping

from opserve._pipelines.linking import Program, in_step
from opserve._pipelines.steps import Known, Planning, Step
from opserve_kernels._api import Array, BoundOp, OpError


def follow(steps: Iterable[Step], given: Mapping[int, Known], planning: Planning) -> dict[int, BoundOp]:
    known = dict(given)
    for step in steps:
        try:
            planned = step.plan({name: known.get(slot) for name, slot in step.operands.items()}, planning)
        except OpError as error:
            raise in_step(step.label, error) from None
        for name, spec in planned.items():
            known[step.results[name]] = spec
    return planning.bound


def plan(program: Program, values: Mapping[int, Array], max_bytes: int) -> dict[int, BoundOp]:
    """Bind the ops whose shapes are settled. What a model declares may be wrong, so that alone refuses nothing."""
    try:
        return follow(program.steps, values, Planning(max_bytes, lambda model, inputs: model.declared_outputs(inputs)))
    except OpError:
        return follow(program.steps, values, Planning(max_bytes, lambda model, inputs: model.certain_outputs(inputs)))
