"""Tensors in a device's memory. They stand in for arrays between the steps that run on the device."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from opserve_kernels._datatypes import Array, DType, Shape
from opserve_kernels._memory import empty

if TYPE_CHECKING:
    from opserve_kernels._device import Device


@dataclass(eq=False, slots=True)
class Allocation:
    """The memory that a device tensor and its views share."""

    device: "Device"
    owner: Any = None  # The memory lives as long as this does. A graph's result has none until the graph has run.
    address: int = 0
    host: Array | None = None  # This caches the same bytes on the host, once they have been needed there.


class DeviceTensor:
    """A contiguous tensor on a device. It can be reshaped and viewed, but the host cannot read its values."""

    __slots__ = ("allocation", "dtype", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape, allocation: Allocation) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.allocation = allocation

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *sizes: Any) -> "DeviceTensor":
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        rest = self.size // max(abs(math.prod(shape)), 1)
        reshaped = DeviceTensor(self.dtype, tuple([rest if size < 0 else size for size in shape]), self.allocation)
        assert reshaped.size == self.size
        return reshaped

    def ravel(self) -> "DeviceTensor":
        return DeviceTensor(self.dtype, (self.size,), self.allocation)

    def view(self, dtype: DType) -> "DeviceTensor":
        last = [size * self.itemsize // dtype.itemsize for size in self.shape[-1:]]
        viewed = DeviceTensor(dtype, (*self.shape[:-1], *last), self.allocation)
        assert viewed.nbytes == self.nbytes
        return viewed

    def _needs_values(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"the values of a {type(self).__name__} cannot be read here")

    __array__ = __bool__ = __eq__ = __getitem__ = __setitem__ = _needs_values


def on_device(dtype: DType, shape: Shape, allocation: Allocation) -> Array:
    return cast(Array, DeviceTensor(dtype, shape, allocation))


def device_of(tensor: object) -> "Device | None":
    """Return the device that holds a tensor, or None for anything that is not a device tensor."""
    return tensor.allocation.device if type(tensor) is DeviceTensor else None


def address_of(tensor: Array | DeviceTensor) -> int:
    return tensor.allocation.address if isinstance(tensor, DeviceTensor) else int(tensor.ctypes.data)


def empty_beside(tensor: Any, shape: Shape) -> Array:
    """Return a tensor for a kernel to fill, of the same type as `tensor` and in the same memory."""
    device = device_of(tensor)
    if device:
        return cast(Array, device.empty(tensor.dtype, shape))
    return empty(shape, tensor.dtype)


def on_host(tensor: Any, out: Array | None = None) -> Array:
    """Return a device tensor as a host array, downloading it into `out` if given. Return anything else unchanged."""
    if type(tensor) is not DeviceTensor:
        return cast(Array, tensor)
    allocation = tensor.allocation
    if allocation.host is None:
        host = empty(tensor.shape, tensor.dtype) if out is None else out
        allocation.device.download(tensor, host)
        allocation.host = host
    if (allocation.host.dtype, allocation.host.shape) == (tensor.dtype, tensor.shape):
        return allocation.host
    return allocation.host.reshape(-1).view(tensor.dtype).reshape(tensor.shape)


def count_nonzero(tensor: Any) -> int:
    """Count a tensor's nonzero elements, on its device if it has one."""
    device = device_of(tensor)
    return device.count_nonzero(tensor) if device else int(np.count_nonzero(tensor))


def largest(tensor: Any) -> int:
    """Return the largest value of an integer tensor, computed on its device if it has one."""
    device = device_of(tensor)
    return device.largest(tensor) if device else int(np.max(tensor))
