"""What a back end needs of a device with its own memory, and how the failures of any device are handled."""

import logging
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opserve_kernels._catalogue.declaration import ValueRule
from opserve_kernels._datatypes import Array, DType, Shape
from opserve_kernels._errors import DeviceFailedError, OpError, TooLargeError, ran_out_of_memory
from opserve_kernels._placement import DeviceTensor, count_nonzero, largest, on_host

T = TypeVar("T")

_log = logging.getLogger("opserve")
_devices: weakref.WeakSet["Device"] = weakref.WeakSet()  # They share the memory of one GPU.


class Device(ABC):
    def __init__(self, label: str, total_bytes: int) -> None:
        self.label = label
        self.total_bytes = total_bytes
        self.failure: str | None = None
        self._failing = threading.Lock()
        _devices.add(self)

    @abstractmethod
    def empty(self, dtype: DType, shape: Shape) -> DeviceTensor:
        """Return a tensor for a kernel to fill."""

    @abstractmethod
    def operand(self, tensor: Any) -> Any:
        """Return a tensor of the host or of this device in the form that this device's kernels take."""

    @abstractmethod
    def upload(self, array: Array) -> Array:
        """Copy a non-empty array into long-lived device memory. The array must not change while the copy is in use."""

    @abstractmethod
    def download(self, tensor: DeviceTensor, out: Array) -> None: ...

    @abstractmethod
    def run_model(
        self, session: Any, inputs: Mapping[str, Array], wanted: Mapping[str, DType], options: Any = None
    ) -> dict[str, Array]:
        """Run a session of ONNX Runtime, and return its outputs, which stay on the device."""

    @abstractmethod
    def _probe(self) -> None:
        """Raise if the device itself has failed."""

    @abstractmethod
    def _free_unused(self) -> None:
        """Give back the memory that is only kept for reuse."""

    def wait(self) -> None:  # noqa: B027  Only a device that queues its work has anything to do.
        """Return once all the work that was started has finished."""

    def count_nonzero(self, tensor: DeviceTensor) -> int:
        return count_nonzero(on_host(tensor))

    def largest(self, tensor: DeviceTensor) -> int:
        return largest(on_host(tensor))

    def attempt(self, work: Callable[[], T], otherwise: type[OpError] | None = None, prefix: str = "") -> T:
        """Run `work` on the device. Errors are raised as `otherwise`, unless the device failed or ran out of memory.

        A pool keeps blocks that fit only earlier work, so they are freed and the work is retried if memory runs out.
        """
        for _ in range(2):
            self._raise_if_failed()
            try:
                return work()
            except OpError:
                raise
            except Exception as error:
                self._note_any_failure()
                if not ran_out_of_memory(error):
                    if otherwise is None:
                        raise
                    raise otherwise(f"{prefix}: {error}") from None
                shortage = str(error)
            # This comes after the `except` block, whose traceback keeps the failed work's tensors alive.
            for device in list(_devices):
                device._free_unused()
        raise TooLargeError(f"{self.label} ran out of memory: {shortage}")

    def _note_any_failure(self) -> None:
        """Check that the device still works. Error codes cannot tell: there are many, and libraries use their own."""
        try:
            self._probe()
        except Exception as error:
            with self._failing:
                if self.failure is None:
                    self.failure = f"{self.label} has failed, and only a restart brings it back: {error}"
                    _log.error("%s", self.failure)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self.failure is not None:
            raise DeviceFailedError(self.failure) from None


class ProgrammableDevice(Device):
    """A device that runs opserve's own kernels, so it can check, update and slice tensors without the host."""

    @abstractmethod
    def flag_breach(self, tensor: Any, rule: ValueRule) -> Array:
        """Start a check of a non-empty tensor, and return a flag that will be nonzero if a value breaks the rule."""

    @abstractmethod
    def as_int64(self, tensor: Any) -> Array: ...

    @abstractmethod
    def moved(self, tensor: Any, capacity: int) -> Array:
        """Copy a tensor into long-lived memory that has room for `capacity` bytes, and return the copy."""

    @abstractmethod
    def mirroring(self, tensor: Any, array: Array) -> Array:
        """Return the memory of `tensor` as the device copy of `array`, whose length may differ. No values are sent."""

    @abstractmethod
    def put_rows(self, tensor: Any, rows: Array, values: Array) -> None:
        """Replace distinct rows of a tensor, which is seen as a matrix of the width of `values`."""

    @abstractmethod
    def stack(self, parts: Sequence[Array], shape: Shape, padding: Array | None) -> Array:
        """Join tensors along axis 0. Where one is smaller than `shape` on another axis, `padding` fills the rest."""

    @abstractmethod
    def cut(self, tensor: Any, slices: Sequence[slice]) -> Array:
        """Return a copy of a part of a tensor."""
