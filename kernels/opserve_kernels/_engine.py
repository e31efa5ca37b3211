"""The one way from an op's arguments to its kernel: `bind`, then `check_values`, then `run`."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from opserve_kernels._arguments import check_names, read_parameters, read_tensors
from opserve_kernels._backends import THREADED_GRAPH_BYTES, Backend
from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, OpVariant, Plan, TensorSpec
from opserve_kernels._catalogue.parameters import MAX_RANK
from opserve_kernels._cost import WAITS, Cost
from opserve_kernels._datatypes import COMPLEX, INDICES, NAMES, Array, DType, Shape
from opserve_kernels._device import Device
from opserve_kernels._errors import InvalidArgumentError, TooLargeError, UnsupportedError
from opserve_kernels._memory import empty, unmapped
from opserve_kernels._placement import DeviceTensor, device_of, on_host
from opserve_kernels._search import Search
from opserve_kernels._value_checks import PendingCheck, as_usual_indices, start_check

_GRAPH_PASSES = 4  # ONNX Runtime takes several passes where a kernel of ours takes one.


class BoundOp(NamedTuple):
    """An op with its tensors, and the plan that its shape rule made for them."""

    op: Op
    tensors: dict[str, Array]
    plan: Plan
    pending: tuple[PendingCheck, ...] = ()  # These must be settled before anyone relies on the op's results.

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return (self.plan.out, *self.plan.extra_outputs)

    def refusal_by(self, backend: Backend) -> str | None:
        """Return why a back end cannot run this, or None if it has a kernel."""
        return backend.refusal(self.op, [self.plan.out.dtype, *[each.dtype for each in self.tensors.values()]])

    def with_tensors(self, tensors: dict[str, Array]) -> "BoundOp":
        """Return the same plan on tensors of the same datatypes and shapes."""
        return BoundOp(self.op, tensors, self.plan, self.pending)

    def with_full_shapes(self) -> "BoundOp":
        """Return the op with the sizes that depend on values. That reads them, at the cost of `shape_cost`."""
        if self.plan.from_values is None:
            return self
        return self._replace(plan=self.plan.from_values(self.tensors))

    @property
    def shape_cost(self) -> Cost:
        deciders = [self.tensors[name] for name in self.op.shape_deciders if name in self.tensors]
        return Cost(sum(each.nbytes for each in deciders), may_wait=any(map(device_of, deciders)))

    @property
    def check_cost(self) -> Cost:
        """Estimate `check_values` alone."""
        names = {*self.op.index_names, *(rule.tensor for rule in self.plan.bounds)}
        checked = [self.tensors[name] for name in names if name in self.tensors]
        signature = hash((self.plan.cost.signature, "check"))
        return Cost(4 * sum(each.nbytes for each in checked), any(map(device_of, checked)), signature=signature)

    def cost_on(self, backend: Backend) -> Cost:
        """Estimate `check_values` and `run`. The op must have its full shapes."""
        if backend.device_module is not None:
            return WAITS
        if backend.runs_graphs:
            nbytes = self.plan.out.nbytes + sum(each.nbytes for each in self.tensors.values())
            return Cost(_GRAPH_PASSES * self.plan.cost.nbytes, True, nbytes >= THREADED_GRAPH_BYTES)
        if DeviceTensor in map(type, self.tensors.values()):
            return self.plan.cost.plus(WAITS)
        return self.plan.cost

    def cost_in_place(self) -> Cost:
        """Estimate an op that declares a `RowUpdate`, when it changes only those rows."""
        specs = {name: TensorSpec(each.dtype, each.shape) for name, each in self.tensors.items()}
        cost = costs.row_update(specs, self.plan)
        may_wait = cost.may_wait or DeviceTensor in map(type, self.tensors.values())
        return Cost(cost.nbytes, may_wait, signature=hash((self.plan.cost.signature, "in place")))

    def settle(self) -> None:
        for check in self.pending:
            check.settle()

    def on_host(self) -> "BoundOp":
        if DeviceTensor not in map(type, self.tensors.values()):
            return self
        self.settle()  # The host's kernels would follow a bad index.
        return BoundOp(self.op, {name: on_host(tensor) for name, tensor in self.tensors.items()}, self.plan)


def _infer_shapes(
    variant: OpVariant, specs: Mapping[str, TensorSpec], parameters: Mapping[str, Any], values: Mapping[str, Any]
) -> Plan:
    """Apply an op's shape rule and its cost rule. The rule sees the values of those tensors that are in `values`."""
    op = variant.op
    deciders = {name: values[name] for name in op.shape_deciders if name in values}
    plan = op.rule(**{**specs, **deciders}, **parameters)
    if variant.mutates and plan.out.shape != specs[variant.mutates].shape:
        raise InvalidArgumentError(
            f"{variant.name} cannot put a result of shape {list(plan.out.shape)}"
            f" in {variant.mutates} of shape {list(specs[variant.mutates].shape)}"
        )
    cost = op.cost(specs, plan)
    if plan.out.dtype in COMPLEX:  # NumPy does the arithmetic on these.
        cost = cost._replace(nbytes=16 * cost.nbytes)
    signature = hash((variant.name, *specs.items(), repr(parameters), plan.out))
    return plan._replace(cost=cost._replace(signature=signature))


