"""The in-process entry point."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from opserve_kernels._catalogue import find
from opserve_kernels._catalogue.declaration import Form
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import NATIVE, backend_named, kernels_of, outline_by_shapes, prepare, run, write_rows
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._machine import usable_memory
from opserve_kernels._memory import allocator
from opserve_kernels._native.bounds import bounds_checker
from opserve_kernels._signatures import remember, signature

Shortcut: TypeAlias = Callable[[dict[str, Any]], Array]
_shortcuts: dict[Hashable, Shortcut | None] = {}


def _shortcut(form: Form, arguments: dict[str, Any]) -> Shortcut | None:
    """What is left to do for another native call of a signature that has run: check its values, and compute."""
    known = outline_by_shapes(form, arguments)
    if known is None or form.in_place:
        return None
    (op, tensors, plan), shaped = known
    if (
        plan.further
        or plan.constant is not None
        or not plan.out.nbytes
        or not all(b.tensor in shaped for b in plan.bounds)
    ):
        return None
    numbers = {name: tensor for name, tensor in tensors.items() if name not in shaped}
    parameters = [name for name in arguments if name not in shaped]
    checks = [(bounds.tensor, bounds_checker(tensors[bounds.tensor].dtype, bounds)) for bounds in plan.bounds]
    kernel, fixed, check_values = kernels_of(NATIVE)[op.name], {**numbers, **plan.settings}, plan.check_values
    allocate = allocator(plan.out.shape, plan.out.dtype)

    def repeat(arguments: dict[str, Any]) -> Array:
        for name in parameters:
            del arguments[name]
        arguments |= fixed
        for name, check in checks:
            check(arguments[name])
        if check_values is not None:
            check_values(arguments)
        kernel(out := allocate(), **arguments)
        return out

    return repeat


def _in_place(form: Form, target: Array, arguments: dict[str, Any], backend: str) -> Array:
    job = prepare(form, arguments, usable_memory())
    x = job.tensors["x"]
    if job.plan.out.dtype != x.dtype:
        return run(job, backend)["out"]
    if not target.flags.writeable:
        raise InvalidArgumentError(f"{form.name} cannot write to x, which is read-only")
    if form.op.writes_rows and backend == NATIVE and (x is target or np.may_share_memory(x, target)):
        write_rows(job)
    else:
        target[...] = run(job, backend)["out"]
    return target


def call(op: str, /, *, backend: str = NATIVE, **arguments: Any) -> Any:
    """Run an op, with its arguments by name: `call("sum", x=array, dims=[1])`.

    Returns an array, or a dict of them for an op with several outputs.
    An in-place op overwrites the caller's `x` when the datatype stays, and returns the result either way.
    Raises an `OpError` when the call is refused.
    """
    key = signature(op, arguments) if backend == NATIVE else None
    if (shortcut := _shortcuts.get(key)) is not None:
        return shortcut(arguments)
    form, backend = find(op), backend_named(backend)
    if form.in_place and isinstance(arguments.get("x"), np.ndarray):
        return _in_place(form, arguments["x"], arguments, backend)
    outputs = run(prepare(form, arguments, usable_memory()), backend)
    if key is not None and key not in _shortcuts:
        remember(_shortcuts, key, _shortcut(form, arguments))
    return outputs.get("out", outputs)
