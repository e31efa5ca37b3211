"""Runs a saved pipeline's ops on made-up tensors, so that their loops are compiled before its first request.

No model or plug-in runs, and nothing stored is read or written. A model's results are made up from its shapes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opserve._pipelines.linking import Program
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import OpStep, Planning, RunState, Step
from opserve._tables.tables import Tables
from opserve._tensors.backends import BackendChoice
from opserve_kernels._api import BYTES, UNKNOWN, Array, Backend, OpError, TensorSpec

# Which loop runs depends on the shape. Each pair is a size for a free axis 0, and one for any other free axis.
_SIZES = ((1, 4), (1, 16), (4, 16), (1, 256), (32, 64), (128, 256))
_MAX_BYTES = 1 << 26
_MAX_RESIDENT_BYTES = 1 << 23  # A larger resident tensor is replaced by one with fewer rows.


class _Run:
    def __init__(self, tables: Tables, backends: BackendChoice, rows: int, length: int) -> None:
        self._state = RunState(backends, tables, _MAX_BYTES, {})
        self._schemas = {name: table.schema for name, table in dict(tables.store.tables).items()}
        self._rows = rows
        self._length = length
        self._values: dict[int, Any] = {}

    def make_up(self, slot: int, spec: TensorSpec) -> None:
        free = [self._rows, *[self._length] * len(spec.shape)]
        shape = tuple(free[axis] if size == UNKNOWN else size for axis, size in enumerate(spec.shape))
        if TensorSpec(spec.dtype, shape).nbytes <= _MAX_BYTES:
            self._values[slot] = np.full(shape, b"" if spec.dtype == BYTES else 1, spec.dtype)

    def _compute(self, step: OpStep, operands: dict[str, Any]) -> Mapping[str, Any]:
        for name in operands.keys() & step.variant.op.index_names:
            operands[name] = np.zeros(operands[name].shape, operands[name].dtype)  # These are always within bounds.
        results = step.run(operands, self._state)
        return {} if callable(results) else results

    def take(self, step: Step) -> None:
        if not all(slot in self._values for slot in step.operands.values()):
            return
        operands = {name: self._values[slot] for name, slot in step.operands.items()}
        if isinstance(step, OpStep) and step.variant.op.function is None:
            with suppress(OpError):  # Made-up values may be refused, as an empty text is for an image.
                self._values |= {step.results[name]: each for name, each in self._compute(step, operands).items()}
        if self._values.keys().isdisjoint(step.results.values()) and all(map(_is_tensor, operands.values())):
            planning = Planning(_MAX_BYTES, lambda model, inputs: model.declared_outputs(inputs), self._schemas)
            with suppress(OpError):
                for name, spec in step.plan(operands, planning).items():
                    self.make_up(step.results[name], spec)


def _is_tensor(value: object) -> bool:
    """A step that is fused into the next gives its checked arguments in place of a tensor."""
    return hasattr(value, "dtype")


def _smaller(resident: Array) -> TensorSpec:
    if resident.nbytes <= _MAX_RESIDENT_BYTES:
        return TensorSpec(resident.dtype, resident.shape)
    rows = max(len(resident) * _MAX_RESIDENT_BYTES // resident.nbytes, 1)
    return TensorSpec(resident.dtype, (rows, *resident.shape[1:]))


def pipeline_rehearsal(
    program: Program, saved: SavedPipeline, tables: Tables, backend: Backend
) -> Iterator[Callable[[], None]]:
    given = {program.inputs[port.name]: TensorSpec(port.dtype, tuple(port.shown_shape)) for port in saved.inputs}
    for name, slot in program.residents.items():
        with suppress(OpError):
            given[slot] = _smaller(tables.store.find(name).array)
    # A back end that runs where the data lies would leave made-up tensors to `native`, so it is also named explicitly.
    choices = [None, backend] if backend.follows_the_data else [None]
    for named in choices:
        for rows, length in _SIZES:
            run = _Run(tables, BackendChoice(named, backend), rows, length)
            for slot, spec in given.items():
                run.make_up(slot, spec)
            yield from (partial(run.take, step) for step in program.steps)
