"""Checks everything that can be known about a program's run before any step of it."""

from collections.abc import Iterable, Mapping
from functools import partial

from opserve._pipelines.linking import Program, in_step
from opserve._pipelines.steps import ModelStep, OpStep, PlannedValue, Planning, Step
from opserve._pipelines.table_step import TableStep
from opserve._runtime.context import RequestContext
from opserve._runtime.scheduler import EVENT_LOOP_BYTES, LIGHT_BYTES
from opserve._storage.store import Store
from opserve._tables.costs import is_small_call
from opserve._tensors.writes import is_small_update
from opserve_kernels._api import WAITS, Array, BoundOp, Cost, OpError

STEP_BYTES = 1 << 17  # Even an empty step takes as long as a pass over this many bytes.
NO_LIMIT = 1 << 200


def plan_steps(steps: Iterable[Step], given: Mapping[int, PlannedValue], planning: Planning) -> dict[int, PlannedValue]:
    """Plan each step in turn, and return what is then known of each slot."""
    known = dict(given)
    for step in steps:
        try:
            planned = step.plan({name: known.get(slot) for name, slot in step.operands.items()}, planning)
        except OpError as error:
            raise in_step(step.label, error) from None
        for name, spec in planned.items():
            known[step.results[name]] = spec
    return known


async def plan(
    program: Program, values: Mapping[int, Array], max_bytes: int, context: RequestContext
) -> dict[int, BoundOp]:
    """Bind the ops whose shapes are settled. What a model declares may be wrong, so that alone refuses nothing."""
    cost = Cost(STEP_BYTES * len(program.steps))
    planning = Planning(max_bytes, lambda model, inputs: model.declared_outputs(inputs))
    try:
        await context.run(partial(plan_steps, program.steps, values, planning), cost)
    except OpError:
        if not program.has_models:
            raise
        planning = Planning(max_bytes, lambda model, inputs: model.certain_outputs(inputs))
        await context.run(partial(plan_steps, program.steps, values, planning), cost.plus(WAITS))
    return planning.bound


def _is_small_step(step: Step, known: Mapping[int, PlannedValue], planning: Planning, store: Store) -> bool:
    if isinstance(step, TableStep):
        operands = {name: known.get(slot) for name, slot in step.operands.items()}
        if any(name in operands and operands[name] is None for name in step.verb.needs):
            return False
        return is_small_call(step.verb, store.tables.get(step.table), step.literals | operands)
    if isinstance(step, OpStep) and step.is_in_place:
        return id(step) in planning.bound and is_small_update(planning.bound[id(step)])
    return not isinstance(step, ModelStep)


def is_small(program: Program, inputs: Mapping[str, Array], references: Mapping[str, str], store: Store) -> bool:
    """Return whether a run is small, going by its tensors' current shapes, which may be read without their locks."""
    if program.has_models or STEP_BYTES * len(program.steps) > EVENT_LOOP_BYTES:
        return False
    schemas = {name: store.tables[name].schema for name in program.tables if name in store.tables}
    planning = Planning(NO_LIMIT, schemas=schemas)
    try:
        given: dict[int, PlannedValue] = {program.inputs[name]: each for name, each in inputs.items()}
        given |= {program.inputs[name]: store.find(each).array for name, each in references.items()}
        given |= {slot: store.find(name).array for name, slot in program.residents.items()}
        known = plan_steps(program.steps, given, planning)
    except OpError:
        return True
    if program.write is not None:
        return _is_small_step(program.steps[-1], known, planning, store)
    if any(isinstance(step, OpStep) and id(step) not in planning.bound for step in program.steps):
        return False
    if sum(bound.plan.cost.nbytes for bound in planning.bound.values()) > LIGHT_BYTES:
        return False
    return all(_is_small_step(step, known, planning, store) for step in program.steps)
