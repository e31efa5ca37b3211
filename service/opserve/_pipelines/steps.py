"""The kinds of step. A linked program serves many requests at once, so no run changes a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, check_inputs
from opserve._storage.formats.table_schema import Schema
from opserve._storage.transaction import Transaction
from opserve._tables.tables import Tables
from opserve._tensors.backends import BackendChoice, Waiting
from opserve_kernels._api import (
    FREE,
    UNKNOWN,
    Backend,
    BoundOp,
    Cost,
    OpVariant,
    PendingCheck,
    TensorOrSpec,
    TensorSpec,
    bind,
    check_given,
    check_results_fit,
    on_host,
)

# What planning has for a value: the tensor itself, a spec in which some sizes may be unknown, or None for nothing.
PlannedValue: TypeAlias = TensorOrSpec | None


def has_shape(value: PlannedValue) -> bool:
    return value is not None and UNKNOWN not in value.shape


@dataclass(slots=True)
class Planning:
    """The limits and schemas that planning uses. `bound` collects the ops that it binds, by the `id` of their steps."""

    available_bytes: int
    model_outputs: Callable[[RunnableModel, Mapping[str, PlannedValue]], Mapping[str, TensorSpec]] = (
        lambda model, inputs: {}
    )
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # These go by their tables' stored names.
    bound: dict[int, BoundOp] = field(default_factory=dict)


@dataclass(slots=True)
class RunState:
    """What the steps of one run share."""

    backends: BackendChoice
    tables: Tables
    available_bytes: int  # The next result may take this much.
    planned: dict[int, BoundOp]
    pending: list[tuple[str, PendingCheck]] = field(default_factory=list)  # Each has the label of its step.

    @property
    def transaction(self) -> Transaction:
        assert self.backends.transaction is not None
        return self.backends.transaction


class Estimate(NamedTuple):
    """What a step will cost, and the specs of its results.

    `results` is None if only the run can tell them, or if the step waits in a queue.
    """

    cost: Cost
    results: Mapping[str, Any] | None


@dataclass(slots=True)
class Step(ABC):
    """A step reads and writes numbered slots: `operands` has them by argument, and `results` by output."""

    label: str
    operands: dict[str, int]
    results: dict[str, int]

    @abstractmethod
    def plan(self, known: Mapping[str, PlannedValue], planning: Planning) -> Mapping[str, TensorSpec]:
        """Check what can be checked, and return what is then known of the results."""

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate | None:
        """Estimate `run`, or return None if that needs the values of operands that have only specs yet."""
        return Estimate(FREE, None)

    def estimating_bytes(self, values: Mapping[int, Any]) -> int:
        """Return the size of the values, among those at hand by slot, that `estimate` would read."""
        return 0

    @abstractmethod
    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any] | Waiting: ...


@dataclass(slots=True)
class OpStep(Step):
    variant: OpVariant
    literals: dict[str, Any]
    backend: Backend | None
    allocates: bool = True  # This is false if its result takes no new memory.
    is_in_place: bool = False  # It updates a resident tensor.

    def plan(self, known: Mapping[str, PlannedValue], planning: Planning) -> Mapping[str, TensorSpec]:
        op = self.variant.op
        # A tensor needs only its shape, but a parameter needs its value.
        pending = [
            name
            for name, value in known.items()
            if not has_shape(value) or (type(value) is TensorSpec and name not in op.tensor_names)
        ]
        if pending:
            check_given(op, {**self.literals, **known}, pending)
            return {}
        bound = bind(self.variant, {**self.literals, **known})
        if op.function is not None:
            return {}
        if has_shape(bound.plan.out):
            planning.bound[id(self)] = bound
            if self.allocates:
                check_results_fit(bound.plan, planning.available_bytes)
        return dict(zip(op.outputs, (bound.plan.out, *bound.plan.extra_outputs), strict=True))

    def backends(self, state: RunState) -> BackendChoice:
        backends = state.backends.naming(self.backend)
        return backends.for_update_in_place(self.variant.op) if self.is_in_place else backends

    def compute(self, bound: BoundOp, state: RunState) -> Mapping[str, Any]:
        return self.backends(state).run(bound, keep_on_device=True)

    def bind(self, known: Mapping[str, Any], state: RunState) -> BoundOp | None:
        """Bind the op with its full shapes, or return None if those depend on a value that is not at hand."""
        op = self.variant.op
        bound = state.planned.get(id(self))
        # The plan holds unless a model gave other shapes than it declares.
        if bound and all(known.get(name, each).shape == each.shape for name, each in bound.tensors.items()):
            return bound.with_tensors({name: known.get(name, each) for name, each in bound.tensors.items()})
        arguments = dict(self.literals)
        for name, value in known.items():
            is_tensor = name in op.tensor_names
            if not is_tensor and type(value) is TensorSpec:
                return None
            arguments[name] = value if is_tensor else on_host(value)
        bound = bind(self.variant, arguments)
        if bound.plan.from_values and any(type(known.get(name)) is TensorSpec for name in op.shape_deciders):
            return None
        bound = bound.with_full_shapes()
        # Specs stand in for the operands, so that the plan keeps no intermediate alive.
        specs: dict[str, Any] = {
            name: TensorSpec(each.dtype, each.shape) for name, each in bound.tensors.items() if name in known
        }
        state.planned[id(self)] = bound.with_tensors(bound.tensors | specs)
        return bound

    def estimating_bytes(self, values: Mapping[int, Any]) -> int:
        slots = [self.operands[name] for name in self.variant.op.shape_deciders if name in self.operands]
        return sum(values[slot].nbytes for slot in slots if slot in values)

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate | None:
        bound = self.bind(known, state)
        if bound is None:
            return None
        backends = self.backends(state)
        if backends.shares_pass(bound) or not has_shape(bound.plan.out):
            return Estimate(backends.cost(bound), None)
        return Estimate(backends.cost(bound), dict(zip(bound.op.outputs, bound.outputs, strict=True)))

    def write_check_cost(self, values: Mapping[str, Any], state: RunState, computes: bool) -> Cost:
        """Estimate `check` for a step that writes, together with `compute` if it `computes`."""
        # A fused step is given its first half as a bound op, in place of a tensor.
        known = {name: each.plan.out if isinstance(each, BoundOp) else each for name, each in values.items()}
        bound = self.bind(known, state)
        assert bound is not None
        return self.backends(state).cost(bound) if computes else bound.check_cost

    def check(self, values: Mapping[str, Any], state: RunState) -> BoundOp:
        """Bind the op to its values, and check them."""
        bound = self.bind(values, state)
        assert bound is not None
        bound = self.backends(state).check(bound, state.available_bytes if self.allocates else bound.plan.out.nbytes)
        state.pending += [(self.label, check) for check in bound.pending]
        return bound

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any] | Waiting:
        return self.backends(state).start(self.check(values, state), keep_on_device=True)


@dataclass(slots=True)
class SignatureStep(Step):
    """Checks a pipeline's inputs against those that it declares."""

    ports: Sequence[Port]

    def plan(self, known: Mapping[str, PlannedValue], planning: Planning) -> Mapping[str, TensorSpec]:
        check_inputs(self.ports, known)
        return {}

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate:
        return Estimate(FREE, {})

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any]:
        check_inputs(self.ports, values)
        return {}


@dataclass(slots=True)
class ModelStep(Step):
    model: RunnableModel
    wanted: Sequence[str] = ()  # These are the outputs that something reads.

    @property
    def ports(self) -> Sequence[Port]:
        return [*self.model.inputs, *self.model.optional_inputs]

    def plan(self, known: Mapping[str, PlannedValue], planning: Planning) -> Mapping[str, TensorSpec]:
        inputs, goes_by_config = self.model.declared.to_model(known)
        check_inputs(self.ports, inputs)
        outputs = planning.model_outputs(self.model, inputs)
        return self.model.declared.from_model(outputs) if goes_by_config else outputs

    def run(self, values: Mapping[str, Any], state: RunState) -> Waiting:
        state.backends.note_use(self.model.backend)
        infer = partial(self.model.infer, keep_on_device=True)
        return partial(infer, values, self.wanted, state.available_bytes, state.transaction)
