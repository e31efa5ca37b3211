"""The kinds of step. Each can `plan` from what is known of its operands, and `run` on their values.

A linked program serves many requests at once, so neither changes the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from opserve._core.ops import BackendChoice
from opserve._models.signature import Port, check_inputs
from opserve._store.store import Transaction
from opserve_kernels._arguments import check_given
from opserve_kernels._blocking import may_block
from opserve_kernels._catalogue.declaration import UNKNOWN, OpVariant, TensorOrSpec, TensorSpec
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import BoundOp, admit, check_results_fit, outline
from opserve_kernels._placement import DeviceTensor, on_host

if TYPE_CHECKING:
    from opserve._models.onnx_model import OnnxModel

# Before the run, a value is at hand, or its shape is known in whole or in part, or nothing is.
Known: TypeAlias = TensorOrSpec | None
Outlines: TypeAlias = dict[int, BoundOp]  # of the op steps whose shapes are settled, by the step's identity


def has_shape(value: Known) -> bool:
    return value is not None and UNKNOWN not in value.shape


@dataclass(slots=True)
class Context:
    backends: BackendChoice
    transaction: Transaction
    available_bytes: int  # the bytes that the next result may take
    outlines: Outlines
    ran: dict[str, None] = field(default_factory=dict)  # the back ends so far, in order


@dataclass(slots=True)
class Step(ABC):
    label: str
    operands: dict[str, int]  # slots, by argument
    results: dict[str, int]  # slots, by output

    @abstractmethod
    def plan(self, known: Mapping[str, Known], available_bytes: int, outlines: Outlines) -> Mapping[str, TensorSpec]:
        """Check what can be checked, and return what is then known of the results."""

    @abstractmethod
    def run(self, values: Mapping[str, Any], context: Context) -> Mapping[str, Any]: ...


@dataclass(slots=True)
class OpStep(Step):
    variant: OpVariant
    literals: dict[str, Any]
    backend: str | None
    allocates: bool = True  # False if its result takes no new memory

    def plan(self, known: Mapping[str, Known], available_bytes: int, outlines: Outlines) -> Mapping[str, TensorSpec]:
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
        bound = outline(self.variant, {**self.literals, **known})
        if has_shape(bound.plan.out):
            outlines[id(self)] = bound
            if self.allocates:
                check_results_fit(bound.plan, available_bytes)
        return dict(zip(op.outputs, (bound.plan.out, *bound.plan.extra_outputs), strict=True))

    def backends(self, context: Context) -> BackendChoice:
        return context.backends._replace(named=self.backend) if self.backend else context.backends

    def compute(self, bound: BoundOp, context: Context) -> Mapping[str, Any]:
        outputs, backend = self.backends(context).run(bound, may_stay=True)
        context.ran[backend] = None
        return outputs

    def _as_planned(self, values: Mapping[str, Any], context: Context) -> BoundOp | None:
        """The planned job with its tensors swapped in."""
        if (bound := context.outlines.get(id(self))) is None:
            return None
        return BoundOp(
            bound.op, {name: values.get(name, planned) for name, planned in bound.tensors.items()}, bound.plan
        )

    def _outlined(self, values: Mapping[str, Any]) -> BoundOp:
        """Data that lies on a device stays there, unless its values decide the result's shape."""
        op = self.variant.op
        data: dict[str, Any] = {
            name: value
            for name, value in values.items()
            if type(value) is DeviceTensor and name in op.tensor_names and name not in op.index_names
        }
        known = {name: TensorSpec(v.dtype, v.shape) if name in data else on_host(v) for name, v in values.items()}
        bound = outline(self.variant, {**self.literals, **known})
        if data and not has_shape(bound.plan.out):
            bound = outline(self.variant, {**self.literals, **{name: on_host(value) for name, value in values.items()}})
        return bound._replace(tensors={**bound.tensors, **data})

    def bound(self, values: Mapping[str, Any], context: Context) -> BoundOp:
        bound = self._as_planned(values, context) or self._outlined(values)
        return admit(bound, context.available_bytes if self.allocates else bound.plan.out.nbytes)

    def run(self, values: Mapping[str, Any], context: Context) -> Mapping[str, Any]:
        return self.compute(self.bound(values, context), context)


@dataclass(slots=True)
class SignatureStep(Step):
    """Checks a pipeline's inputs against those that it declares."""

    ports: Sequence[Port]

    def plan(self, known: Mapping[str, Known], available_bytes: int, outlines: Outlines) -> Mapping[str, TensorSpec]:
        check_inputs(self.ports, known)
        return {}

    def run(self, values: Mapping[str, Any], context: Context) -> Mapping[str, Any]:
        return self.plan(values, context.available_bytes, {})


@dataclass(slots=True)
class ModelStep(Step):
    model: "OnnxModel"
    wanted: set[int] = field(default_factory=set)  # the slots of the results that something reads

    def plan(self, known: Mapping[str, Known], available_bytes: int, outlines: Outlines) -> Mapping[str, TensorSpec]:
        """The shapes that a model declares for its outputs may be wrong, so later steps wait for the real ones."""
        check_inputs([*self.model.inputs, *self.model.optional_inputs], known)
        return {}

    def run(self, values: Mapping[str, Array], context: Context) -> Mapping[str, Array]:
        may_block()
        context.ran[self.model.backend] = None
        wanted = [name for name, slot in self.results.items() if slot in self.wanted] or list(self.results)
        return self.model.run(values, wanted, context.available_bytes, context.transaction)
