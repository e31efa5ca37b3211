"""Checks a call against its op's declaration, then runs it on a back end."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._arguments import check_names, read_parameters, read_tensors
from opserve_kernels._backends import NATIVE, ORT_CUDA, cuda_device, kernels_of
from opserve_kernels._catalogue.declaration import UNKNOWN, Form, Op, Plan, Spec
from opserve_kernels._catalogue.parameters import MAX_RANK
from opserve_kernels._datatypes import NAMES, Array
from opserve_kernels._deferral import about_to_touch
from opserve_kernels._errors import InvalidArgumentError, TooLargeError
from opserve_kernels._layout import as_rows
from opserve_kernels._memory import about_to_allocate, empty
from opserve_kernels._native.bounds import check_bounds
from opserve_kernels._native.gather import linear_rows
from opserve_kernels._placement import Allocation, DeviceTensor, on_device, on_host
from opserve_kernels._signatures import remember, shaped_arguments, signature

_UNIQUE_BYTES = 64  # of temporaries in `np.unique`, for each item


class Job(NamedTuple):
    """A call with its plan. Once it is admitted, only `unsupported` can still stop it."""

    op: Op
    tensors: dict[str, Array]
    plan: Plan


_outlines: dict[Hashable, tuple[Job, tuple[str, ...]] | None] = {}


def check_fits(result: Spec, max_bytes: int, what: str = "the result") -> None:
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


def _outline(form: Form, arguments: Mapping[str, Any]) -> Job:
    op = form.op
    check_names(op, arguments)
    tensors = read_tensors(op, arguments)
    about_to_touch(sum([tensors[name].nbytes for name in op.index_names if name in tensors]))  # Some rules read them.
    plan = op.rule(**tensors, **read_parameters(op, arguments))
    if form.in_place and plan.out.shape != tensors["x"].shape:
        raise InvalidArgumentError(
            f"{form.name} cannot put a result of shape {list(plan.out.shape)} in x of shape {list(tensors['x'].shape)}"
        )
    return Job(op, tensors, plan)


def outline_by_shapes(form: Form, arguments: Mapping[str, Any]) -> tuple[Job, tuple[str, ...]] | None:
    """The outline for every call of this signature, and the tensors to swap into it. None if it depends on values."""
    shaped = shaped_arguments(form.op, arguments)
    if shaped is None:
        return None
    job = _outline(form, {**arguments, **{name: Spec(arguments[name].dtype, arguments[name].shape) for name in shaped}})
    return None if UNKNOWN in job.plan.out.shape else (job, shaped)


def outline(form: Form, arguments: Mapping[str, Any]) -> Job:
    """Check a call's arguments and shapes. A tensor may be a `Spec`, to be swapped for its values before the run."""
    known = None
    if (key := signature(form.name, arguments)) is not None:
        try:
            known = _outlines[key]
        except KeyError:
            known = remember(_outlines, key, outline_by_shapes(form, arguments))
    if known is None:
        return _outline(form, arguments)
    (op, tensors, plan), shaped = known
    tensors = tensors.copy()
    for name in shaped:
        tensors[name] = arguments[name]
    return Job(op, tensors, plan)


def check_room(plan: Plan, max_bytes: int) -> None:
    check_fits(plan.out, max_bytes)
    for further in plan.further:
        check_fits(further, max_bytes - plan.out.nbytes)
    if plan.intermediate is not None:
        check_fits(plan.intermediate, max_bytes, "an intermediate")


def check_values(plan: Plan, tensors: Mapping[str, Array]) -> None:
    for bounds in plan.bounds:
        check_bounds(on_host(tensors[bounds.tensor]), bounds)
    if plan.check_values is not None:
        plan.check_values({name: on_host(tensor) for name, tensor in tensors.items()})


def admit(job: Job, max_bytes: int) -> Job:
    """Check what an outline leaves: that the result fits, and the values that have rules."""
    check_room(job.plan, max_bytes)
    check_values(job.plan, job.tensors)
    return job


def prepare(form: Form, arguments: Mapping[str, Any], max_bytes: int) -> Job:
    """Check everything about a call, whatever the back end, without allocating its result."""
    return admit(outline(form, arguments), max_bytes)


def with_host_tensors(job: Job) -> Job:
    if DeviceTensor not in map(type, job.tensors.values()):
        return job
    return job._replace(tensors={name: on_host(tensor) for name, tensor in job.tensors.items()})


def run_on_device(job: Job) -> dict[str, Array]:
    """The job's outputs by name, left on the CUDA device. Its tensors may lie there, or on the host."""
    op, tensors, plan = job
    if plan.constant is not None or not plan.out.nbytes:
        return run(job._replace(tensors={}), ORT_CUDA)  # No kernel runs.
    device, specs = cuda_device(), zip(op.outputs, (plan.out, *plan.further), strict=True)
    outputs = {name: on_device(dtype, shape, Allocation(device)) for name, (dtype, shape) in specs}
    kernels_of(ORT_CUDA)[op.name](*outputs.values(), **tensors, **plan.settings)
    return outputs


def run(job: Job, backend: str, out: Array | None = None) -> dict[str, Array]:
    """The job's outputs by name, in new memory of the host. The first may go in `out`."""
    if backend == ORT_CUDA and job.plan.constant is None and job.plan.out.nbytes:
        return {name: on_host(each, None if n else out) for n, (name, each) in enumerate(run_on_device(job).items())}
    op, tensors, plan = with_host_tensors(job)
    if out is None:
        out = empty(plan.out.shape, plan.out.dtype)
    about_to_touch(out.nbytes)
    outputs = {op.outputs[0]: out}
    if plan.further:
        outputs |= {
            name: empty(spec.shape, spec.dtype) for name, spec in zip(op.outputs[1:], plan.further, strict=True)
        }
    if plan.constant is not None:
        out.fill(plan.constant)
    elif out.size:
        kernels_of(backend)[op.name](*outputs.values(), **tensors, **plan.settings)
    return outputs


def write_rows(job: Job) -> None:
    """Run an op that `writes_rows` on `native`, straight into its `x`."""
    x = job.tensors["x"]
    # An operand that overlaps x must be read as it was before the first write.
    tensors = {
        name: tensor.copy() if name != "x" and np.may_share_memory(tensor, x) else tensor
        for name, tensor in job.tensors.items()
    }
    if x.size:
        kernels_of(NATIVE)[job.op.name](x, **tensors, **job.plan.settings)


def written_rows(job: Job) -> tuple[Array, Array]:
    """For an op that `writes_rows`: its `x` as a matrix, and the row that each update goes to."""
    x, index = job.tensors["x"], job.tensors["index"]
    return as_rows(x, index.shape[-1]), linear_rows(index, x.shape)


def rows_after(job: Job) -> tuple[Array, Array]:
    """The distinct rows that `write_rows` would change, and the values that it would leave there."""
    table, rows = written_rows(job)
    about_to_allocate(rows.size * (_UNIQUE_BYTES + 2 * table.shape[1] * table.itemsize))
    distinct, positions = np.unique(rows, return_inverse=True)
    values, updates = table[distinct], job.tensors["updates"].reshape(rows.size, table.shape[1])
    write_rows(job._replace(tensors={"x": values, "index": positions.reshape(-1, 1), "updates": updates}))
    return distinct, values
