"""Tensors that lie in a device's memory. They stand in for arrays between the steps that run there."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from opserve_kernels._datatypes import Array, DType, Shape
from opserve_kernels._memory import empty
from opserve_kernels._opaque import Opaque

if TYPE_CHECKING:
    from opserve_kernels._ort.device import Device


@dataclass(eq=False, slots=True)
class Allocation:
    """What a tensor and its views share."""

    device: "Device"
    value: Any = None  # ONNX Runtime's tensor. A result has none until its graph has run.
    host: Array | None = None  # the same bytes, once they have been needed here


@dataclass(frozen=True, eq=False)
class DeviceTensor(Opaque):
    """It is never empty."""

    allocation: Allocation


def on_device(dtype: DType, shape: Shape, allocation: Allocation) -> Array:
    return cast(Array, DeviceTensor(dtype, shape, allocation))


def empty_beside(tensor: Any, shape: Shape) -> Array:
    """Return a tensor for a kernel to fill, of the same type as `tensor` and in the same memory."""
    if type(tensor) is DeviceTensor:
        return on_device(tensor.dtype, shape, Allocation(tensor.allocation.device))
    return empty(shape, tensor.dtype)


def on_host(tensor: Any, out: Array | None = None) -> Array:
    """A device's tensor as an array, perhaps in `out`. Anything else stays as it is."""
    if type(tensor) is not DeviceTensor:
        return cast(Array, tensor)
    allocation = tensor.allocation
    if allocation.host is None:
        allocation.device.download(tensor, host := empty(tensor.shape, tensor.dtype) if out is None else out)
        allocation.host = host
    assert allocation.host.shape == tensor.shape, "only kernels make views, and they read no values"
    return allocation.host
