"""The in-process entry point."""

from typing import Any

import numpy as np

from opserve_kernels._arguments import with_declared_names
from opserve_kernels._backends import NATIVE, backend_named
from opserve_kernels._catalogue import find_op
from opserve_kernels._engine import bind, check_values, run
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._machine import usable_memory
from opserve_kernels._row_updates import RowWrite


def call(op: str, /, *, backend: str = NATIVE.name, **arguments: Any) -> Any:
    """Run an op, with its arguments by name: `call("sum", x=array, dims=[1])`.

    It returns an array, or a dict of them for an op with several outputs, and raises an `OpError` if it refuses.
    An in-place op overwrites the caller's array when the datatype stays, and returns the result either way.
    """
    variant = find_op(op)
    chosen = backend_named(backend)
    arguments = with_declared_names(variant.op, arguments)
    bound = check_values(bind(variant, arguments), usable_memory())
    name = variant.mutates
    if not (name and isinstance(arguments[name], np.ndarray) and bound.plan.out.dtype == bound.tensors[name].dtype):
        outputs = run(bound, chosen)
        return outputs.get("out", outputs)
    target = arguments[name]
    read_as = bound.tensors[name]
    if not target.flags.writeable:
        raise InvalidArgumentError(f"{variant.name} cannot write to {name}, which is read-only")
    if bound.op.row_update and chosen is NATIVE and (read_as is target or np.may_share_memory(read_as, target)):
        RowWrite(bound).apply()
    else:
        target[...] = run(bound, chosen)["out"]
    return target
