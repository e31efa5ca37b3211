"""Checks the indices that a model gathers by. On the CPU a bad one is an error, but CUDA would give zeros for it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opserve_kernels._api import INT64, Array, DType, InvalidArgumentError, check_indices, on_host


class InputGuard(NamedTuple):
    """An input, such as token ids, that indexes an axis of a known size. It is checked before the model runs."""

    name: str
    size: int
    wraps: bool


class ComputedGuard(NamedTuple):
    """Indices that the model computes. They and the shape that they index are extra outputs, checked after the run."""

    node: str
    indices: str
    shape: str
    axis: int
    takes_coordinates: bool  # The last axis of its indices holds one for each axis from `axis` on.

    def check(self, outputs: Mapping[str, Array]) -> None:
        indices = outputs[self.indices]
        shape = on_host(outputs[self.shape]).tolist()
        if not self.takes_coordinates:
            check_indices("indices", indices, shape[self.axis], True)
            return
        coordinates = on_host(indices)
        for at in range(coordinates.shape[-1]):
            check_indices("indices", coordinates[..., at].copy(), shape[self.axis + at], True)


class IndexGuards(NamedTuple):
    inputs: Sequence[InputGuard] = ()
    computed: Sequence[ComputedGuard] = ()
    unchecked: Sequence[str] = ()  # These nodes' indices can be checked neither before the run nor after it.

    @property
    def outputs(self) -> dict[str, DType]:
        """Return the extra outputs that each run must fetch."""
        return {name: INT64 for guard in self.computed for name in (guard.indices, guard.shape)}

    def check_inputs(self, inputs: Mapping[str, Array]) -> None:
        for name, size, wraps in self.inputs:
            if name in inputs:
                check_indices(name, inputs[name], size, wraps)

    def checked(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Check a run's extra outputs, and return the others."""
        for guard in self.computed:
            try:
                guard.check(outputs)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"the model failed on these inputs: in {guard.node}, {error}") from None
        extra = self.outputs
        return {name: tensor for name, tensor in outputs.items() if name not in extra}
