"""Rewrites that spare a pipeline an intermediate. A fused step makes the same checks, so it hides no error."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opserve._core.context import RequestContext
from opserve._core.searches import NEAREST, run_search
from opserve._pipelines.linking import Program
from opserve._pipelines.steps import OpStep, RunState, Waiting
from opserve_kernels._api import (
    FP64,
    INT64,
    NATIVE,
    OPS,
    Array,
    BoundOp,
    charge_memory,
    check_results_fit,
    may_scan,
    on_host,
)
from opserve_kernels._api.tables import Search

_SEGMENT_FOLDS = ("segment_sum", "segment_mean", "segment_min", "segment_max")
_MIN_ROWS_PER_HIT = 64  # With fewer, picking from all the scores is faster than a search.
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


class _DeferredMatmul(OpStep):
    """Checks a product of matrices or vectors, and passes the bound op on in place of the scores."""

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any]:
        return {"out": self.check(values, state)}


def _rows_and_queries(product: BoundOp, layout: tuple[int, int, int]) -> tuple[Array, Array, bool] | None:
    """Return a product's operands as a search sees them, and whether its queries' axis comes after the rows'."""
    (x, y), (outer, length, inner) = (product.tensors[name] for name in "xy"), layout
    is_transposed = product.plan.settings["transpose_y"]
    if y.ndim == 2 and is_transposed and (length, inner) == (len(y), 1):
        return y, x, False
    if x.ndim == 2 and y.ndim <= 2 and (outer, length) == (1, len(x)):
        return x, y if is_transposed else y.T, True
    return None


class _TopOfMatmul(OpStep):
    """A `top_k` that runs as a search where it picks among the rows of a deferred product's operand."""

    def _search(self, product: BoundOp, top: BoundOp, state: RunState) -> tuple[Search, bool] | None:
        backends, layout, dtype = self.backends(state), top.plan.settings["layout"], top.plan.out.dtype
        outer, length, inner = layout
        k = math.prod(top.plan.out.shape) // max(outer * inner, 1)
        if (backends.named or backends.default) != NATIVE or dtype == FP64 or not 0 < k <= length // _MIN_ROWS_PER_HIT:
            return None
        found = _rows_and_queries(product.on_host(), layout)
        if found is None or found[0].dtype not in NEAREST.datatypes:
            return None
        (rows, queries, is_swapped), largest = found, top.plan.settings["largest"]
        may_scan(16 * queries.size)
        charge_memory(16 * queries.size)
        queries = queries.astype(FP64) * (1 if largest else -1)
        return Search(rows, queries, k, "dot", score_type=dtype, nan_first=largest), is_swapped

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any] | Waiting:
        product = values["x"]
        top = self.check({**values, "x": product.plan.out}, state)
        if (found := self._search(product, top, state)) is None:
            check_results_fit(product.plan, state.available_bytes)
            return self.compute(top.with_tensors({"x": self.compute(product, state)["out"]}), state)
        (search, is_swapped), (dtype, shape) = found, top.plan.out
        state.backends_used[NATIVE] = None

        def as_top_k(scores: Array, indices: Array) -> Mapping[str, Any]:
            may_scan(64 * scores.size)
            charge_memory(16 * scores.size)
            results = {"values": (scores if search.nan_first else 0 - scores).astype(dtype), "indices": indices}
            return {
                name: np.ascontiguousarray(each.T if is_swapped else each).reshape(shape)
                for name, each in results.items()
            }

        async def results(context: RequestContext) -> Mapping[str, Any]:
            best = await run_search(search, id(search.x) in state.transaction.tensors_read, context)
            return await context.compute(partial(as_top_k, *best))

        return results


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


def _matmul_into_top_k(matmul: OpStep, reader: OpStep, argument: str) -> tuple[OpStep, OpStep] | None:
    if (matmul.variant.op.name, reader.variant.op.name, argument) != ("matmul", "top_k", "x"):
        return None
    if matmul.backend != reader.backend:
        return None
    return _as(_DeferredMatmul, matmul, allocates=False), _as(_TopOfMatmul, reader)


RULES: tuple[Rule, ...] = (_gather_into_segments, _matmul_into_top_k)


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
