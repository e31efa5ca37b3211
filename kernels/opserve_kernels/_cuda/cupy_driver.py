"""The one place that uses CuPy: for memory, copies, NVRTC, launches and cuBLAS."""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvrtc, runtime

from opserve_kernels._code_files import cache_folders, read_code, write_code
from opserve_kernels._cuda.driver import Launcher, Memory
from opserve_kernels._cuda.programs import BLOCK, ENTRY, Program
from opserve_kernels._datatypes import Array
from opserve_kernels._placement import DeviceTensor

# A product is rounded before it is added, as on the CPU, unless a kernel asks for `fma`.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")


def compile_text(text: str, architecture: int, *options: str) -> tuple[bytes, str]:
    """Return the machine code of some C++, and the compiler's log. That needs no GPU.

    CuPy's own `RawKernel` is of no use here, since it always makes NVRTC flush subnormal numbers to zero.
    """
    program = nvrtc.createProgram(text, "opserve.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture=sm_{architecture}", *options])
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _as_cupy(tensor: DeviceTensor) -> Any:
    memory = cupy.cuda.UnownedMemory(tensor.allocation.address, tensor.nbytes, tensor, 0)
    return cupy.ndarray(tensor.shape, tensor.dtype, cupy.cuda.MemoryPointer(memory, 0))


class CupyDriver:
    """All work goes to one stream of the first GPU. It does not wait for ONNX Runtime's streams, nor they for it."""

    def __init__(self) -> None:
        card = cupy.cuda.Device(0)
        self.total_bytes: int = card.mem_info[1]
        self.architecture = int(card.compute_capability)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pool = cupy.get_default_memory_pool()

    def allocate(self, nbytes: int, is_lasting: bool = False) -> Memory:
        with self._stream:  # The pool keeps each stream's blocks apart.
            owner = cupy.cuda.Memory(nbytes) if is_lasting else self._pool.malloc(nbytes)
        return Memory(owner, owner.ptr)

    def send(self, data: Array) -> Memory:
        with self._stream:
            array = cupy.asarray(data)  # This goes through pinned memory, so it waits for no earlier work.
        return Memory(array, array.data.ptr)

    def write(self, address: int, data: Array) -> None:
        runtime.memcpyAsync(address, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)
        self.wait()

    def read(self, data: Array, address: int) -> None:
        runtime.memcpyAsync(data.ctypes.data, address, data.nbytes, runtime.memcpyDeviceToHost, self._stream.ptr)
        self.wait()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDeviceToDevice, self._stream.ptr)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        runtime.memsetAsync(address, byte, nbytes, self._stream.ptr)

    def _code_of(self, program: Program) -> bytes:
        file_name = f"{program.digest(_OPTIONS, self.architecture, nvrtc.getVersion())}.cubin"
        code = read_code(file_name, cache_folders())
        if code is None:
            code, _ = compile_text(program.text, self.architecture)
            write_code(file_name, cache_folders(), code)
        return code

    def load(self, program: Program) -> Launcher:
        module = cupy.cuda.Module()
        module.load(self._code_of(program))
        function = module.get_function(ENTRY)
        struct = np.dtype(f"V{program.nbytes}")  # CuPy passes an array of one such element by value.

        def launch(blocks: int, fields: bytes) -> None:
            runtime.setDevice(0)  # A thread that has not used CUDA yet has no context, and a launch makes none.
            function((blocks,), (BLOCK,), (np.frombuffer(fields, struct),), stream=self._stream)

        return launch

    def matmul(self, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, transpose_y: bool) -> None:
        with self._stream:
            right = _as_cupy(y).swapaxes(-1, -2) if transpose_y else _as_cupy(y)
            cupy.matmul(_as_cupy(x), right, out=_as_cupy(out))

    def wait(self) -> None:
        self._stream.synchronize()

    def free_unused(self) -> None:
        self._pool.free_all_blocks()
