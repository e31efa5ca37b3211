"""A driver for the emulated GPU, which takes the place of CuPy."""

import threading
import weakref

import numpy as np

from opserve_kernels._backends import CUDA, ORT_CUDA
from opserve_kernels._cuda.device import CudaDevice
from opserve_kernels._cuda.driver import Driver, Launcher, Memory
from opserve_kernels._cuda.programs import Program
from opserve_kernels._datatypes import Array
from opserve_kernels._machine import usable_memory
from opserve_kernels._ort.cuda_graph import CudaGraph
from opserve_kernels._ort.device import OrtDevice
from opserve_kernels._ort.runtime import CPU
from opserve_kernels._placement import DeviceTensor
from tools.emulated_cuda.compiler import scheduler, thread_body
from tools.emulated_cuda.memory import Block, bytes_at

_MAX_BLOCKS = 2**31 - 1
_launching = threading.Lock()  # The scheduler has one set of fibers.


def _as_numpy(tensor: DeviceTensor) -> Array:
    return bytes_at(tensor.allocation.address, tensor.nbytes).view(tensor.dtype).reshape(tensor.shape)


class EmulatedDriver:
    """A driver whose calls all finish before they return. `programs` records the programs that it has loaded."""

    def __init__(self, total_bytes: int | None = None, architecture: int = 90) -> None:
        self.total_bytes = usable_memory() if total_bytes is None else total_bytes
        self.programs: list[Program] = []
        self._architecture = architecture
        self._sizes: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()
        self._allocating = threading.Lock()

    def allocate(self, nbytes: int, is_lasting: bool = False) -> Memory:
        with self._allocating:
            if sum(self._sizes.values()) + nbytes > self.total_bytes:
                raise MemoryError(f"the emulated GPU has no room for {nbytes} bytes")
            block = Block(nbytes)
            self._sizes[block] = nbytes
        return Memory(block, block.address)

    def send(self, data: Array) -> Memory:
        memory = self.allocate(data.nbytes)
        bytes_at(memory.address, data.nbytes)[:] = data
        return memory

    def write(self, address: int, data: Array) -> None:
        bytes_at(address, data.nbytes)[:] = data

    def read(self, data: Array, address: int) -> None:
        data[:] = bytes_at(address, data.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        bytes_at(target, nbytes)[:] = bytes_at(source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        bytes_at(address, nbytes)[:] = byte

    def load(self, program: Program) -> Launcher:
        body = thread_body(program, self._architecture)
        self.programs.append(program)

        def launch(blocks: int, fields: bytes) -> None:
            assert 0 < blocks <= _MAX_BLOCKS
            assert len(fields) == program.nbytes
            with _launching:
                if not scheduler().launch(body, fields, blocks):
                    raise RuntimeError(f"some threads of {program.kernel} wait for others that never come")

        return launch

    @np.errstate(all="ignore")
    def matmul(self, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, transpose_y: bool) -> None:
        right = _as_numpy(y).swapaxes(-1, -2) if transpose_y else _as_numpy(y)
        np.matmul(_as_numpy(x), right, out=_as_numpy(out))

    def wait(self) -> None:
        pass

    def free_unused(self) -> None:
        pass


def install(driver: Driver | None = None) -> None:
    """Make both GPU back ends of this process run on the CPU. Models then run on ONNX Runtime's CPU provider."""
    device = CudaDevice(driver or EmulatedDriver())
    CUDA.opened = device
    ORT_CUDA.opened = OrtDevice("CUDA", CPU, CudaGraph, device.total_bytes)
