"""The in-process entry point."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from opserve_kernels._backends import NATIVE, backend_named
from opserve_kernels._catalogue import find
from opserve_kernels._catalogue.declaration import OpVariant
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import prepare, run, write_rows
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._machine import usable_memory
from opserve_kernels._shortcuts import Shortcut, shortcut_for
from opserve_kernels._signatures import remember, signature

_shortcuts: dict[Hashable, Shortcut | None] = {}
_seen: dict[Hashable, None] = {}  # A shortcut takes time to make, so a signature gets one only when it comes again.


def _in_place(variant: OpVariant, target: Array, arguments: dict[str, Any], backend: str) -> Array:
    bound = prepare(variant, arguments, usable_memory())
    x = bound.tensors["x"]
    if bound.plan.out.dtype != x.dtype:
        return run(bound, backend)["out"]
    if not target.flags.writeable:
        raise InvalidArgumentError(f"{variant.name} cannot write to x, which is read-only")
    if variant.op.writes_rows and backend == NATIVE and (x is target or np.may_share_memory(x, target)):
        write_rows(bound)
    else:
        target[...] = run(bound, backend)["out"]
    return target


def call(op: str, /, *, backend: str = NATIVE, **arguments: Any) -> Any:
    """Run an op, with its arguments by name: `call("sum", x=array, dims=[1])`.

    Returns an array, or a dict of them for an op with several outputs.
    An in-place op overwrites the caller's `x` when the datatype stays, and returns the result either way.
    Raises an `OpError` when the call is refused.
    """
    key = signature(op, arguments) if backend == NATIVE else None
    if (shortcut := _shortcuts.get(key)) is not None and (result := shortcut(arguments)) is not None:
        return result
    variant, backend = find(op), backend_named(backend)
    if variant.in_place and isinstance(arguments.get("x"), np.ndarray):
        result = _in_place(variant, arguments["x"], arguments, backend)
    else:
        outputs = run(prepare(variant, arguments, usable_memory()), backend)
        result = outputs.get("out", outputs)
    if key is not None and key not in _shortcuts:
        if key in _seen:
            remember(_shortcuts, key, shortcut_for(variant, arguments))
        else:
            remember(_seen, key, None)
    return result
