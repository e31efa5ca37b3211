"""The kinds of step. Each can `plan` from what is known of its operands, and `run` on their values.

A linked program serves many requests at once, so neither changes the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from opserve._core.ops import Backends
from opserve._models.signature import Port, check_inputs
from opserve._store.store import Access
from opserve_kernels._arguments import check_given
from opserve_kernels._catalogue.declaration import UNKNOWN, Form, Shaped, Spec
from opserve_kernels._datatypes import Array
from opserve_kernels._deferral import about_to_block
from opserve_kernels._engine import Job, admit, check_room, outline
from opserve_kernels._placement import DeviceTensor, on_host

if TYPE_CHECKING:
    from opserve._models.onnx_model import OnnxModel

# Before the run, a value is at hand, or its shape is known in whole or in part, or nothing is.
Known: TypeAlias = Shaped | None
Outlines: TypeAlias = dict[int, Job]  # of the op steps whose shapes are settled, by the step's identity


def has_shape(value: Known) -> bool:
    return value is not None and UNKNOWN not in value.shape


@dataclass(slots=True)
class Context:
    backends: Backends
    access: Access
    room: int  # the bytes that the next result may take
    outlines: Outlines
    ran: dict[str, None] = field(default_factory=dict)  # the back ends so far, in order


@dataclass(slots=True)
class Step(ABC):
    label: str
    operands: dict[str, int]  # slots, by argument
    results: dict[str, int]  # slots, by output

    @abstractmethod
    def plan(self, known: Mapping[str, Known], room: int, outlines: Outlines) -> Mapping[str, Spec]:
        """Check what can be checked, and return what is then known of the results."""

    @abstractmethod
    def run(self, values: Mapping[str, Any], context: Context) -> Mapping[str, Any]: ...


@dataclass(slots=True)
class OpStep(Step):
    form: Form
    literals: dict[str, Any]
    backend: str | None
    allocates: bool = True  # False if its result takes no new memory

    def plan(self, known: Mapping[str, Known], room: int, outlines: Outlines) -> Mapping[str, Spec]:
        op = self.form.op
        # A tensor needs only its shape, but a parameter needs its value.
        pending = [
            name
            for name, value in known.items()
            if not has_shape(value) or (type(value) is Spec and name not in op.tensor_names)
        ]
        if pending:
            check_given(op, {**self.literals, **known}, pending)
            return {}
        job = outline(self.form, {**self.literals, **known})
        if has_shape(job.plan.out):
            outlines[id(self)] = job
            if self.allocates:
                check_room(job.plan, room)
        return dict(zip(op.outputs, (job.plan.out, *job.plan.further), strict=True))

    def backends(self, context: Context) -> Backends:
        return context.backends._replace(named=self.backend) if self.backend else context.backends

    def compute(self, job: Job, context: Context) -> Mapping[str, Any]:
        outputs, backend = self.backends(context).run(job, may_stay=True)
        context.ran[backend] = None
        return outputs

    def _as_planned(self, values: Mapping[str, Any], context: Context) -> Job | None:
        """The planned job with its tensors swapped in."""
        if (job := context.outlines.get(id(self))) is None:
            return None
        return Job(job.op, {name: values.get(name, planned) for name, planned in job.tensors.items()}, job.plan)

    def _outlined(self, values: Mapping[str, Any]) -> Job:
        """Data that lies on a device stays there, unless its values decide the result's shape."""
        op = self.form.op
        data: dict[str, Any] = {
            name: value
            for name, value in values.items()
            if type(value) is DeviceTensor and name in op.tensor_names and name not in op.index_names
        }
        known = {name: Spec(v.dtype, v.shape) if name in data else on_host(v) for name, v in values.items()}
        job = outline(self.form, {**self.literals, **known})
        if data and not has_shape(job.plan.out):
            job = outline(self.form, {**self.literals, **{name: on_host(value) for name, value in values.items()}})
        return job._replace(tensors={**job.tensors, **data})

    def job(self, values: Mapping[str, Any], context: Context) -> Job:
        job = self._as_planned(values, context) or self._outlined(values)
        return admit(job, context.room if self.allocates else job.plan.out.nbytes)

    def run(self, values: Mapping[str, Any], context: Context) -> Mapping[str, Any]:
        return self.compute(self.job(values, context), context)


@dataclass(slots=True)
class SignatureStep(Step):
    """Checks a pipeline's inputs against those that it declares."""

    ports: Sequence[Port]

    def plan(self, known: Mapping[str, Known], room: int, outlines: Outlines) -> Mapping[str, Spec]:
        check_inputs(self.ports, known)
        return {}

    def run(self, values: Mapping[str, Any], context: Context) -> Mapping[str, Any]:
        return self.plan(values, context.room, {})


@dataclass(slots=True)
class ModelStep(Step):
    model: "OnnxModel"
    wanted: set[int] = field(default_factory=set)  # the slots of the results that something reads

    def plan(self, known: Mapping[str, Known], room: int, outlines: Outlines) -> Mapping[str, Spec]:
        """The shapes that a model declares for its outputs may be wrong, so later steps wait for the real ones."""
        check_inputs([*self.model.inputs, *self.model.optional_inputs], known)
        return {}

    def run(self, values: Mapping[str, Array], context: Context) -> Mapping[str, Array]:
        about_to_block()
        context.ran[self.model.backend] = None
        wanted = [name for name, slot in self.results.items() if slot in self.wanted] or list(self.results)
        return self.model.run(values, wanted, context.room, context.access)
