"""Rewrites that spare a pipeline an intermediate. A fused step makes the same checks, so it hides no error."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opserve._pipelines.linking import Program
from opserve._pipelines.steps import OpStep, RunState
from opserve_kernels._api import INT64, OPS, BoundOp, charge_memory, check_results_fit, may_scan, on_host

_SEGMENT_FOLDS = ("segment_sum", "segment_mean", "segment_min", "segment_max")
S = TypeVar("S", bound=OpStep)
# A rule sees a step, the step that alone reads its result, and the argument that it is read as. It may replace both.
Rule: TypeAlias = Callable[[OpStep, OpStep, str], tuple[OpStep, OpStep] | None]


class _DeferredGather(OpStep):
    """Checks a gather of rows, and passes the bound op on in place of the rows."""

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any]:
        bound = self.check(values, state)
        if bound.tensors["indices"].ndim and bound.plan.out.nbytes:
            return {"out": bound}
        check_results_fit(bound.plan, state.available_bytes)
        return self.compute(bound, state)


class _SegmentsOfGather(OpStep):
    """A segment op that runs as `embedding_bag` when its data is a deferred gather."""

    def check(self, values: Mapping[str, Any], state: RunState) -> BoundOp:
        gather = values["data"]
        if not isinstance(gather, BoundOp):
            return super().check(values, state)
        segments = super().check({**values, "data": gather.plan.out}, state)
        x, indices = gather.tensors["x"], on_host(gather.tensors["indices"])
        may_scan(4 * indices.nbytes)
        if indices.min() < 0:  # A gather counts these from the end.
            charge_memory(25 * indices.size)
            indices = np.where(indices < 0, indices.astype(INT64) + len(x), indices)
        tensors = {"x": x, "indices": indices, "segment_ids": segments.tensors["segment_ids"]}
        settings = {"mode": self.variant.op.name.removeprefix("segment_")}
        return BoundOp(OPS["embedding_bag"], tensors, segments.plan._replace(settings=settings))


def _as(kind: type[S], step: OpStep, **changes: Any) -> S:
    return kind(**{each.name: getattr(step, each.name) for each in fields(step)} | changes)


def _gather_into_segments(gather: OpStep, reader: OpStep, argument: str) -> tuple[OpStep, OpStep] | None:
    if gather.variant.op.name != "gather" or reader.variant.op.name not in _SEGMENT_FOLDS or argument != "data":
        return None
    takes_rows = all(
        name not in gather.operands and gather.literals.get(name) in (None, 0) for name in ("axis", "batch_dims")
    )
    if not takes_rows or gather.backend != reader.backend:
        return None
    return _as(_DeferredGather, gather, allocates=False), _as(_SegmentsOfGather, reader)


RULES: tuple[Rule, ...] = (_gather_into_segments,)


def fuse(program: Program) -> None:
    steps = program.steps
    uses = Counter([*program.outputs.values(), *(slot for step in steps for slot in step.operands.values())])
    makers = {slot: at for at, step in enumerate(steps) for slot in step.results.values() if uses[slot] == 1}
    for at in range(len(steps)):
        for argument, slot in steps[at].operands.items():
            for rule in RULES if slot in makers else ():
                maker, reader = steps[makers[slot]], steps[at]
                if type(maker) is OpStep and type(reader) is OpStep and (fused := rule(maker, reader, argument)):
                    steps[makers[slot]], steps[at] = fused