@lru_cache(maxsize=4096, typed=True)
def _plan_for(
    variant: OpVariant, tensors: tuple[tuple[str, DType, Shape], ...], zeros: str, /, **parameters: Any
) -> Plan:
    """Plan a call from its datatypes, shapes and parameters. `zeros` only tells -0.0 from 0.0, which compare equal."""
    specs = {name: TensorSpec(dtype, shape) for name, dtype, shape in tensors}
    plan = _infer_shapes(variant, specs, parameters, {})
    if UNKNOWN in plan.out.shape and variant.op.shape_deciders:
        return plan._replace(from_values=partial(_infer_shapes, variant, specs, parameters))
    return plan


def bind(variant: OpVariant, arguments: Mapping[str, Any]) -> BoundOp:
    """Check a call's arguments and shapes. No values are read, so a `TensorSpec` may stand in for a tensor."""
    op = variant.op
    check_names(op, arguments)
    tensors = read_tensors(op, arguments)
    parameters = read_parameters(op, arguments)
    described = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()])
    zeros = "".join([str(value) for value in parameters.values() if type(value) is float and not value])
    return BoundOp(op, tensors, _plan_for(variant, described, zeros, **parameters))


def check_fits(result: TensorSpec, max_bytes: int, what: str = "the result") -> None:
    size = math.prod(result.shape) * result.dtype.itemsize
    if len(result.shape) > MAX_RANK:
        raise InvalidArgumentError(f"{what} would have rank {len(result.shape)}; the limit is {MAX_RANK}")
    if size > max_bytes:
        raise TooLargeError(
            f"{what}, {NAMES[result.dtype]} {list(result.shape)}, needs {size} bytes; the limit is {max_bytes}"
        )
    # NumPy cannot describe such a shape, even though it holds nothing. Kernels may widen to 16 bytes.
    if not size and math.prod(filter(None, result.shape)) >= 2**59:
        raise TooLargeError(f"{what} has shape {list(result.shape)}, whose sizes are too large")


def check_results_fit(plan: Plan, max_bytes: int) -> None:
    check_fits(plan.out, max_bytes)
    for spec in plan.extra_outputs:
        check_fits(spec, max_bytes - plan.out.nbytes)
    if plan.intermediate is not None:
        check_fits(plan.intermediate, max_bytes, "an intermediate")


