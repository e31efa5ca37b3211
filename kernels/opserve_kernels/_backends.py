"""The back ends. Each imports its kernels, and opens its device, on first use."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

from opserve_kernels._catalogue.declaration import Op
from opserve_kernels._datatypes import EVERY, NAMES, ORDERED, DType
from opserve_kernels._device import Device
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError, show
from opserve_kernels._forking import no_fork
from opserve_kernels._search import Search

THREADED_GRAPH_BYTES = 1 << 20  # ONNX Runtime gets all the threads for an op with this many bytes.


def _imported(module: str) -> ModuleType:
    with no_fork:
        return importlib.import_module(f"opserve_kernels.{module}")


@dataclass(eq=False)
class Backend:
    """A set of kernels, and the device that they run on. Callers go by its attributes, never by its name."""

    name: str
    kernels_module: str  # This has `KERNELS`, and `search_together` if `nearest` is among them.
    datatypes: frozenset[DType]
    device_module: str | None = None  # This has `open_device`. Without it, the kernels run on the host.
    runs_graphs: bool = False  # It builds a graph for ONNX Runtime, so only an attempt shows whether it can run an op.
    adds_in_order: bool = True  # Updates of one position are added as a plain loop would add them.
    serves_tables: bool = False
    # As the default back end, it runs only ops whose data is resident or already on its device.
    # When a caller names it, it runs every op or refuses it.
    follows_the_data: bool = False
    opened: Device | str | None = None  # A string says why there is no device.

    @cached_property
    def kernels(self) -> Mapping[str, Callable[..., Any]]:
        """Return its kernels by op name."""
        kernels: Mapping[str, Callable[..., Any]] = _imported(self.kernels_module).KERNELS
        return kernels

    @cached_property
    def search_together(self) -> Callable[[Sequence[Search]], None]:
        """Return the kernel of `nearest` that takes several searches of one kind."""
        kernel: Callable[[Sequence[Search]], None] = _imported(self.kernels_module).search_together
        return kernel

    @property
    def device(self) -> Device | None:
        """Return its device, or raise an `UnsupportedError` that says what to install."""
        if self.opened is None and self.device_module is not None:
            with no_fork:
                try:
                    if not self.opened:  # Another thread may have opened it while this one waited for the lock.
                        self.opened = _imported(self.device_module).open_device()
                except UnsupportedError as error:
                    self.opened = str(error)
        if isinstance(self.opened, str):
            raise UnsupportedError(self.opened)
        return self.opened

    def refusal(self, op: Op, dtypes: Iterable[DType]) -> str | None:
        """Return why it cannot run an op on tensors of these datatypes, or None if it has a kernel for that."""
        if op.function is not None and self is NATIVE:
            return None
        if op.name not in self.kernels:
            return f"{self.name} has no kernel for {op.name}; use the native back end"
        for dtype in dtypes:
            if dtype not in self.datatypes:
                return f"{self.name} has no kernel for {op.name} of {NAMES[dtype]}; use the native back end"
        return None


NATIVE = Backend("native", "_native.kernels", frozenset(NAMES), serves_tables=True)
ORT_CPU = Backend("ort-cpu", "_ort.kernels", EVERY, runs_graphs=True)
ORT_CUDA = Backend("ort-cuda", "_ort.kernels", EVERY, "_ort.cuda", runs_graphs=True, adds_in_order=False)
CUDA = Backend(
    "cuda", "_cuda.kernels", ORDERED, "_cuda.opening", adds_in_order=False, serves_tables=True, follows_the_data=True
)
BACKENDS = {backend.name: backend for backend in (NATIVE, ORT_CPU, ORT_CUDA, CUDA)}


def backend_named(name: object) -> Backend:
    """Return the back end with this name, or raise if it is unknown or this machine cannot run it."""
    backend = BACKENDS.get(name.strip().lower()) if isinstance(name, str) else None
    if backend is None:
        raise InvalidArgumentError(f"backend must be one of {', '.join(BACKENDS)}, not {show(name)}")
    _ = backend.device  # This opens the device, and raises if it is missing.
    return backend


def device_failure() -> str | None:
    """Return why this process can never use its GPU again, or None if nothing is wrong."""
    for backend in BACKENDS.values():
        if isinstance(backend.opened, Device) and backend.opened.failure:
            return backend.opened.failure
    return None
