"""Asks NVIDIA's driver whether there is a GPU, before any library that would fail less clearly is loaded."""

import ctypes

INSTALL = "in opserve's source folder, run `python tools/install_cuda.py`"
_DRIVER = "libcuda.so.1"


def gpu_problem() -> str | None:
    """Return why there is no GPU to use, or None if there is one."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return "there is no NVIDIA driver; install one for CUDA 13, and give a container the GPU"
    status = driver.cuInit(0)
    if not status:
        status = driver.cuDeviceGet(ctypes.byref(ctypes.c_int()), 0)
    if status:
        return f"the NVIDIA driver finds no GPU (error {status}); see nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


def gpu_bytes() -> int:
    """Return the size of the first GPU's memory. `gpu_problem` must have found none."""
    driver = ctypes.CDLL(_DRIVER)
    device = ctypes.c_int()
    total = ctypes.c_size_t()
    status = driver.cuDeviceGet(ctypes.byref(device), 0)
    if not status:
        status = driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    if status:
        raise RuntimeError(f"the NVIDIA driver does not tell the GPU's size (error {status})")
    return total.value
