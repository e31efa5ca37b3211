"""The GPU as the engine and the server see it under the `cuda` back end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from opserve_kernels._backends import ORT_CUDA
from opserve_kernels._catalogue.declaration import ValueRule
from opserve_kernels._cuda import checks, indexing, moving
from opserve_kernels._cuda.card import Card, as_bytes
from opserve_kernels._cuda.maps import converted
from opserve_kernels._cuda.reduce import reduced
from opserve_kernels._datatypes import INT64, Array, DType, Shape
from opserve_kernels._placement import Allocation, DeviceTensor, address_of, device_of, on_device, on_host


class CudaDevice(Card):
    def _probe(self) -> None:
        self.driver.wait()

    def _free_unused(self) -> None:
        if self.failure is None:
            self.driver.free_unused()

    def _attempt_tensor(self, make: Callable[[], DeviceTensor]) -> Array:
        return cast(Array, self.attempt(make))

    def wait(self) -> None:
        self.attempt(self.driver.wait)

    def upload(self, array: Array) -> Array:
        def make() -> DeviceTensor:
            owner, address = self.driver.allocate(array.nbytes, is_lasting=True)
            self.driver.write(address, as_bytes(array))
            return DeviceTensor(array.dtype, array.shape, Allocation(self, owner, address, array))

        return self._attempt_tensor(make)

    def download(self, tensor: DeviceTensor, out: Array) -> None:
        if out.size:
            self.attempt(lambda: self.driver.read(as_bytes(out), tensor.allocation.address))

    def count_nonzero(self, tensor: DeviceTensor) -> int:
        if not tensor.size:
            return 0
        return int(on_host(self._attempt_tensor(lambda: reduced("CountNonzero", INT64, tensor))))

    def largest(self, tensor: DeviceTensor) -> int:
        return int(on_host(self._attempt_tensor(lambda: reduced("Max", tensor.dtype, tensor))))

    def flag_breach(self, tensor: Any, rule: ValueRule) -> Array:
        return self._attempt_tensor(lambda: checks.flag_breach(tensor, rule))

    def as_int64(self, tensor: Any) -> Array:
        return self._attempt_tensor(lambda: converted(tensor, INT64))

    def moved(self, tensor: Any, capacity: int) -> Array:
        def make() -> DeviceTensor:
            memory = self.driver.allocate(capacity, is_lasting=True)
            copy = DeviceTensor(tensor.dtype, tensor.shape, Allocation(self, *memory))
            self.copy(copy, tensor)
            self.driver.wait()  # The old memory is not the pool's, so it must not be freed under the copy.
            return copy

        return self._attempt_tensor(make)

    def mirroring(self, tensor: Any, array: Array) -> Array:
        return on_device(array.dtype, array.shape, Allocation(self, tensor.allocation.owner, address_of(tensor), array))

    def put_rows(self, tensor: Any, rows: Array, values: Array) -> None:
        self.attempt(lambda: indexing.put_rows(tensor, self.operand(rows), self.operand(values)))

    def stack(self, parts: Sequence[Array], shape: Shape, padding: Array | None) -> Array:
        def make() -> DeviceTensor:
            out = self.empty(parts[0].dtype, shape)
            if padding is not None:
                moving.full(out, padding)
            corner = [0] * len(shape)
            for part in parts:
                moving.paste(out, self.operand(part), corner)
                corner[0] += len(part)
            return out

        return self._attempt_tensor(make)

    def cut(self, tensor: Any, slices: Sequence[slice]) -> Array:
        ranges = [range(size)[each] for size, each in zip(tensor.shape, slices, strict=True)]

        def make() -> DeviceTensor:
            out = self.empty(tensor.dtype, tuple(map(len, ranges)))
            moving.slice_of(out, tensor, ranges)
            return out

        return self._attempt_tensor(make)

    def run_model(
        self, session: Any, inputs: Mapping[str, Array], wanted: Mapping[str, DType], options: Any = None
    ) -> dict[str, Array]:
        """Run a model on inputs that stay on the GPU. ONNX Runtime has its own streams, so each side waits in turn."""
        runtime = ORT_CUDA.device
        assert runtime is not None

        def lend_to_runtime(tensor: Array) -> Array:
            if device_of(tensor) is not self:
                return tensor
            return on_device(tensor.dtype, tensor.shape, Allocation(runtime, tensor, address_of(tensor)))

        def copy_from_runtime(tensor: Any) -> Array:
            if not device_of(tensor):
                return cast(Array, tensor)
            copy = self.empty(tensor.dtype, tensor.shape)
            self.copy(copy, tensor)
            return cast(Array, copy)

        self.wait()
        outputs = runtime.run_model(
            session, {name: lend_to_runtime(each) for name, each in inputs.items()}, wanted, options
        )
        # ONNX Runtime would reuse its memory while kernels that are still queued read it. So they get copies.
        copies = self.attempt(lambda: {name: copy_from_runtime(each) for name, each in outputs.items()})
        self.wait()
        return copies
