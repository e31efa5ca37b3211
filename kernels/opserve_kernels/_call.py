"""The in-process entry point."""

from typing import Any

import numpy as np

from opserve_kernels._catalogue import find
from opserve_kernels._engine import NATIVE, backend_named, prepare, run, write_rows
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._machine import usable_memory


def call(op: str, /, *, backend: str = NATIVE, **arguments: Any) -> Any:
    """Run an op, with its arguments by name: `call("sum", x=array, dims=[1])`.

    Returns an array, or a dict of them for an op with several outputs.
    An in-place op overwrites the caller's `x` when the datatype stays, and returns the result either way.
    Raises an `OpError` when the call is refused.
    """
    form = find(op)
    backend = backend_named(backend)
    job = prepare(form, arguments, usable_memory())
    target = arguments.get("x")
    if not (form.in_place and isinstance(target, np.ndarray) and job.plan.out.dtype == job.tensors["x"].dtype):
        outputs = run(job, backend)
        return outputs.get("out", outputs)
    if not target.flags.writeable:
        raise InvalidArgumentError(f"{op} cannot write to x, which is read-only")
    if form.op.writes_rows and backend == NATIVE and np.may_share_memory(job.tensors["x"], target):
        write_rows(job)
    else:
        target[...] = run(job, backend)["out"]
    return target
