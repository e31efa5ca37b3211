"""Checks everything that can be known about a program's run before any step of it."""

from collections.abc import Iterable, Mapping

from opserve._pipelines.linking import Planned, Program, in_step
from opserve._pipelines.steps import Known, Outlines, Step
from opserve_kernels._catalogue.declaration import TensorSpec
from opserve_kernels._datatypes import Array
from opserve_kernels._errors import OpError


def follow(steps: Iterable[Step], known: dict[int, Known], available_bytes: int, outlines: Outlines) -> None:
    for step in steps:
        try:
            planned = step.plan(
                {name: known.get(slot) for name, slot in step.operands.items()}, available_bytes, outlines
            )
        except OpError as error:
            raise in_step(step.label, error) from None
        for name, spec in planned.items():
            known[step.results[name]] = spec


def _by_shapes(program: Program, values: Mapping[int, Array], available_bytes: int) -> Planned:
    """What the shapes alone settle. The program keeps it, since the next request usually has the same."""
    shapes = [(slot, value.dtype, value.shape) for slot, value in values.items()]
    if (planned := program.planned) is None or planned.shapes != shapes or planned.available_bytes > available_bytes:
        planned = Planned(
            shapes, available_bytes, {slot: TensorSpec(dtype, shape) for slot, dtype, shape in shapes}, {}
        )
        follow(program.steps, planned.known, available_bytes, planned.outlines)
        program.planned = planned
    return planned


def plan(program: Program, values: Mapping[int, Array], available_bytes: int) -> Outlines:
    _, _, known, outlines = _by_shapes(program, values, available_bytes)
    if open_steps := [step for step in program.steps if id(step) not in outlines]:
        # The values at hand may settle more, such as a `k`, or the number of segments.
        follow(open_steps, {**known, **values}, available_bytes, outlines := dict(outlines))
    return outlines
