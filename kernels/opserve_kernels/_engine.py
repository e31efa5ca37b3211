"""Checks a call against its op's declaration, then runs it on a back end."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._arguments import check_names, read_parameters, read_tensors
from opserve_kernels._backends import NATIVE, ORT_CUDA, cuda_device, kernels_of
from opserve_kernels._blocking import may_scan
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, OpVariant, Plan, TensorSpec
from opserve_kernels._catalogue.parameters import MAX_RANK
from opserve_kernels._datatypes import NAMES, Array
from opserve_kernels._errors import InvalidArgumentError, TooLargeError
from opserve_kernels._layout import as_rows
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.bounds import check_bounds
from opserve_kernels._native.gather import linear_rows
from opserve_kernels._placement import Allocation, DeviceTensor, on_device, on_host
from opserve_kernels._signatures import remember, shaped_arguments, signature

_UNIQUE_BYTES = 64  # of temporaries in `np.unique`, for each item


class BoundOp(NamedTuple):
    """A call with its plan. Once it is admitted, only `unsupported` can still stop it."""

    op: Op
    tensors: dict[str, Array]
    plan: Plan


_outlines: dict[Hashable, tuple[BoundOp, tuple[str, ...]] | None] = {}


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


def _outline(variant: OpVariant, arguments: Mapping[str, Any]) -> BoundOp:
    op = variant.op
    check_names(op, arguments)
    tensors = read_tensors(op, arguments)
    may_scan(sum([tensors[name].nbytes for name in op.index_names if name in tensors]))  # Some rules read them.
    plan = op.rule(**tensors, **read_parameters(op, arguments))
    if variant.in_place and plan.out.shape != tensors["x"].shape:
        raise InvalidArgumentError(
            f"{variant.name} cannot put a result of shape {list(plan.out.shape)}"
            f" in x of shape {list(tensors['x'].shape)}"
        )
    return BoundOp(op, tensors, plan)


def outline_by_shapes(variant: OpVariant, arguments: Mapping[str, Any]) -> tuple[BoundOp, tuple[str, ...]] | None:
    """Return the outline for every call of this signature, or None if it depends on values."""
    shaped = shaped_arguments(variant.op, arguments)
    if shaped is None:
        return None
    bound = _outline(
        variant, {**arguments, **{name: TensorSpec(arguments[name].dtype, arguments[name].shape) for name in shaped}}
    )
    return None if UNKNOWN in bound.plan.out.shape else (bound, shaped)


def outline(variant: OpVariant, arguments: Mapping[str, Any]) -> BoundOp:
    """Check a call's arguments and shapes. A tensor may be a `TensorSpec`, to be swapped for its values before the run."""
    known = None
    if (key := signature(variant.name, arguments)) is not None:
        try:
            known = _outlines[key]
        except KeyError:
            known = remember(_outlines, key, outline_by_shapes(variant, arguments))
    if known is None:
        return _outline(variant, arguments)
    (op, tensors, plan), shaped = known
    tensors = tensors.copy()
    for name in shaped:
        tensors[name] = arguments[name]
    return BoundOp(op, tensors, plan)


def check_results_fit(plan: Plan, max_bytes: int) -> None:
    check_fits(plan.out, max_bytes)
    for extra_outputs in plan.extra_outputs:
        check_fits(extra_outputs, max_bytes - plan.out.nbytes)
    if plan.intermediate is not None:
        check_fits(plan.intermediate, max_bytes, "an intermediate")


def check_values(plan: Plan, tensors: Mapping[str, Array]) -> None:
    for bounds in plan.bounds:
        check_bounds(on_host(tensors[bounds.tensor]), bounds)
    if plan.check_values is not None:
        plan.check_values({name: on_host(tensor) for name, tensor in tensors.items()})


def admit(bound: BoundOp, max_bytes: int) -> BoundOp:
    """Check what an outline leaves: that the result fits, and the values that have rules."""
    check_results_fit(bound.plan, max_bytes)
    check_values(bound.plan, bound.tensors)
    return bound


def prepare(variant: OpVariant, arguments: Mapping[str, Any], max_bytes: int) -> BoundOp:
    """Check everything about a call, whatever the back end, without allocating its result."""
    return admit(outline(variant, arguments), max_bytes)


def with_host_tensors(bound: BoundOp) -> BoundOp:
    if DeviceTensor not in map(type, bound.tensors.values()):
        return bound
    return bound._replace(tensors={name: on_host(tensor) for name, tensor in bound.tensors.items()})


def run_on_device(bound: BoundOp) -> dict[str, Array]:
    """The job's outputs by name, left on the CUDA device. Its tensors may lie there, or on the host."""
    op, tensors, plan = bound
    if plan.constant is not None or not plan.out.nbytes:
        return run(bound._replace(tensors={}), ORT_CUDA)  # No kernel runs.
    device, specs = cuda_device(), zip(op.outputs, (plan.out, *plan.extra_outputs), strict=True)
    outputs = {name: on_device(dtype, shape, Allocation(device)) for name, (dtype, shape) in specs}
    kernels_of(ORT_CUDA)[op.name](*outputs.values(), **tensors, **plan.settings)
    return outputs


def run(bound: BoundOp, backend: str, out: Array | None = None) -> dict[str, Array]:
    """The job's outputs by name, in new memory of the host. The first may go in `out`."""
    if backend == ORT_CUDA and bound.plan.constant is None and bound.plan.out.nbytes:
        return {name: on_host(each, None if n else out) for n, (name, each) in enumerate(run_on_device(bound).items())}
    op, tensors, plan = with_host_tensors(bound)
    if out is None:
        out = empty(plan.out.shape, plan.out.dtype)
    may_scan(out.nbytes)
    outputs = {op.outputs[0]: out}
    if plan.extra_outputs:
        outputs |= {
            name: empty(spec.shape, spec.dtype) for name, spec in zip(op.outputs[1:], plan.extra_outputs, strict=True)
        }
    if plan.constant is not None:
        out.fill(plan.constant)
    elif out.size:
        kernels_of(backend)[op.name](*outputs.values(), **tensors, **plan.settings)
    return outputs


def write_rows(bound: BoundOp) -> None:
    """Run an op that `writes_rows` on `native`, straight into its `x`."""
    x = bound.tensors["x"]
    # An operand that overlaps x must be read as it was before the first write.
    tensors = {
        name: tensor.copy() if name != "x" and np.may_share_memory(tensor, x) else tensor
        for name, tensor in bound.tensors.items()
    }
    if x.size:
        kernels_of(NATIVE)[bound.op.name](x, **tensors, **bound.plan.settings)


def written_rows(bound: BoundOp) -> tuple[Array, Array]:
    """For an op that `writes_rows`: its `x` as a matrix, and the row that each update goes to."""
    x, index = bound.tensors["x"], bound.tensors["index"]
    return as_rows(x, index.shape[-1]), linear_rows(index, x.shape)


def rows_after(bound: BoundOp) -> tuple[Array, Array]:
    """The distinct rows that `write_rows` would change, and the values that it would leave there."""
    table, rows = written_rows(bound)
    charge_memory(rows.size * (_UNIQUE_BYTES + 2 * table.shape[1] * table.itemsize))
    distinct, positions = np.unique(rows, return_inverse=True)
    values, updates = table[distinct], bound.tensors["updates"].reshape(rows.size, table.shape[1])
    write_rows(bound._replace(tensors={"x": values, "index": positions.reshape(-1, 1), "updates": updates}))
    return distinct, values
