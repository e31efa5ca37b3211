"""Works out which of a model's inputs and outputs have the batch's rows along axis 0."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opserve._models.onnx_rows import BATCH, RowTrace
from opserve._models.signature import Port

_MAX_TRIED_ALONE = 8  # Each try runs shape inference over the whole graph.


class BatchAxes(NamedTuple):
    """Each row of these outputs comes from the same row of these inputs, and from the other inputs whole."""

    inputs: frozenset[str] = frozenset()
    outputs: frozenset[str] = frozenset()
    obstacle: str = ""  # If there are none, this says why.


def _has_variable_rows(port: Port) -> bool:
    return port.shape is None or (bool(port.shape) and not isinstance(port.shape[0], int))


def _row_symbol(port: Port) -> str | None:
    first = port.shape[0] if port.shape else None
    return first if isinstance(first, str) else None


class _Finder:
    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port], all_have_batch_axis: bool) -> None:
        self._inputs = [port for port in inputs if _has_variable_rows(port)]
        self._outputs = [port for port in outputs if _has_variable_rows(port)]
        self._all = frozenset(port.name for port in self._inputs)
        self._all_have_batch_axis = all_have_batch_axis or len(self._all) == 1

    def _named(self, symbol: str | None) -> frozenset[str]:
        """Return the inputs whose axis 0 has this name."""
        return frozenset(port.name for port in self._inputs if symbol and _row_symbol(port) == symbol)

    def candidates(self) -> Iterator[frozenset[str]]:
        """Yield the sets of inputs that might be stacked, the likeliest first."""
        yield from (self._named(_row_symbol(port)) for port in self._outputs)
        yield self._all
        yield from (frozenset([port.name]) for port in self._inputs[:_MAX_TRIED_ALONE])

    def _is_declared(self, output: Port, stacked: frozenset[str]) -> bool:
        """Return whether the model's signature says that an output has the rows of just these inputs."""
        symbol = _row_symbol(output)
        named = self._named(symbol)
        if named:
            return stacked == named and symbol not in (output.shape or ())[1:]
        share_a_name = self._named(_row_symbol(self._inputs[0])) == self._all
        return stacked == self._all and (self._all_have_batch_axis or share_a_name)

    def _follows(self, output: Port, stacked: frozenset[str], trace: RowTrace) -> bool:
        name = output.name
        if name in trace.mixed or name not in trace.from_rows or trace.batch_axis(name) != 0:
            return False
        return BATCH in trace.shapes.get(name, ()) or self._is_declared(output, stacked)

    def try_stacking(self, stacked: frozenset[str], skeleton: bytes | None) -> BatchAxes:
        obstacle = "no output has an input's axis 0 as its own axis 0"
        if skeleton is None:
            outputs = [port.name for port in self._outputs if self._is_declared(port, stacked)]
        else:
            trace = RowTrace(skeleton, stacked)
            outputs = [port.name for port in self._outputs if self._follows(port, stacked, trace)]
            if trace.mixed:
                obstacle = f"its node {next(iter(trace.mixed.values()))} works across rows"
        return BatchAxes(stacked, frozenset(outputs)) if outputs else BatchAxes(obstacle=obstacle)


def find_batch_axes(
    inputs: Sequence[Port], outputs: Sequence[Port], skeleton: bytes | None, all_have_batch_axis: bool
) -> BatchAxes:
    """Return the inputs whose stacking serves the most outputs. Without a `skeleton`, only the axes' names tell.

    `all_have_batch_axis` is what a config.pbtxt with a `max_batch_size` declares.
    """
    finder = _Finder(inputs, outputs, all_have_batch_axis)
    tried: list[BatchAxes] = []
    for stacked in dict.fromkeys(filter(None, finder.candidates())):
        tried.append(finder.try_stacking(stacked, skeleton))
        if len(tried[-1].outputs) == len(outputs):
            break
    none = BatchAxes(obstacle="no input has a variable axis 0")
    return max(tried, key=lambda axes: len(axes.outputs), default=none)
