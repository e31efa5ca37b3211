"""Gives this process's `cuda` back end an emulated GPU, or a real one."""

import pytest

from opserve_kernels import UnsupportedError
from opserve_kernels._backends import CUDA, backend_named
from opserve_kernels._cuda.device import CudaDevice
from tools.emulated_cuda.driver import EmulatedDriver


def skip_without(backend):
    try:
        backend_named(backend)
    except UnsupportedError as error:
        pytest.skip(str(error))


def open_cuda(kind, monkeypatch):
    if kind == "emulated":
        monkeypatch.setattr(CUDA, "opened", CudaDevice(EmulatedDriver()))
    skip_without(CUDA.name)
    return CUDA.name
