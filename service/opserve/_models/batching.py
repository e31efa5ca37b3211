"""Which requests may share a run of a model, and how their tensors are merged and split again."""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve._models.batch_axes import BatchAxes
from opserve._models.run_cost import RunCost
from opserve._models.settings import ModelSettings
from opserve._models.signature import Port
from opserve_client._wire.tensors import BYTES, NAMES
from opserve_kernels._api import Array, OpError, ProgrammableDevice, Shape, call, device_of, on_host, show, suggest

_MAX_COMPARED_BYTES = 1024


class Item(NamedTuple):
    """A request's place in a batch. Only those with equal keys are merged."""

    key: Hashable
    rows: int
    length: int  # This is the size of axis 1 of its padded inputs, and 0 if none is padded.
    stacked: Mapping[str, Array]  # These inputs have its own rows. The others are the same for the whole batch.


class NotBatchedError(Exception):
    """An output of a merged run does not have the batch's rows, or its length."""


def _axis(port: Port, axis: int) -> int | str | None:
    """Return an axis's size or symbol, None if it is variable and has no name, and 0 if there is no such axis."""
    if port.shape is None:
        return None
    return port.shape[axis] if axis < len(port.shape) else 0


def _is_variable(port: Port, axis: int) -> bool:
    return not isinstance(_axis(port, axis), int)


def _port(setting: str, name: str, ports: Mapping[str, Port]) -> Port:
    if name not in ports:
        raise ValueError(f"{setting} names {show(name)}, but the model has {', '.join(ports)}{suggest(name, ports)}")
    if not _is_variable(ports[name], 1):
        raise ValueError(f"{setting} names {name!r}, whose shape {ports[name].shown_shape} has no variable axis 1")
    return ports[name]


def _pad_value(port: Port, value: Any) -> Any:
    try:
        if port.dtype != BYTES:
            return call("full", shape=[], value=value, datatype=NAMES[port.dtype])
        if isinstance(value, str):
            return value.encode()
    except OpError:
        pass
    raise ValueError(f"pad gives {show(value)} for {port.name!r}, which is no {NAMES[port.dtype]} value")


def stack(parts: Sequence[Array], shape: Shape, padding: Any) -> Array:
    """Join tensors along axis 0, on a device if one of them lies there. With `padding`, axis 1 may differ."""
    for device in map(device_of, parts):
        if isinstance(device, ProgrammableDevice):
            return device.stack(parts, shape, padding)
    if padding is None:
        return np.concatenate([on_host(part) for part in parts])
    merged = np.full(shape, padding, parts[0].dtype)
    at = 0
    for part in parts:
        merged[at : at + len(part), : part.shape[1]] = part
        at += len(part)
    return merged


def part_of(tensor: Array, slices: tuple[slice, ...]) -> Array:
    device = device_of(tensor)
    return device.cut(tensor, slices) if isinstance(device, ProgrammableDevice) else on_host(tensor)[slices]


