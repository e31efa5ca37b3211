"""A short way for a client in a loop, which sends the same JSON before different bytes.

Once that JSON has run as a small, plain op, all that it says has been checked. So it goes straight to `call`, which
checks the values and replays the op's passes.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from opserve._core.messages import Reply, Request
from opserve._names import OP_MODEL_PREFIX
from opserve_kernels import call
from opserve_kernels._backends import NATIVE
from opserve_kernels._catalogue.declaration import OpVariant
from opserve_kernels._engine import BoundOp, outline_by_shapes
from opserve_kernels._signatures import remember

_SMALL_BYTES = 1 << 22  # A replay cannot be deferred, nor its scratch counted.
_MAX_KEPT = 256


class _Repeat(NamedTuple):
    parameters: Mapping[str, Any]
    wanted: Sequence[str]
    result_bytes: int


class Repeats:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Repeat | None] = {}

    def note(
        self, variant: OpVariant, request: Request, parameters: Mapping[str, Any], bound: BoundOp, wanted: Sequence[str]
    ) -> None:
        """For a request that ran on `native`, with no resident tensor and no timeout."""
        key = variant.name, request.whole_json
        if request.whole_json is None or variant.in_place or key in self._known:
            return
        result_bytes = sum(spec.nbytes for spec in (bound.plan.out, *bound.plan.extra_outputs))
        spanned = len(request.body) + result_bytes + (bound.plan.intermediate or bound.plan.out).nbytes
        suits = spanned <= _SMALL_BYTES and outline_by_shapes(variant, {**parameters, **request.inputs}) is not None
        remember(self._known, key, _Repeat(parameters, wanted, result_bytes) if suits else None, _MAX_KEPT)

    def answer(self, variant: OpVariant, request: Request) -> Reply | None:
        if (repeat := self._known.get((variant.name, request.whole_json))) is None:
            return None
        held = request.account.held
        result = call(variant.name, backend=NATIVE, **repeat.parameters, **request.inputs)
        request.account.hold(held + repeat.result_bytes)
        outputs = {name: result[name] for name in repeat.wanted} if type(result) is dict else {"out": result}
        return Reply(OP_MODEL_PREFIX + variant.name, "1", outputs, {"backend": NATIVE})
