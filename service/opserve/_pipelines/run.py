"""One run of a program: every check that needs no work, and then the steps."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from opserve._core.backends import BackendChoice, Waiting
from opserve._core.context import RequestContext
from opserve._pipelines.linking import Program, in_step
from opserve._pipelines.planning import plan
from opserve._pipelines.steps import OpStep, RunState, Step
from opserve._pipelines.table_step import VERSION, TableStep
from opserve._store.transaction import Transaction
from opserve._tables.tables import Invocation, Tables
from opserve_kernels._api import Array, BoundOp, OpError, TensorSpec, charge_memory, check_fits, may_scan, on_host

_STEP_BYTES = 1 << 17  # Even an empty step takes as long as a pass over this many bytes.


def _read_residents(program: Program, references: Mapping[str, str], transaction: Transaction) -> dict[int, Array]:
    values = {program.inputs[name]: transaction.read(resident) for name, resident in references.items()}
    for name, slot in program.residents.items():
        try:
            values[slot] = transaction.read(name)
        except OpError as error:
            raise in_step(program.first_readers[name], error) from None
    return values


class Run:
    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        references: Mapping[str, str],
        backends: BackendChoice,
        tables: Tables,
        max_bytes: int,
        context: RequestContext,
    ) -> None:
        assert backends.transaction is not None
        may_scan(_STEP_BYTES * len(program.steps))
        self._program, self._context = program, context
        self._residents = _read_residents(program, references, backends.transaction)
        self._values: dict[int, Any] = self._residents | {program.inputs[name]: each for name, each in inputs.items()}
        self.state = RunState(backends, tables, max_bytes, plan(program, self._values, max_bytes))
        self._held_beside = context.account.held
        self._sizes: dict[int, int] = {}  # These are the sizes of the intermediates that are alive.
        self._done = 0

    def _operands(self, step: Step) -> dict[str, Any]:
        self._context.check_active()
        self._count_intermediates()
        return {name: self._values[slot] for name, slot in step.operands.items()}

    def _count_intermediates(self) -> None:
        self._context.account.hold(self._held_beside + sum(self._sizes.values()))

    def _keep(self, step: Step, results: Mapping[str, Any]) -> None:
        for name, value in results.items():
            if (slot := step.results[name]) in self._program.last_readers:
                self._values[slot], self._sizes[slot] = value, getattr(value, "nbytes", 0)
                self.state.available_bytes -= self._sizes[slot]

    def _finish(self, step: Step, results: Mapping[str, Any]) -> None:
        self._keep(step, results)
        for slot in step.operands.values():
            if self._program.last_readers[slot] is step:
                self._values.pop(slot, None)
                self.state.available_bytes += self._sizes.pop(slot, 0)
        self._done += 1

    def _run_until_waiting(self, count: int) -> Waiting | None:
        """Run steps until one must wait. If one proves too slow for this thread, another call goes on from it."""
        while self._done < count:
            may_scan(_STEP_BYTES)
            step = self._program.steps[self._done]
            if callable(results := step.run(self._operands(step), self.state)):
                return results
            self._finish(step, results)
            del results
        return None

    async def run_steps(self, count: int) -> None:
        try:
            while self._done < count:
                if waiting := await self._context.compute(partial(self._run_until_waiting, count)):
                    self._finish(self._program.steps[self._done], await waiting(self._context))
                    del waiting
        except OpError as error:
            await self._settle_checks()  # The step may have failed on what a bad value led to.
            raise in_step(self._program.steps[self._done].label, error) from None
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
            await self._context.compute(settle)

    def check_write(self, step: OpStep) -> BoundOp:
        """Check the last step. If its result is an output, compute a copy for the reply: the stored one may change."""
        bound = step.check(self._operands(step), self.state)
        bound.settle()
        if step.results["out"] in self._program.outputs.values():
            check_fits(bound.plan.out, self.state.available_bytes)
            self._keep(step, step.compute(bound, self.state))
        return bound

    def table_write(self, step: TableStep, version: Array) -> Invocation:
        """Return the last step with its arguments. Its result is `version`, which the commit fills in."""
        invocation = step.invocation(self._operands(step), self.state)
        self._keep(step, {VERSION: version})
        return invocation

    def outputs(self) -> dict[str, Array]:
        self._count_intermediates()
        values, max_bytes = dict(self._values), self.state.available_bytes
        for slot in self._residents.keys() & self._program.outputs.values():  # The reply outlives the locks.
            tensor = self._residents[slot]
            check_fits(TensorSpec(tensor.dtype, tensor.shape), max_bytes)
            may_scan(2 * tensor.nbytes)
            charge_memory(tensor.nbytes)
            values[slot], max_bytes = tensor.copy(), max_bytes - tensor.nbytes
        return {name: on_host(values[slot]) for name, slot in self._program.outputs.items()}
