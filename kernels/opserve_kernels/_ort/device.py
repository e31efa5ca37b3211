"""A provider with memory of its own: it runs graphs there, and moves tensors in and out. Nothing here is CUDA's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np

from opserve_kernels._datatypes import UINT8, Array, DType
from opserve_kernels._deferral import about_to_block
from opserve_kernels._errors import InvalidArgumentError, OpError, TooLargeError, UnsupportedError
from opserve_kernels._ort.graph import OUTPUT, Graph, Value
from opserve_kernels._ort.runtime import Provider, nodes_elsewhere, onnxruntime, open_session, ran_out_of_memory
from opserve_kernels._ort.sessions import Recipe, bind_input, fill
from opserve_kernels._placement import Allocation, DeviceTensor, on_device

MAX_ELEMENTS = 2**31 - 1  # Many kernels index with 32 bits.
_SESSIONS = 128  # Each holds some of the device's memory.


def _unchanged(g: Graph, x: Value) -> Value:
    return x


class Device:
    def __init__(self, label: str, provider: Provider, graph: type[Graph], total_bytes: int) -> None:
        self.label, self.provider, self.total_bytes = label, provider, total_bytes
        self.failure: str | None = None
        self._graph = graph
        self._session = lru_cache(maxsize=_SESSIONS)(self._open)
        self._copier = open_session(
            Recipe(_unchanged, (), (("x", UINT8),), UINT8).model(Graph()), 1, provider, generated=True
        )

    def _open(self, recipe: Recipe) -> Any:
        """Only arithmetic on shapes may run on the CPU. ONNX Runtime's own switch would forbid that too."""
        session = open_session(recipe.model(graph := self._graph()), 1, self.provider, generated=True)
        for node in nodes_elsewhere(session, self.provider)[0]:
            if node.name not in graph.shape_nodes:
                raise UnsupportedError(f"{self.label} has no {node.op_type} for this op's datatypes")
        return session

    @contextmanager
    def _failing_one_request(self, otherwise: type[OpError], prefix: str) -> Iterator[None]:
        about_to_block()
        try:
            yield
        except OpError:
            raise
        except Exception as error:
            if not ran_out_of_memory(error):
                raise otherwise(f"{prefix}: {error}") from None
            self._release_unused_memory()
            raise TooLargeError(f"{self.label} ran out of memory: {error}") from None

    def _release_unused_memory(self) -> None:
        """An arena keeps what it took for the work that failed."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
        with suppress(Exception):
            self._copier.run(None, {"x": np.zeros(1, UINT8)}, options)

    def upload(self, array: Array) -> Array:
        """A copy of an array that is not empty. The array must not change while the copy is in use."""
        with self._failing_one_request(UnsupportedError, f"{self.label} cannot take the tensor"):
            value = onnxruntime.OrtValue.ortvalue_from_shape_and_type([array.nbytes], np.uint8, self.provider.memory, 0)
            value.update_inplace(array.reshape(-1).view(UINT8))
        return on_device(array.dtype, array.shape, Allocation(self, value, array))

    def download(self, tensor: DeviceTensor, out: Array) -> None:
        with self._failing_one_request(UnsupportedError, f"{self.label} cannot return the tensor"):
            fill(out.reshape(-1).view(UINT8), self._copier, x=tensor.ravel().view(UINT8))

    def _run(self, session: Any, inputs: Mapping[str, Array], wanted: Iterable[str]) -> list[Any]:
        binding = session.io_binding()  # One for each call, since calls run at once.
        for name, tensor in inputs.items():
            bind_input(binding, name, tensor)
        for name in wanted:
            binding.bind_output(name, self.provider.memory, 0)
        session.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # The outputs keep the binding alive, and it its copies of the inputs.
        return list(binding.get_outputs())

    def run_graph(self, recipe: Recipe, out: DeviceTensor, inputs: Mapping[str, Array], spans: int) -> None:
        if (largest := max(spans, out.size, *(tensor.size for tensor in inputs.values()))) > MAX_ELEMENTS:
            raise UnsupportedError(f"{self.label} takes at most {MAX_ELEMENTS} elements, and this op spans {largest}")
        with self._failing_one_request(UnsupportedError, f"{self.label} cannot run this op"):
            [value] = self._run(self._session(recipe), inputs, [OUTPUT])
        assert value.tensor_size_in_bytes() == out.nbytes
        out.allocation.value = value

    def run_model(self, session: Any, inputs: Mapping[str, Array], wanted: Mapping[str, DType]) -> dict[str, Array]:
        """The outputs stay here."""
        with self._failing_one_request(InvalidArgumentError, "the model failed on these inputs"):
            values = self._run(session, inputs, wanted)
        return {
            name: on_device(dtype, tuple(value.shape()), Allocation(self, value))
            if all(value.shape())
            else np.empty(value.shape(), dtype)
            for (name, dtype), value in zip(wanted.items(), values, strict=True)
        }