def check_values(bound: BoundOp, max_bytes: int) -> BoundOp:
    """Check that the results fit, and every value that has a rule. Return the op as its kernels need it."""
    op, tensors, plan, pending = bound.with_full_shapes()
    check_results_fit(plan, max_bytes)
    for name in op.index_names:
        if name not in tensors:
            continue
        indices = unmapped(tensors[name])
        if indices.dtype not in INDICES:
            indices, checks = as_usual_indices(name, indices)
            pending += checks
        if indices is not tensors[name]:
            tensors = tensors | {name: indices}
    for rule in plan.bounds:
        try:
            pending += start_check(tensors[rule.tensor], rule)
        except InvalidArgumentError:
            BoundOp(op, tensors, plan, pending).settle()  # The first broken rule is the one to report.
            raise
    return BoundOp(op, tensors, plan, pending)


def _operands(bound: BoundOp, device: Device | None) -> dict[str, Array]:
    """Return the op's tensors in the form that the kernels of a device, or of the host, take."""
    if device is None:
        return bound.on_host().tensors
    if any(device_of(tensor) not in (None, device) for tensor in bound.tensors.values()):
        bound = bound.on_host()
    return {name: device.operand(tensor) for name, tensor in bound.tensors.items()}


def _new_outputs(bound: BoundOp, device: Device | None) -> list[Any]:
    return [device.empty(dtype, shape) if device else empty(shape, dtype) for dtype, shape in bound.outputs]


def _run_on_device(bound: BoundOp, backend: Backend, device: Device) -> list[Array]:
    def work() -> list[Array]:
        outputs = _new_outputs(bound, device)
        backend.kernels[bound.op.name](*outputs, **_operands(bound, device), **bound.plan.settings)
        return outputs

    return device.attempt(work)


def run(
    bound: BoundOp, backend: Backend, out: Array | None = None, *, keep_on_device: bool = False
) -> dict[str, Array]:
    """Return the op's outputs by name. They lie in new memory of the host, unless a lone one is to go in `out`.

    With `keep_on_device`, they may lie on the device, and it is left to the caller to settle the pending checks.
    """
    op, _, plan, _ = bound
    if refusal := bound.refusal_by(backend):
        bound.settle()
        raise UnsupportedError(refusal)
    needs_kernel = plan.constant is None and 0 not in plan.out.shape
    if UNKNOWN in plan.out.shape:
        kernel = op.function or backend.kernels[op.name]
        outputs = kernel(**_operands(bound, None), **plan.settings)
    elif needs_kernel and (device := backend.device):
        outputs = _run_on_device(bound, backend, device)
    else:
        outputs = _new_outputs(bound, None) if out is None else [out]
        if needs_kernel:
            backend.kernels[op.name](*outputs, **_operands(bound, None), **plan.settings)
        elif plan.constant is not None:
            outputs[0].fill(plan.constant)
    if backend.device_module and not keep_on_device:
        bound.settle()
        outputs = [on_host(outputs[0], out), *map(on_host, outputs[1:])]
    return dict(zip(op.outputs, outputs, strict=True))


def _search_into(outputs: Sequence[Any], tensors: Mapping[str, Any], plan: Plan) -> Search:
    scores, indices = outputs
    return Search(scores, indices, **tensors, **plan.settings)


def as_search(bound: BoundOp) -> Search:
    """Describe a call of `nearest`. Its outputs have datatypes and shapes, but no memory yet."""
    return _search_into(bound.outputs, bound.tensors, bound.plan)


def run_searches(searches: Sequence[BoundOp], backend: Backend) -> list[dict[str, Array]]:
    """Run calls of `nearest` that are of one kind in one pass. The outputs stay on the back end's device."""
    device = backend.device

    def work() -> list[dict[str, Array]]:
        calls = [_search_into(_new_outputs(each, device), _operands(each, device), each.plan) for each in searches]
        backend.search_together(calls)
        if device:
            device.wait()  # The searches that arrive meanwhile then make up the next pass.
        return [{"scores": call.scores, "indices": call.indices} for call in calls]

    return device.attempt(work) if device else work()
