"""What is left to do for another native call of a signature that has run: check its values, and compute."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opserve_kernels._backends import NATIVE, kernels_of
from opserve_kernels._catalogue.declaration import OpVariant
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import BoundOp, check_values, outline_by_shapes
from opserve_kernels._errors import OpError
from opserve_kernels._memory import allocator
from opserve_kernels._native.replay import Replay, recorded

# Gives None, having changed nothing, for a call that must go the long way, as one that will be refused does.
Shortcut: TypeAlias = Callable[[dict[str, Any]], Any]


def _runner(bound: BoundOp, shaped: tuple[str, ...], in_place: bool) -> Replay:
    """It takes the `shaped` tensors, and then the outputs unless they are `in_place`."""
    op, fixed, plan = bound
    kernel, specs = kernels_of(NATIVE)[op.name], [fixed[name] for name in shaped]

    def work(*given: Array) -> None:
        tensors = fixed | dict(zip(shaped, given, strict=False))
        check_values(plan, tensors)
        kernel(*([tensors["x"]] if in_place else given[len(shaped) :]), **tensors, **plan.settings)

    def in_python(given: list[Array]) -> bool:
        try:
            work(*given)
        except OpError:
            return False
        return True

    return recorded(work, specs if in_place else [*specs, plan.out, *plan.extra_outputs]) or in_python


def shortcut_for(variant: OpVariant, arguments: dict[str, Any]) -> Shortcut | None:
    known = outline_by_shapes(variant, arguments)
    if known is None:
        return None
    bound, shaped = known
    op, _, plan = bound
    if (
        plan.constant is not None
        or not plan.out.nbytes
        or (variant.in_place and not (op.writes_rows and "x" in shaped))
    ):
        return None
    run = _runner(bound, shaped, variant.in_place)
    allocators = [allocator(spec.shape, spec.dtype) for spec in (plan.out, *plan.extra_outputs)]
    allocate, operands = allocators[0], [name for name in shaped if name != "x"]

    def one_output(arguments: dict[str, Any]) -> Any:
        out = allocate()
        return out if run([*map(arguments.__getitem__, shaped), out]) else None

    def several_outputs(arguments: dict[str, Any]) -> Any:
        outputs = [each() for each in allocators]
        ran = run([*map(arguments.__getitem__, shaped), *outputs])
        return dict(zip(op.outputs, outputs, strict=False)) if ran else None

    def in_place(arguments: dict[str, Any]) -> Any:
        x = arguments["x"]
        for name in operands:
            if np.may_share_memory(arguments[name], x):
                return None
        return x if run([*map(arguments.__getitem__, shaped)]) else None

    return in_place if variant.in_place else several_outputs if plan.extra_outputs else one_output
