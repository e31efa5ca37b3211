"""The one way from an op's arguments to its kernel: `bind`, then `check_values`, then `run`."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from opserve_kernels._arguments import check_names, read_parameters, read_tensors
from opserve_kernels._backends import NATIVE, ORT_CUDA, cuda_device, kernels_of
from opserve_kernels._blocking import may_scan
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, OpVariant, Plan, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import MAX_RANK
from opserve_kernels._datatypes import BYTES, INDICES, NAMES, Array, DType, Shape
from opserve_kernels._errors import InvalidArgumentError, TooLargeError, UnsupportedError
from opserve_kernels._memory import empty
from opserve_kernels._native.bounds import check_bounds, usual_indices
from opserve_kernels._placement import Allocation, DeviceTensor, on_device, on_host


class BoundOp(NamedTuple):
    """An op with its tensors, and the plan that its shape rule made for them."""

    op: Op
    tensors: dict[str, Array]
    plan: Plan

    @property
    def is_native_only(self) -> bool:
        return self.op.native_only or self.plan.out.dtype == BYTES

    def with_tensors(self, tensors: dict[str, Array]) -> "BoundOp":
        """Return the same plan on tensors of the same datatypes and shapes."""
        return BoundOp(self.op, tensors, self.plan)

    def on_host(self) -> "BoundOp":
        if DeviceTensor not in map(type, self.tensors.values()):
            return self
        return self.with_tensors({name: on_host(tensor) for name, tensor in self.tensors.items()})


def _infer_shapes(variant: OpVariant, tensors: Mapping[str, TensorOrSpec], parameters: Mapping[str, Any]) -> Plan:
    plan = variant.op.rule(**tensors, **parameters)
    if variant.mutates and plan.out.shape != (shape := tensors[variant.mutates].shape):
        raise InvalidArgumentError(
            f"{variant.name} cannot put a result of shape {list(plan.out.shape)}"
            f" in {variant.mutates} of shape {list(shape)}"
        )
    return plan


@lru_cache(maxsize=4096, typed=True)
def _plan_for(
    variant: OpVariant, signature: tuple[tuple[str, DType, Shape], ...], zeros: str, **parameters: Any
) -> Plan:
    """Plan a call from its datatypes, shapes and parameters. `zeros` only tells -0.0 from 0.0, which compare equal."""
    return _infer_shapes(variant, {name: TensorSpec(dtype, shape) for name, dtype, shape in signature}, parameters)


def bind(variant: OpVariant, arguments: Mapping[str, Any]) -> BoundOp:
    """Check a call's arguments and shapes. A tensor may be a `TensorSpec`, to be swapped for its values later."""
    op = variant.op
    check_names(op, arguments)
    tensors, parameters = read_tensors(op, arguments), read_parameters(op, arguments)
    signature = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()])
    zeros = "".join([str(value) for value in parameters.values() if type(value) is float and not value])
    plan = _plan_for(variant, signature, zeros, **parameters)
    # Where values decide the result's shape, the indices are tried first, so that data can stay on its device.
    for names in (op.index_names, op.tensor_names):
        if UNKNOWN not in plan.out.shape:
            break
        values = {name: on_host(tensors[name]) for name in names if name in tensors}
        may_scan(sum(each.nbytes for each in values.values()))
        specs = {name: TensorSpec(dtype, shape) for name, dtype, shape in signature}
        plan = _infer_shapes(variant, specs | values, parameters)
    return BoundOp(op, tensors, plan)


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
    op, tensors, plan = bound
    check_results_fit(plan, max_bytes)
    for name in op.index_names:
        if name in tensors and tensors[name].dtype not in INDICES:
            bound = bound.with_tensors(tensors := tensors | {name: usual_indices(name, on_host(tensors[name]))})
    for bounds in plan.bounds:
        check_bounds(on_host(tensors[bounds.tensor]), bounds)
    if plan.check_values is not None:
        plan.check_values(bound.on_host().tensors)
    return bound


def run(bound: BoundOp, backend: str, out: Array | None = None, *, keep_on_device: bool = False) -> dict[str, Array]:
    """Return the op's outputs by name. They lie in new memory of the host, unless a lone one is to go in `out`."""
    op, tensors, plan = bound
    specs, needs_kernel = (plan.out, *plan.extra_outputs), plan.constant is None and 0 not in plan.out.shape
    if backend != NATIVE and bound.is_native_only:
        raise UnsupportedError(f"{op.name}{'' if op.native_only else ' of BYTES'} runs only on the native back end")
    if UNKNOWN in plan.out.shape:
        outputs = kernels_of(backend)[op.name](**bound.on_host().tensors, **plan.settings)
    elif backend == ORT_CUDA and needs_kernel:
        outputs = [on_device(dtype, shape, Allocation(cuda_device())) for dtype, shape in specs]
        kernels_of(backend)[op.name](*outputs, **tensors, **plan.settings)
        if not keep_on_device:
            outputs = [on_host(outputs[0], out), *map(on_host, outputs[1:])]
    else:
        outputs = [empty(shape, dtype) for dtype, shape in specs] if out is None else [out]
        if out is None or out is not tensors.get(op.mutates or ""):  # An update in place touches only its rows.
            may_scan(outputs[0].nbytes)
        if needs_kernel:
            kernels_of(backend)[op.name](*outputs, **bound.on_host().tensors, **plan.settings)
        elif plan.constant is not None:
            outputs[0].fill(plan.constant)
    return dict(zip(op.outputs, outputs, strict=True))
