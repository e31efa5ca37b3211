"""The back ends by name. Each is imported on first use."""

import importlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from opserve_kernels._blocking import may_block
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError, show
from opserve_kernels._forking import no_fork

if TYPE_CHECKING:
    from opserve_kernels._ort.device import Device

NATIVE, ORT_CPU, ORT_CUDA = "native", "ort-cpu", "ort-cuda"
_ORT_KERNELS = "opserve_kernels._ort.kernels"
BACKENDS = {NATIVE: "opserve_kernels._native.kernels", ORT_CPU: _ORT_KERNELS, ORT_CUDA: _ORT_KERNELS}

_cuda: "Device | str | None" = None  # A string says why there is no device.


def cuda_device() -> "Device":
    """Return the GPU, or raise an `UnsupportedError` that says what to install."""
    global _cuda
    if _cuda is None:
        may_block()
        with no_fork:
            try:
                _cuda = _cuda or importlib.import_module("opserve_kernels._ort.cuda").open_device()
            except UnsupportedError as error:
                _cuda = str(error)
    if isinstance(_cuda, str):
        raise UnsupportedError(_cuda)
    return _cuda


def device_failure() -> str | None:
    """Return why this process can never use its GPU again, or None if nothing is wrong."""
    return None if _cuda is None or isinstance(_cuda, str) else _cuda.failure


def backend_named(name: object) -> str:
    """Return the usual spelling of a back end, if this machine has it."""
    if not isinstance(name, str) or (backend := name.strip().lower()) not in BACKENDS:
        raise InvalidArgumentError(f"backend must be one of {', '.join(BACKENDS)}, not {show(name)}")
    if backend == ORT_CUDA:
        cuda_device()
    return backend


@cache
def kernels_of(backend: str) -> Mapping[str, Callable[..., Any]]:
    """Return a back end's kernels by op name."""
    may_block()
    with no_fork:
        kernels: Mapping[str, Callable[..., Any]] = importlib.import_module(BACKENDS[backend]).KERNELS
    return kernels
