"""Fuses pairs of steps to avoid a large intermediate. A fused step makes the same checks, so it hides no error."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opserve._pipelines.linking import Program
from opserve._pipelines.steps import Estimate, OpStep, RunState
from opserve._runtime.context import RequestContext
from opserve._tensors.backends import BackendChoice, Waiting
from opserve._tensors.searches import NEAREST, has_shareable_size
from opserve_kernels._api import (
    FLOATS,
    FP64,
    FREE,
    INT64,
    NATIVE,
    OPS,
    SORT_COST,
    Array,
    BoundOp,
    Cost,
    ProgrammableDevice,
    bind,
    charge_memory,
    check_results_fit,
    device_of,
    find_op,
    on_host,
)

_SEGMENT_FOLDS = ("segment_sum", "segment_mean", "segment_min", "segment_max")
_CONVERSION_PASSES = 8  # Queries may be transposed, widened and negated.
_MIN_ROWS_PER_HIT = 64  # With fewer, picking from all the scores is faster than a search.
S = TypeVar("S", bound=OpStep)
# A rule sees a step, the step that alone reads its result, and the argument that it is read as. It may replace both.
Rule: TypeAlias = Callable[[OpStep, OpStep, str], tuple[OpStep, OpStep] | None]


class _DeferredGather(OpStep):
    """Checks a gather of rows, and passes the bound op on in place of the rows."""

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate | None:
        bound = self.bind(known, state)
        if bound is None:
            return None
        is_deferred = bool(bound.tensors["indices"].shape)
        return Estimate(bound.check_cost if is_deferred else self.backends(state).cost(bound), {"out": bound})

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any]:
        bound = self.check(values, state)
        if bound.tensors["indices"].ndim and bound.plan.out.nbytes:
            return {"out": bound}
        check_results_fit(bound.plan, state.available_bytes)
        return self.compute(bound, state)


def _non_negative(indices: Array, rows: int, backends: BackendChoice) -> Array:
    """Return a gather's indices, with each negative one replaced by the position that it stands for."""
    device = device_of(indices)
    if isinstance(device, ProgrammableDevice):  # Looking for a negative one would mean waiting for the device.
        return backends.call("remainder", x=device.as_int64(indices), y=max(rows, 1))
    indices = on_host(indices)
    if indices.min() >= 0:
        return indices
    charge_memory(25 * indices.size)
    return np.where(indices < 0, indices.astype(INT64) + rows, indices)


class _SegmentsOfGather(OpStep):
    """A segment op that runs as `embedding_bag` when its data is a deferred gather."""

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate | None:
        data = known["data"]
        return super().estimate({**known, "data": data.plan.out if isinstance(data, BoundOp) else data}, state)

    def check(self, values: Mapping[str, Any], state: RunState) -> BoundOp:
        gather = values["data"]
        if not isinstance(gather, BoundOp):
            return super().check(values, state)
        segments = super().check({**values, "data": gather.plan.out}, state)
        x = gather.tensors["x"]
        indices = _non_negative(gather.tensors["indices"], len(x), self.backends(state))
        tensors = {"x": x, "indices": indices, "segment_ids": segments.tensors["segment_ids"]}
        plan = segments.plan._replace(settings={"mode": self.variant.op.name.removeprefix("segment_")})
        return BoundOp(OPS["embedding_bag"], tensors, plan, gather.pending + segments.pending)


class _DeferredMatmul(OpStep):
    """Checks a product of matrices or vectors, and passes the bound op on in place of the scores."""

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate | None:
        bound = self.bind(known, state)
        if bound is None:
            return None
        return Estimate(FREE, {"out": bound})

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any]:
        return {"out": self.check(values, state)}


class _Operands(NamedTuple):
    """A product's operands as a search sees them."""

    rows: Array
    queries: Array
    has_query_columns: bool = False  # Each query is a column of its operand.
    is_swapped: bool = False  # In the product, the queries' axis comes after the rows'.


def _rows_and_queries(product: BoundOp, layout: tuple[int, int, int]) -> _Operands | None:
    x = product.tensors["x"]
    y = product.tensors["y"]
    outer, length, inner = layout
    is_transposed = product.plan.settings["transpose_y"]
    x_rank = len(x.shape)  # While a step is being estimated, an operand may be only a spec.
    y_rank = len(y.shape)
    if y_rank == 2 and is_transposed and (length, inner) == (y.shape[0], 1):
        return _Operands(y, x)
    if x_rank == 2 and y_rank <= 2 and (outer, length) == (1, x.shape[0]):
        return _Operands(x, y, has_query_columns=y_rank == 2 and not is_transposed, is_swapped=y_rank == 2)
    return None


