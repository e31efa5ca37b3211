"""Copies bytes between the host and a device.

Each copy runs a session, because that releases the GIL. ONNX Runtime holds it in `update_inplace` and `bind_input`.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from opserve_kernels._datatypes import UINT8, Array
from opserve_kernels._ort.graph import OUTPUT, Graph, Value
from opserve_kernels._ort.runtime import Provider, onnxruntime, open_session
from opserve_kernels._ort.sessions import bind_input, fill
from opserve_kernels._placement import DeviceTensor

_ONE_BYTE = np.zeros(1, UINT8)


def _open(node: str, provider: Provider) -> Any:
    graph = Graph()
    return open_session(graph.serialise({"x": UINT8}, graph(node, Value("x", UINT8))), 1, provider, generated=True)


class Copier:
    def __init__(self, provider: Provider) -> None:
        self._memory = provider.memory
        self._uploader = _open("MemcpyFromHost", provider)
        self._downloader = _open("MemcpyToHost", provider)
        self._spare_byte = self.allocate(1)

    def allocate(self, nbytes: int) -> Any:
        """Allocate device memory outside the arena, since a long-lived tensor in the arena would pin a larger block."""
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type([nbytes], np.uint8, self._memory, 0)

    def upload(self, array: Array, target: Any = None, options: Any = None) -> Any:
        """Copy the array's bytes to the device, into `target` or else into the arena, and return the copy."""
        binding = self._uploader.io_binding()
        flat = array.reshape(-1).view(UINT8)
        bind_input(binding, "x", flat)
        if target is None:
            binding.bind_output(OUTPUT, self._memory, 0)
        else:
            binding.bind_ortvalue_output(OUTPUT, target)
        self._uploader.run_with_iobinding(binding, options)
        return binding.get_outputs()[0] if target is None else target

    def download(self, tensor: DeviceTensor, out: Array) -> None:
        fill(out.reshape(-1).view(UINT8), self._downloader, x=tensor.ravel().view(UINT8))

    def probe(self) -> None:
        """Copy one byte. That allocates nothing, so it raises only if the device itself has failed."""
        self._spare_byte.update_inplace(_ONE_BYTE)

    def shrink_arena(self) -> None:
        """Free the arena's unused blocks, which ONNX Runtime does only at the end of a run."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
        with suppress(Exception):
            self.upload(_ONE_BYTE, self._spare_byte, options)
