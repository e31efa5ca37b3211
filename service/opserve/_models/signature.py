"""A model's declared inputs and outputs, and the check of a request against them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opserve_client._wire.tensors import BYTES, NAMES, from_bytes
from opserve_kernels._api import (
    UNKNOWN,
    Array,
    DatatypeError,
    DType,
    InvalidArgumentError,
    TensorOrSpec,
    TensorSpec,
    show,
    suggest,
)


class Port(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None  # A size may be a symbol or unknown, and None is any rank.
    optional: bool = False

    @property
    def shown_shape(self) -> list[int]:
        return [-1] if self.shape is None else [size if isinstance(size, int) else -1 for size in self.shape]

    def accepts(self, tensor: TensorOrSpec) -> bool:
        if tensor.dtype != self.dtype:
            return False
        if self.shape is None:
            return True
        if len(self.shape) != len(tensor.shape):
            return False
        for wanted, size in zip(self.shape, tensor.shape, strict=True):
            if isinstance(wanted, int) and wanted != size and UNKNOWN not in (wanted, size):
                return False
        return True


def check_inputs(ports: Sequence[Port], inputs: Mapping[str, TensorOrSpec | None]) -> None:
    """Check inputs against a model's ports. An input of which nothing is known yet is None."""
    by_name = {port.name: port for port in ports}
    for name, tensor in inputs.items():
        port = by_name.get(name)
        if port is None:
            takes = ", ".join(port.name for port in ports if not port.optional)
            raise InvalidArgumentError(
                f"the model has no input {show(name)} (it takes {takes}){suggest(name, by_name)}"
            )
        if tensor is not None and not port.accepts(tensor):
            shape = "of any shape" if port.shape is None else port.shown_shape
            error_class = InvalidArgumentError if tensor.dtype == port.dtype else DatatypeError
            raise error_class(
                f"input {name!r} must be {NAMES[port.dtype]} {shape}, not {NAMES[tensor.dtype]} {list(tensor.shape)}"
            )
    missing = [port.name for port in ports if port.name not in inputs and not port.optional]
    if missing:
        raise InvalidArgumentError(f"the model also needs the input {', '.join(map(repr, missing))}")


def expected_outputs(
    input_ports: Sequence[Port], output_ports: Sequence[Port], inputs: Mapping[str, TensorOrSpec | None]
) -> dict[str, TensorSpec]:
    """Return what a model declares of its outputs for checked inputs. Exporters often get that wrong."""
    symbols: dict[int | str | None, set[int]] = {}
    for port in input_ports:
        tensor = inputs.get(port.name)
        if port.shape and tensor is not None:
            for symbol, size in zip(port.shape, tensor.shape, strict=True):
                if isinstance(symbol, str):
                    symbols.setdefault(symbol, set()).add(size)
    known = {symbol: sizes.pop() for symbol, sizes in symbols.items() if len(sizes) == 1}
    return {
        port.name: TensorSpec(port.dtype, tuple(n if isinstance(n, int) else known.get(n, UNKNOWN) for n in port.shape))
        for port in output_ports
        if port.shape is not None
    }


def tensor_from_raw(ports: Sequence[Port], raw: memoryview) -> dict[str, Array]:
    """Read the protocol's raw request: a body of bytes alone, whose length settles the one free size."""
    required = [port for port in ports if not port.optional]
    if len(required) != 1 or required[0].shown_shape.count(-1) > 1:
        raise InvalidArgumentError("a raw request needs a model with one input, which has at most one variable size")
    port = required[0]
    if port.dtype == BYTES:
        return {port.name: from_bytes(memoryview(len(raw).to_bytes(4, "little") + raw), BYTES, (1,))}
    fixed = math.prod(size for size in port.shown_shape if size > 0) * port.dtype.itemsize
    shape = tuple(len(raw) // fixed if size < 0 else size for size in port.shown_shape)
    return {port.name: from_bytes(raw, port.dtype, shape)}
