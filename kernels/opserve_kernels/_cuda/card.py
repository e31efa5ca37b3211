"""The GPU's memory and kernel launches, as the modules that launch kernels use them."""

import math
import struct
from collections.abc import Iterable
from typing import Any, cast

from opserve_kernels._cuda.driver import Driver, Launcher
from opserve_kernels._cuda.programs import BLOCK, Program
from opserve_kernels._datatypes import UINT8, Array, DType, Shape
from opserve_kernels._device import ProgrammableDevice
from opserve_kernels._placement import Allocation, DeviceTensor

_MAX_STAGED_BYTES = 1 << 20  # A larger copy would tie up too much pinned memory.
_ALL_BITS = 2**64 - 1


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(UINT8)


def _add_words(words: list[int], fields: Iterable[Any]) -> None:
    for field in fields:
        if isinstance(field, int):
            words.append(field & _ALL_BITS)
        elif type(field) is DeviceTensor:
            words.append(field.allocation.address)
        elif field is None:
            words.append(0)
        elif isinstance(field, float):
            words.append(int.from_bytes(struct.pack("<d", field), "little"))
        else:
            _add_words(words, field)


class Card(ProgrammableDevice):
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._launchers: dict[tuple[str, str], Launcher] = {}
        super().__init__("CUDA", driver.total_bytes)

    def empty(self, dtype: DType, shape: Shape) -> DeviceTensor:
        nbytes = math.prod(shape) * dtype.itemsize
        allocation = Allocation(self, *self.driver.allocate(nbytes)) if nbytes else Allocation(self)
        return DeviceTensor(dtype, shape, allocation)

    def filled(self, dtype: DType, shape: Shape, byte: int) -> DeviceTensor:
        """Return a tensor that has this value in every byte."""
        tensor = self.empty(dtype, shape)
        self.driver.fill(tensor.allocation.address, byte, tensor.nbytes)
        return tensor

    def operand(self, tensor: Any) -> DeviceTensor:
        if type(tensor) is DeviceTensor:
            return tensor
        if 0 < tensor.nbytes <= _MAX_STAGED_BYTES:
            return DeviceTensor(tensor.dtype, tensor.shape, Allocation(self, *self.driver.send(as_bytes(tensor))))
        copy = self.empty(tensor.dtype, tensor.shape)
        if copy.size:
            self.driver.write(copy.allocation.address, as_bytes(tensor))
        return copy

    def copy(self, target: DeviceTensor, source: DeviceTensor, offset: int = 0) -> None:
        """Copy all the bytes of `source` into `target`, starting at the byte `offset`."""
        if source.size:
            self.driver.copy(target.allocation.address + offset, source.allocation.address, source.nbytes)

    def launch(self, file: str, kernel: str, threads: int, *fields: Any) -> None:
        """Start a kernel on at least `threads` threads. The fields are those of its struct, in their order.

        Each is a 64-bit word: an integer, a float, a tensor's address, or None for null. A tuple is a nested struct.
        """
        if not threads:
            return
        words: list[int] = []
        _add_words(words, fields)
        launcher = self._launchers.get((file, kernel))
        if launcher is None:
            launcher = self.driver.load(Program(file, kernel, 8 * len(words)))
            self._launchers[file, kernel] = launcher
        blocks = -(-threads // BLOCK)
        launcher(blocks, struct.pack(f"<{len(words)}Q", *words))


def card_of(tensor: DeviceTensor) -> Card:
    return cast(Card, tensor.allocation.device)
