"""Runs graphs on a provider that has its own memory, and moves tensors in and out. Nothing here is specific to CUDA."""

import threading
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from opserve_kernels._backends import ORT_CUDA
from opserve_kernels._datatypes import Array, DType, Shape
from opserve_kernels._device import Device
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError
from opserve_kernels._memory import empty
from opserve_kernels._ort.copier import Copier
from opserve_kernels._ort.graph import OUTPUT, Graph
from opserve_kernels._ort.runtime import Provider, input_memories, nodes_elsewhere, open_session
from opserve_kernels._ort.sessions import Recipe, bind_input
from opserve_kernels._placement import Allocation, DeviceTensor, address_of, on_device

MAX_ELEMENTS = 2**31 - 1  # Many kernels index with 32 bits.
_SESSIONS = 128  # Each session holds some of the device's memory.
_QUICK_COPY_BYTES = 1 << 20  # This much may be copied with the GIL held.


class OrtDevice(Device):
    def __init__(self, label: str, provider: Provider, graph: type[Graph], total_bytes: int) -> None:
        self.provider = provider
        self._graph = graph
        self._session = lru_cache(maxsize=_SESSIONS)(self._open)
        self._copier = Copier(provider.with_options(graph.copy_options))
        super().__init__(label, total_bytes)

    def _open(self, recipe: Recipe) -> tuple[Any, threading.Lock]:
        """Return a graph's session, and the lock that its runs take, since they share one set of library handles."""
        graph = self._graph()
        model = recipe.model(graph)
        session = open_session(model, 1, self.provider.with_options(graph.provider_options()), generated=True)
        # Only arithmetic on shapes may run on the CPU. ONNX Runtime's own switch would forbid that too.
        cpu_nodes, _ = nodes_elsewhere(session, self.provider)
        for node in cpu_nodes:
            if node.name not in graph.shape_nodes:
                raise UnsupportedError(f"{self.label} has no {node.op_type} for this op's datatypes")
        return session, threading.Lock()

    def _probe(self) -> None:
        self._copier.probe()

    def _free_unused(self) -> None:
        self._copier.shrink_arena()

    def _allocation_of(self, value: Any, host: Array | None = None) -> Allocation:
        return Allocation(self, value, value.data_ptr(), host)

    def empty(self, dtype: DType, shape: Shape) -> DeviceTensor:
        return DeviceTensor(dtype, shape, Allocation(self))  # The graph that fills it allocates its memory.

    def operand(self, tensor: Any) -> Any:
        return tensor  # A session copies its inputs to where its nodes read them.

    def upload(self, array: Array) -> Array:
        value = self.attempt(
            lambda: self._copier.upload(array, self._copier.allocate(array.nbytes)),
            UnsupportedError,
            f"{self.label} cannot take the tensor",
        )
        return on_device(array.dtype, array.shape, self._allocation_of(value, array))

    def download(self, tensor: DeviceTensor, out: Array) -> None:
        prefix = f"{self.label} cannot return the tensor"
        self.attempt(lambda: self._copier.download(tensor, out), UnsupportedError, prefix)

    def _placed(self, session: Any, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return the inputs, with each large one moved to where the session reads it. Binding it would hold the GIL."""
        placed = dict(inputs)
        here = self.provider.memory
        large: dict[str, Any] = {name: each for name, each in inputs.items() if each.nbytes > _QUICK_COPY_BYTES}
        memories = input_memories(session) if large else {}
        for name, tensor in large.items():
            is_here = isinstance(tensor, DeviceTensor)
            is_read_here = memories.get(name, here) == here
            if is_read_here and not is_here:
                placed[name] = on_device(tensor.dtype, tensor.shape, self._allocation_of(self._copier.upload(tensor)))
            elif is_here and not is_read_here:
                placed[name] = empty(tensor.shape, tensor.dtype)
                self._copier.download(tensor, placed[name])
        return placed

    def _run(self, session: Any, inputs: Mapping[str, Array], wanted: Iterable[str], options: Any = None) -> list[Any]:
        binding = session.io_binding()  # Each call needs its own binding, since calls run concurrently.
        for name, tensor in inputs.items():
            bind_input(binding, name, tensor)
        for name in wanted:
            binding.bind_output(name, self.provider.memory, 0)
        session.run_with_iobinding(binding, options)
        binding.clear_binding_inputs()  # Otherwise the outputs would keep the binding's input copies alive.
        return list(binding.get_outputs())

    def run_graph(self, recipe: Recipe, out: DeviceTensor, inputs: Mapping[str, Array], spans: int) -> None:
        largest = max(spans, out.size, *(tensor.size for tensor in inputs.values()))
        if largest > MAX_ELEMENTS:
            raise UnsupportedError(f"{self.label} takes at most {MAX_ELEMENTS} elements, and this op spans {largest}")

        def run() -> list[Any]:
            session, lock = self._session(recipe)
            placed = self._placed(session, inputs)
            with lock:
                return self._run(session, placed, [OUTPUT])

        [value] = self.attempt(run, UnsupportedError, f"{self.label} cannot run this op")
        assert value.tensor_size_in_bytes() == out.nbytes
        out.allocation.owner = value
        out.allocation.address = value.data_ptr()

    def _output(self, value: Any, dtype: DType, inputs: Iterable[Any]) -> Array:
        """Wrap a model's output in a tensor that keeps its memory alive, even if it is an input passed through."""
        shape = tuple(value.shape())
        if 0 in shape:
            return np.empty(shape, dtype)
        source = next((each for each in inputs if each.size and address_of(each) == value.data_ptr()), None)
        if isinstance(source, DeviceTensor):
            return on_device(dtype, shape, Allocation(self, source.allocation.owner, source.allocation.address))
        return on_device(dtype, shape, self._allocation_of(value if source is None else self._copier.upload(source)))

    def run_model(
        self, session: Any, inputs: Mapping[str, Array], wanted: Mapping[str, DType], options: Any = None
    ) -> dict[str, Array]:
        def run() -> dict[str, Array]:
            placed = self._placed(session, inputs)
            values = zip(wanted.items(), self._run(session, placed, wanted, options), strict=True)
            return {name: self._output(value, dtype, placed.values()) for (name, dtype), value in values}

        return self.attempt(run, InvalidArgumentError, "the model failed on these inputs")


def model_provider() -> Provider:
    """Return the provider that runs models under either GPU back end, or raise if it is not usable."""
    device = ORT_CUDA.device
    assert isinstance(device, OrtDevice)
    return device.provider
