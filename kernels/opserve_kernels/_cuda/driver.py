"""All that the back end needs of CUDA. CuPy provides it on a GPU, and `tools.emulated_cuda` without one."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from opserve_kernels._cuda.programs import Program
from opserve_kernels._datatypes import Array
from opserve_kernels._placement import DeviceTensor

Launcher: TypeAlias = Callable[[int, bytes], None]  # It takes the number of blocks, and the kernel's fields.


class Memory(NamedTuple):
    owner: Any  # The memory lives as long as this does.
    address: int


class Driver(Protocol):
    """Work runs in the order in which it was started, whichever thread started it.

    So memory from the pool may be freed as soon as the last work that uses it has been started. Only `write`, `read`
    and `wait` wait for the GPU. Arrays of the host are vectors of bytes.
    """

    total_bytes: int

    def allocate(self, nbytes: int, is_lasting: bool = False) -> Memory:
        """Return memory from the pool. Long-lived memory comes from outside it, since it would pin a larger block."""

    def send(self, data: Array) -> Memory:
        """Copy a few bytes into memory from the pool."""

    def write(self, address: int, data: Array) -> None: ...

    def read(self, data: Array, address: int) -> None: ...

    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    def load(self, program: Program) -> Launcher: ...

    def matmul(self, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, transpose_y: bool) -> None:
        """Multiply FP32 or FP64 tensors of rank 2 or more, as NumPy does."""

    def wait(self) -> None:
        """Wait for all work, and raise if any of it failed."""

    def free_unused(self) -> None: ...