def _hit_count(top: BoundOp) -> int:
    """Return the `k` of a `top_k`, after any clamping."""
    outer, _, inner = top.plan.settings["layout"]
    return int(math.prod(top.plan.out.shape) // max(outer * inner, 1))


def _as_search(product: BoundOp, top: BoundOp, backends: BackendChoice) -> _Operands | None:
    """Return the operands of a search that gives what a `top_k` of the product would, if one does so faster."""
    layout = top.plan.settings["layout"]
    operands = _rows_and_queries(product, layout)
    if operands is None or operands.rows.dtype not in NEAREST.datatypes:
        return None
    if top.plan.out.dtype == FP64:  # A search gives its scores as FP32.
        return None
    if not 0 < _hit_count(top) <= layout[1] // _MIN_ROWS_PER_HIT:
        return None
    backend = backends.choose(product)
    return operands if backend is NATIVE or NEAREST.name in backend.kernels else None


def _finishing_cost(top: BoundOp) -> Cost:
    return Cost(SORT_COST * math.prod(top.plan.out.shape), signature=hash((top.plan.cost.signature, "finish")))


def _search_for(top: BoundOp, operands: _Operands, k: int, backends: BackendChoice) -> BoundOp:
    """Return the `nearest` that ranks rows as a `top_k` ranks their products."""
    queries = operands.queries
    largest = top.plan.settings["largest"]
    if operands.has_query_columns:
        queries = backends.call("transpose", x=queries)
    if queries.ndim > 2:
        queries = queries.reshape(math.prod(queries.shape[:-1]), queries.shape[-1])
    if not largest or queries.dtype not in FLOATS:
        queries = backends.call("cast", x=queries, datatype=FP64)
    if not largest:
        queries = backends.call("multiply", x=queries, y=-1)
    search = bind(find_op(NEAREST.name), {"x": operands.rows, "queries": queries, "k": k})
    settings = {**search.plan.settings, "score_type": top.plan.out.dtype, "nan_first": largest}
    return search._replace(plan=search.plan._replace(settings=settings))


def _as_top_k(top: BoundOp, is_swapped: bool, backends: BackendChoice, hits: Mapping[str, Array]) -> dict[str, Array]:
    values = hits["scores"]
    if not top.plan.settings["largest"]:
        values = backends.call("subtract", x=0, y=values)
    if values.dtype != top.plan.out.dtype:
        values = backends.call("cast", x=values, datatype=top.plan.out.dtype)
    results = {"values": values, "indices": hits["indices"]}
    if is_swapped:
        results = {name: backends.call("transpose", x=each) for name, each in results.items()}
    return {name: each.reshape(top.plan.out.shape) for name, each in results.items()}


class _TopOfMatmul(OpStep):
    """A `top_k` that runs as a search where it picks among the rows of a deferred product's operand."""

    def estimate(self, known: Mapping[str, Any], state: RunState) -> Estimate | None:
        product = known["x"]
        top = self.bind({**known, "x": product.plan.out}, state)
        if top is None:
            return None
        backends = self.backends(state)
        operands = _as_search(product, top, backends)
        if operands is None:
            return Estimate(backends.cost(product).plus(backends.cost(top)), None)
        rows = operands.rows
        count = math.prod(product.plan.out.shape) // rows.shape[0]
        nbytes = _CONVERSION_PASSES * operands.queries.nbytes
        if not (has_shareable_size(rows, count) and backends.is_kept(rows)):
            nbytes += count * rows.nbytes + _finishing_cost(top).nbytes
        signature = hash((product.plan.cost.signature, top.plan.cost.signature, "search"))
        return Estimate(Cost(nbytes, signature=signature), None)

    def run(self, values: Mapping[str, Any], state: RunState) -> Mapping[str, Any] | Waiting:
        product = values["x"]
        backends = self.backends(state)
        top = self.check({**values, "x": product.plan.out}, state)
        operands = _as_search(product, top, backends)
        if operands is None:
            check_results_fit(product.plan, state.available_bytes)
            return self.compute(top.with_tensors({"x": self.compute(product, state)["out"]}), state)
        finish = partial(_as_top_k, top, operands.is_swapped, backends)
        started = backends.start(_search_for(top, operands, _hit_count(top), backends), keep_on_device=True)
        if not callable(started):
            return finish(started)

        async def results(context: RequestContext) -> Mapping[str, Any]:
            return await context.run(partial(finish, await started(context)), _finishing_cost(top))

        return results


def _as(kind: type[S], step: OpStep, **changes: Any) -> S:
    """Copy a step into a subclass of `OpStep`."""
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
    producers = {slot: at for at, step in enumerate(steps) for slot in step.results.values() if uses[slot] == 1}
    for at in range(len(steps)):
        for argument, slot in steps[at].operands.items():
            if slot not in producers:
                continue
            for rule in RULES:
                producer = steps[producers[slot]]
                reader = steps[at]
                if type(producer) is not OpStep or type(reader) is not OpStep:  # A step is fused at most once.
                    continue
                fused = rule(producer, reader, argument)
                if fused:
                    steps[producers[slot]], steps[at] = fused
