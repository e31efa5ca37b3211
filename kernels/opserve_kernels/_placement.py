"""Tensors in a device's memory. They stand in for arrays between the steps that run on the device."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from opserve_kernels._blocking import may_block
from opserve_kernels._datatypes import Array, DType, Shape
from opserve_kernels._memory import empty

if TYPE_CHECKING:
    from opserve_kernels._ort.device import Device


@dataclass(eq=False, slots=True)
class Allocation:
    """The memory that a device tensor and its views share."""

    device: "Device"
    value: Any = None  # This is ONNX Runtime's tensor. A result has none until its graph has run.
    host: Array | None = None  # This caches the same bytes on the host, once they have been needed there.


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A contiguous, non-empty tensor on a device. Kernels can reshape and view it, but cannot read its values."""

    dtype: DType
    shape: Shape
    allocation: Allocation

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *sizes: Any) -> Self:
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        rest = self.size // max(abs(math.prod(shape)), 1)
        reshaped = replace(self, shape=tuple(rest if size < 0 else size for size in shape))
        assert reshaped.size == self.size
        return reshaped

    def ravel(self) -> Self:
        return self.reshape(-1)

    def view(self, dtype: DType) -> Self:
        last = (size * self.itemsize // dtype.itemsize for size in self.shape[-1:])
        viewed = replace(self, dtype=dtype, shape=(*self.shape[:-1], *last))
        assert viewed.nbytes == self.nbytes
        return viewed

    def _needs_values(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"the values of a {type(self).__name__} cannot be read here")

    __array__ = __bool__ = __eq__ = __getattr__ = __getitem__ = __setitem__ = _needs_values


def on_device(dtype: DType, shape: Shape, allocation: Allocation) -> Array:
    return cast(Array, DeviceTensor(dtype, shape, allocation))


def empty_beside(tensor: Any, shape: Shape) -> Array:
    """Return a tensor for a kernel to fill, of the same type as `tensor` and in the same memory."""
    if type(tensor) is DeviceTensor:
        return on_device(tensor.dtype, shape, Allocation(tensor.allocation.device))
    return empty(shape, tensor.dtype)


def on_host(tensor: Any, out: Array | None = None) -> Array:
    """Return a device tensor as a host array, downloading it into `out` if given. Return anything else unchanged."""
    if type(tensor) is not DeviceTensor:
        return cast(Array, tensor)
    allocation = tensor.allocation
    if allocation.host is None:
        may_block()
        allocation.device.download(tensor, host := empty(tensor.shape, tensor.dtype) if out is None else out)
        allocation.host = host
    assert allocation.host.shape == tensor.shape, "only kernels make views, and they read no values"
    return allocation.host
