"""One run of a program: first the checks that need only shapes, and then the steps."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from opserve._pipelines.linking import Program, in_step, step_path
from opserve._pipelines.planning import STEP_BYTES, plan
from opserve._pipelines.steps import OpStep, RunState, SignatureStep, Step
from opserve._pipelines.table_step import VERSION, TableStep
from opserve._runtime.context import RequestContext
from opserve._runtime.record import QUEUED
from opserve._storage.transaction import Transaction
from opserve._tables.tables import Invocation, Tables
from opserve._tensors.backends import BackendChoice, Waiting
from opserve_kernels._api import (
    FREE,
    WAITS,
    Array,
    BoundOp,
    Cost,
    OpError,
    TensorSpec,
    charge_memory,
    check_fits,
    on_host,
)

_STEP_COST = Cost(STEP_BYTES)


def _read_residents(program: Program, references: Mapping[str, str], transaction: Transaction) -> dict[int, Any]:
    values: dict[int, Any] = {program.inputs[name]: transaction.read(resident) for name, resident in references.items()}
    for name, slot in program.residents.items():
        try:
            values[slot] = transaction.read(name)
        except OpError as error:
            if name in program.first_readers:
                raise in_step(program.first_readers[name], error) from None
            values[slot] = None  # A table's step has only guessed that some text names it.
    return values


class _StepGroup(NamedTuple):
    """Consecutive steps whose cost is known before the first of them, and which therefore run as one piece of work."""

    end: int
    cost: Cost


class Run:
    def __init__(self, program: Program, values: dict[int, Any], state: RunState, context: RequestContext) -> None:
        self.state = state
        self._program = program
        self._values = values
        self._context = context
        self._residents = {slot: each for slot, each in values.items() if state.transaction.is_resident(each)}
        self._held_at_start = context.account.held
        self._sizes: dict[int, int] = {}  # These are the sizes of the intermediates that are alive.
        self._done = 0
        self._ready_since = 0.0  # The present step has been able to run since this time.
        self._waited = 0.0

    @classmethod
    async def begin(
        cls,
        program: Program,
        inputs: Mapping[str, Array],
        references: Mapping[str, str],
        backends: BackendChoice,
        tables: Tables,
        context: RequestContext,
    ) -> "Run":
        assert backends.transaction is not None
        if program.uses_device or backends.has_device or backends.default.device:
            context.may_use_loop = False  # Any value may lie on the device, and have to be waited for.
        values = {program.inputs[name]: each for name, each in inputs.items()}
        if references or program.residents:
            values |= await context.run(partial(_read_residents, program, references, backends.transaction))
        max_bytes = tables.store.available_bytes(context.account)
        planned = await plan(program, values, max_bytes, context)
        return cls(program, values, RunState(backends, tables, max_bytes, planned), context)

    def _operands(self, step: Step) -> dict[str, Any]:
        self._context.check_active()
        self._count_intermediates()
        return {name: self._values[slot] for name, slot in step.operands.items()}

    def _count_intermediates(self) -> None:
        self._context.account.hold(self._held_at_start + sum(self._sizes.values()))

    def _keep(self, step: Step, results: Mapping[str, Any]) -> None:
        for name, value in results.items():
            slot = step.results[name]
            if slot in self._program.last_readers:
                self._values[slot] = value
                self._sizes[slot] = getattr(value, "nbytes", 0)
                self.state.available_bytes -= self._sizes[slot]

    def _note_time(self, step: Step) -> None:
        if not isinstance(step, SignatureStep):
            record = self._context.record
            self._ready_since = record.note_part("step", step_path(step.label), self._ready_since, self._waited)

    @contextmanager
    def timing(self, step: Step) -> Iterator[None]:
        """Time a step, or the rest of one, that is awaited. Its time in queues counts as waiting."""
        seconds = self._context.record.seconds
        queued = seconds[QUEUED]
        try:
            yield
        finally:
            self._waited += seconds[QUEUED] - queued
            self._note_time(step)

    def _finish(self, step: Step, results: Mapping[str, Any]) -> None:
        self._keep(step, results)
        for slot in step.operands.values():
            if self._program.last_readers[slot] is step:
                self._values.pop(slot, None)
                self.state.available_bytes += self._sizes.pop(slot, 0)
        self._done += 1

    def _next_group(self, count: int) -> _StepGroup:
        known = dict(self._values)
        cost = FREE
        for at in range(self._done, count):
            step = self._program.steps[at]
            try:
                estimate = step.estimate({name: known[slot] for name, slot in step.operands.items()}, self.state)
            except OpError:
                if at == self._done:
                    raise
                estimate = None  # The steps before it may fail first.
            if estimate is None:
                return _StepGroup(at, cost)
            cost = cost.plus(estimate.cost).plus(_STEP_COST)
            if estimate.results is None:
                return _StepGroup(at + 1, cost)
            known |= {step.results[name]: each for name, each in estimate.results.items()}
        return _StepGroup(count, cost)

    def _estimating_cost(self, count: int) -> Cost:
        steps = self._program.steps[self._done : count]
        return Cost(sum(STEP_BYTES + step.estimating_bytes(self._values) for step in steps))

    def _run_until_waiting(self, end: int) -> Waiting | None:
        while self._done < end:
            step = self._program.steps[self._done]
            self._waited = time.monotonic() - self._ready_since
            results = step.run(self._operands(step), self.state)
            if callable(results):
                return results
            self._note_time(step)
            self._finish(step, results)
            del results  # A result that nothing reads must be freed before the next step runs.
        return None

    async def run_steps(self, count: int) -> None:
        """Run the steps that are still to do among the first `count`."""
        context = self._context
        self._ready_since = time.monotonic()
        try:
            while self._done < count:
                group = await context.run(partial(self._next_group, count), self._estimating_cost(count))
                waiting = await context.run(partial(self._run_until_waiting, group.end), group.cost)
                if waiting is not None:
                    step = self._program.steps[self._done]
                    with self.timing(step):
                        self._finish(step, await waiting(context))
                del waiting
        except OpError as error:
            await self._settle_checks()  # The step may have failed on what a bad value led to.
            raise in_step(self._program.steps[self._done].label, error) from None
        self._waited = 0.0
        await self._settle_checks()

    async def _settle_checks(self) -> None:
        """Wait for the checks that steps have left to a device, and raise the error of the first that has one."""

        def settle() -> None:
            for label, check in self.state.pending:
                try:
                    check.settle()
                except OpError as error:
                    raise in_step(label, error) from None
            self.state.pending.clear()

        if self.state.pending:
            await self._context.run(settle, WAITS)

    async def check_write(self, step: OpStep) -> BoundOp:
        """Check the last step. If its result is an output, compute a copy for the reply: the stored one may change."""
        state = self.state
        operands = self._operands(step)
        is_output = step.results["out"] in self._program.outputs.values()

        def check() -> BoundOp:
            bound = step.check(operands, state)
            bound.settle()
            if is_output:
                check_fits(bound.plan.out, state.available_bytes)
                self._keep(step, step.compute(bound, state))
            return bound

        estimating_cost = self._estimating_cost(len(self._program.steps))
        cost = await self._context.run(partial(step.write_check_cost, operands, state, is_output), estimating_cost)
        return await self._context.run(check, cost)

    def table_write(self, step: TableStep, version: Array) -> Invocation:
        """Return the last step with its arguments. Its result is `version`, which the commit fills in."""
        invocation = step.invocation(self._operands(step), self.state)
        self._keep(step, {VERSION: version})
        return invocation

    async def outputs(self) -> dict[str, Array]:
        copied = self._residents.keys() & self._program.outputs.values()
        return await self._context.run(self._outputs, Cost(2 * sum(self._residents[slot].nbytes for slot in copied)))

    def _outputs(self) -> dict[str, Array]:
        self._count_intermediates()
        values = dict(self._values)
        max_bytes = self.state.available_bytes
        for slot in self._residents.keys() & self._program.outputs.values():  # The reply outlives the locks.
            tensor = self._residents[slot]
            check_fits(TensorSpec(tensor.dtype, tensor.shape), max_bytes)
            charge_memory(tensor.nbytes)
            values[slot] = tensor.copy()
            max_bytes -= tensor.nbytes
        return {name: on_host(values[slot]) for name, slot in self._program.outputs.items()}
