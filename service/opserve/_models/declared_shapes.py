"""The shapes that a config.pbtxt shows to callers, and the `reshape` between those and the model's own."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from opserve._models.configuration import Configuration
from opserve._models.signature import Port
from opserve._models.warmup_samples import datatype_of
from opserve_client._wire.tensors import NAMES
from opserve_kernels._api import UNKNOWN, Shape, TensorSpec

T = TypeVar("T")


class _Reshape(NamedTuple):
    """Two patterns of shapes with as many elements. Their variable sizes correspond, in order."""

    source: Shape
    target: Shape

    @property
    def is_valid(self) -> bool:
        fixed = [math.prod(size for size in each if size != UNKNOWN) for each in self]
        return self.source.count(UNKNOWN) == self.target.count(UNKNOWN) and fixed[0] == fixed[1] > 0

    def apply(self, tensor: Any) -> Any | None:
        """Reshape a tensor or its spec, or return None if it does not have the source's shape."""
        pairs = list(zip(self.source, tensor.shape, strict=False))
        if len(tensor.shape) != len(self.source) or any(UNKNOWN not in pair and pair[0] != pair[1] for pair in pairs):
            return None
        variable = (size for pattern, size in pairs if pattern == UNKNOWN)
        shape = tuple(next(variable) if size == UNKNOWN else size for size in self.target)
        return tensor._replace(shape=shape) if type(tensor) is TensorSpec else tensor.reshape(shape)


def _fits(port: Port, shape: Shape) -> bool:
    return min(shape, default=0) >= UNKNOWN and port.accepts(TensorSpec(port.dtype, shape))


def _port_for(entry: Any, kind: str, ports: Mapping[str, Port]) -> Port:
    port = ports.get(entry.name)
    if port is None:
        raise ValueError(f"config.pbtxt has the {kind} {entry.name!r}, but the model has {', '.join(ports)}")
    if entry.data_type and datatype_of(entry) != NAMES[port.dtype]:
        raise ValueError(
            f"config.pbtxt has the {kind} {entry.name!r} as {datatype_of(entry)}, but it is {NAMES[port.dtype]}"
        )
    return port


class DeclaredShapes:
    def __init__(self, configuration: Configuration, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        """Raise a ValueError if the config does not fit the model. If it lists outputs, callers get only those."""
        self._batch_axes = configuration.batch_axes
        config = configuration.triton
        inputs, self._to_model = self._read("input", config.input if config else (), inputs)
        self.inputs = [port for port in inputs if not port.optional]
        outputs, to_model = self._read("output", config.output if config else (), outputs)
        listed = {entry.name for entry in config.output} if config else set()
        self.outputs = [port for port in outputs if port.name in listed or not listed]
        self._from_model = {name: _Reshape(each.target, each.source) for name, each in to_model.items()}

    def _read(self, kind: str, entries: Iterable[Any], ports: Sequence[Port]) -> tuple[list[Port], dict[str, _Reshape]]:
        shown = {port.name: port for port in ports}
        reshapes: dict[str, _Reshape] = {}
        for entry in entries:
            port = _port_for(entry, kind, shown)
            outer = (*self._batch_axes, *entry.dims)
            inner = (*self._batch_axes, *entry.reshape.shape) if entry.HasField("reshape") else outer
            reshape = _Reshape(outer, inner)
            if _fits(port, reshape.target) and reshape.is_valid and min(outer, default=0) >= UNKNOWN:
                shown[port.name] = port._replace(shape=tuple(None if size == UNKNOWN else size for size in outer))
                if inner != outer:
                    reshapes[port.name] = reshape
            elif entry.dims or entry.HasField("reshape"):
                raise ValueError(
                    f"config.pbtxt's shape for the {kind} {entry.name!r}, {list(outer)}, does not lead to"
                    f" the model's {port.shown_shape}"
                )
        return list(shown.values()), reshapes

    def to_model(self, inputs: Mapping[str, T]) -> tuple[Mapping[str, T], bool]:
        """Reshape the inputs. Also return whether the caller used the config's shapes, rather than the model's own."""
        reshaped = {
            name: reshape.apply(inputs[name])
            for name, reshape in self._to_model.items()
            if inputs.get(name) is not None
        }
        done = {name: each for name, each in reshaped.items() if each is not None}
        if done:
            inputs = {**inputs, **done}
        return inputs, len(done) == len(reshaped)

    def from_model(self, outputs: Mapping[str, T]) -> dict[str, T]:
        reshaped = ((name, each.apply(outputs[name])) for name, each in self._from_model.items() if name in outputs)
        return {**outputs, **{name: each for name, each in reshaped if each is not None}}
