"""The kinds of step. A linked program serves many requests at once, so no run changes a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from opserve._core.backends import BackendChoice, Waiting
from opserve._formats.table_schema import Schema
from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, check_inputs
from opserve._store.transaction import Transaction
from opserve._tables.tables import Tables
from opserve_kernels._api import (
    UNKNOWN,
    Backend,
    BoundOp,
    OpVariant,
    PendingCheck,
    TensorOrSpec,
    TensorSpec,
    bind,
    check_given,
    check_results_fit,
    on_host,
)

# Before the run, a value is at hand, or its shape is known in whole or in part, or nothing is.
Known: TypeAlias = TensorOrSpec | None


def has_shape(value: Known) -> bool:
    return value is not None and UNKNOWN not in value.shape


@dataclass(slots=True)
class Planning:
    """What planning works with, and the ops that it has bound, by the identity of their steps."""

    available_bytes: int
    model_outputs: Callable[[RunnableModel, Mapping[str, Known]], Mapping[str, TensorSpec]] = lambda model, inputs: {}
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


@dataclass(slots=True)
class Step(ABC):
    """A step reads and writes numbered slots: `operands` has them by argument, and `results` by output."""

    label: str
    operands: dict[str, int]
    results: dict[str, int]

    @abstractmethod
    def plan(self, known: Mapping[str, Known], planning: Planning) -> Mapping[str, TensorSpec]:
        """Check what can be checked, and return what is then known of the results."""

    @abstractmethod
    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any] | Waiting: ...


@dataclass(slots=True)
class OpStep(Step):
    variant: OpVariant
    literals: dict[str, Any]
    backend: Backend | None
    allocates: bool = True  # This is false if its result takes no new memory.
    is_in_place: bool = False  # It updates a resident tensor.

    def plan(self, known: Mapping[str, Known], planning: Planning) -> Mapping[str, TensorSpec]:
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

    def check(self, values: Mapping[str, Any], state: RunState) -> BoundOp:
        """Bind the op to its values, and check them. The plan holds unless a model belied its declared shapes."""
        bound = state.planned.get(id(self))
        if bound and all(values.get(name, each).shape == each.shape for name, each in bound.tensors.items()):
            bound = bound.with_tensors({name: values.get(name, each) for name, each in bound.tensors.items()})
        else:
            tensor_names = self.variant.op.tensor_names
            arguments = {name: each if name in tensor_names else on_host(each) for name, each in values.items()}
            bound = bind(self.variant, self.literals | arguments)
        bound = self.backends(state).check(bound, state.available_bytes if self.allocates else bound.plan.out.nbytes)
        state.pending += [(self.label, check) for check in bound.pending]
        return bound

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any] | Waiting:
        return self.backends(state).start(self.check(values, state), keep_on_device=True)


@dataclass(slots=True)
class SignatureStep(Step):
    """Checks a pipeline's inputs against those that it declares."""

    ports: Sequence[Port]

    def plan(self, known: Mapping[str, Known], planning: Planning) -> Mapping[str, TensorSpec]:
        check_inputs(self.ports, known)
        return {}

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

    def plan(self, known: Mapping[str, Known], planning: Planning) -> Mapping[str, TensorSpec]:
        inputs, goes_by_config = self.model.declared.to_model(known)
        check_inputs(self.ports, inputs)
        outputs = planning.model_outputs(self.model, inputs)
        return self.model.declared.from_model(outputs) if goes_by_config else outputs

    def run(self, values: Mapping[str, Any], state: RunState) -> Waiting:
        state.backends.note_use(self.model.backend)
        infer = partial(self.model.infer, keep_on_device=True)
        return partial(infer, values, self.wanted, state.available_bytes, state.transaction)
