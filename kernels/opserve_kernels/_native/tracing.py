"""Records the passes that a kernel makes for some shapes, so that later calls can skip the Python between them.

The kernel runs on `Traced` tensors, which have no values. So a record cannot depend on any: a kernel that reaches for
one gets a `TypeError`, and is simply not recorded.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from opserve_kernels._datatypes import Array, DType, Shape
from opserve_kernels._memory import empty
from opserve_kernels._opaque import Opaque

SCRATCH = 0  # the slot of the memory that passes share
SCRATCH_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Traced(Opaque):
    """A tensor at some offset into one of a call's slots of memory."""

    slot: int
    offset: int


class Pass(NamedTuple):
    loop: Any
    arguments: tuple[Any, ...]
    extent: int
    most_pieces: int
    per_thread: int
    condition: tuple[Traced, bool] | None  # a flag, and whether it must be set for the pass to run


@dataclass
class Trace:
    passes: list[Pass] = field(default_factory=list)
    scratch_bytes: int = 0
    condition: tuple[Traced, bool] | None = None


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()


@contextmanager
def tracing() -> Iterator[Trace]:
    current.trace = Trace()
    try:
        yield current.trace
    finally:
        current.trace = None


def scratch(shape: Shape, dtype: DType) -> Array:
    """Unwritten memory for one pass to leave its results to the next."""
    if (trace := current.trace) is None:
        return empty(shape, dtype)
    tensor = Traced(dtype, shape, SCRATCH, trace.scratch_bytes)
    trace.scratch_bytes += -(-tensor.nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    return cast(Array, tensor)


def either(flag: Array, if_set: Callable[[], None], if_clear: Callable[[], None]) -> None:
    """Go on by the one INT64 in `flag`, which an earlier pass wrote. A trace holds both ways."""
    if (trace := current.trace) is None:
        (if_set if flag[0] else if_clear)()
        return
    assert trace.condition is None
    for is_set, branch in ((True, if_set), (False, if_clear)):
        trace.condition = cast(Traced, flag), is_set
        branch()
    trace.condition = None
