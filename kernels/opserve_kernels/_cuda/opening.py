"""Finds the GPU for the `cuda` back end, or says what to install."""

import importlib.util
import os

import numpy as np

from opserve_kernels._cuda.device import CudaDevice
from opserve_kernels._cuda.matmul import matmul
from opserve_kernels._datatypes import FP32
from opserve_kernels._errors import UnsupportedError
from opserve_kernels._nvidia import INSTALL, gpu_problem


def _unusable(why: str) -> UnsupportedError:
    return UnsupportedError(f"the back end cuda cannot use CUDA: {why}")


def _check_libraries(device: CudaDevice) -> None:
    """Run a kernel and a product. CuPy starts without NVRTC and cuBLAS, and fails only then."""
    one = device.operand(np.ones((1, 1), np.int8))
    matmul(device.empty(FP32, (1, 1)), one, one, transpose_y=False)
    device.wait()


def open_device() -> CudaDevice:
    problems = []
    no_gpu = gpu_problem()
    if no_gpu:
        problems.append(no_gpu)
    if not importlib.util.find_spec("cupy"):
        problems.append(f"CuPy is not installed; {INSTALL}")
    if problems:
        raise _unusable(". Also, ".join(problems))
    os.environ["CUPY_TF32"] = "0"  # TF32 keeps only 10 of FP32's 23 bits.
    try:
        from opserve_kernels._cuda.cupy_driver import CupyDriver

        device = CudaDevice(CupyDriver())
        _check_libraries(device)
    except Exception as error:
        raise _unusable(f"it needs a driver for CUDA 13, and NVIDIA's libraries; {INSTALL}.\n{error}") from None
    return device