class BatchRules:
    def __init__(
        self, settings: ModelSettings, inputs: Sequence[Port], outputs: Sequence[Port], axes: BatchAxes, cost: RunCost
    ) -> None:
        """Raise a ValueError if the settings do not fit the model, or would let padding reach a caller."""
        self.max_rows = settings.max_batch_size
        self.cost = cost
        input_ports = {port.name: port for port in inputs}
        output_ports = {port.name: port for port in outputs}
        self.pad = {name: _pad_value(_port("pad", name, input_ports), each) for name, each in settings.pad.items()}
        self._stacked_inputs = axes.inputs
        self._batched_outputs = set(axes.outputs)  # One that proves not to follow the batch is taken out.
        symbols = {_axis(input_ports[name], 1) for name in self.pad} - {None}
        listed = {_port("trim", name, output_ports).name for name in settings.trim or ()}
        self.trimmed_axes: dict[str, list[int]] = {}
        for port in outputs:
            padded = [axis for axis, size in enumerate(port.shape or ()) if axis and size in symbols]
            if settings.trim is not None:
                padded = [axis for axis in padded if axis > 1]
                if port.name in listed:
                    padded.insert(0, 1)
            elif self.pad and 1 not in padded and _is_variable(port, 1):
                raise ValueError(
                    f"axis 1 of the output {port.name!r} is variable, but not under the padded axis's name;"
                    " say in trim which outputs to cut back, if only as an empty list"
                )
            self.trimmed_axes[port.name] = padded

    def stacked_inputs(self, inputs: Mapping[str, Array], wanted: Iterable[str]) -> dict[str, Array]:
        """Return the inputs that have a request's rows. There are none if its rows cannot be told apart."""
        if not (self._batched_outputs.issuperset(wanted) and self._stacked_inputs <= inputs.keys()):
            return {}
        stacked = {name: inputs[name] for name in self._stacked_inputs}
        for tensor in stacked.values():
            device = device_of(tensor)
            if device and not isinstance(device, ProgrammableDevice):
                return {}
        rows = {tensor.shape[:1] for tensor in stacked.values()}
        return stacked if len(rows) == 1 and rows.isdisjoint([(), (0,)]) else {}

    def item(self, inputs: Mapping[str, Array], residents: Container[int], wanted: Iterable[str]) -> Item | None:
        """Place a checked request, or return None if it must run alone. `residents` holds the ids of some tensors."""
        stacked = self.stacked_inputs(inputs, wanted)
        if not stacked:
            return None
        key: list[Hashable] = []
        lengths = set()
        for name, tensor in sorted(inputs.items()):
            is_resident = id(tensor) in residents
            if name in stacked:
                is_padded = name in self.pad and tensor.ndim > 1
                fixed_sizes = tensor.shape[2:] if is_padded else tensor.shape[1:]
                key.append((name, id(tensor) if is_resident else None, tensor.ndim, fixed_sizes))
                if is_padded:
                    lengths.add(tensor.shape[1])
            elif is_resident:
                key.append((name, id(tensor)))
            elif tensor.nbytes <= _MAX_COMPARED_BYTES and not device_of(tensor):
                key.append((name, tensor.shape, tuple(tensor.flat) if tensor.dtype == BYTES else tensor.tobytes()))
            else:
                return None
        if 0 in lengths:
            return None
        if len(lengths) > 1:  # One length could not say how to cut the outputs back, so these are not padded.
            key += [tensor.shape[1:] for tensor in stacked.values()]
            lengths.clear()
        rows = len(next(iter(stacked.values())))
        return Item(tuple(key), rows, max(lengths, default=0), stacked)

    def rows_per_run(self, length: int) -> int:
        """Return how many rows one run may have. `length` is 0 if they are not padded."""
        if not length:
            return self.max_rows
        return min(self.max_rows, max(self.cost.max_positions // length, 1))

    def choose(self, alike: Sequence[Item]) -> list[int]:
        """Return the indices of the items for one run. The first is always among them, so that none starves."""
        first = alike[0]
        chosen = [0]
        rows = first.rows
        length = first.length
        for at in sorted(range(1, len(alike)), key=lambda at: abs(alike[at].length - first.length)):
            item = alike[at]
            longer = max(length, item.length)
            added_padding = rows * (longer - length) + item.rows * (longer - item.length)
            # An item that is left out will share a later run, so it is worth less than a whole run's overhead.
            if 2 * added_padding <= self.cost.overhead and rows + item.rows <= self.rows_per_run(longer):
                chosen.append(at)
                rows += item.rows
                length = longer
        return chosen

    def merge(self, items: Sequence[Item]) -> dict[str, Array]:
        rows = sum(item.rows for item in items)
        lengths = {item.length for item in items}
        merged = {}
        for name, first in items[0].stacked.items():
            parts = [item.stacked[name] for item in items]
            if len(lengths) == 1 or name not in self.pad or first.ndim < 2:
                merged[name] = stack(parts, (rows, *first.shape[1:]), None)
            else:
                merged[name] = stack(parts, (rows, max(lengths), *first.shape[2:]), self.pad[name])
        return merged

    def check_outputs(self, outputs: Mapping[str, Array], rows: int, length: int | None) -> None:
        """Raise a `NotBatchedError` unless a run's outputs have its rows, and its `length` if that matters."""
        for name, tensor in outputs.items():
            padded_axes = [] if length is None else self.trimmed_axes[name]
            if tensor.shape[:1] != (rows,) or any(tensor.shape[at : at + 1] != (length,) for at in padded_axes):
                self._batched_outputs.discard(name)
                raise NotBatchedError

    def split(self, items: Sequence[Item], outputs: Mapping[str, Array]) -> list[dict[str, Array]]:
        """Return each item's own part of the outputs. Those on the host are views."""
        rows = sum(item.rows for item in items)
        lengths = {item.length for item in items}
        trimmed = {name: self.trimmed_axes[name] if len(lengths) > 1 else [] for name in outputs}
        self.check_outputs(outputs, rows, max(lengths) if len(lengths) > 1 else None)
        parts = []
        at = 0
        for item in items:
            part = {}
            for name, tensor in outputs.items():
                slices = [slice(at, at + item.rows)]
                for axis in range(1, tensor.ndim):
                    slices.append(slice(item.length) if axis in trimmed[name] else slice(None))
                part[name] = part_of(tensor, tuple(slices))
            parts.append(part)
            at += item.rows
        return parts
