"""Finds the CUDA device, or says what to install."""

import contextlib
import io
from importlib.metadata import distributions

import numpy as np

from opserve_kernels._datatypes import FP32
from opserve_kernels._errors import UnsupportedError
from opserve_kernels._nvidia import INSTALL, gpu_bytes, gpu_problem
from opserve_kernels._ort.cuda_graph import CudaGraph
from opserve_kernels._ort.device import OrtDevice
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.runtime import FATAL_ONLY, Provider, onnxruntime
from opserve_kernels._ort.sessions import run_graph

_PROVIDER = Provider(
    "CUDAExecutionProvider",
    "cuda",
    # TF32 is off, since it keeps only 10 of FP32's 23 bits. An exhaustive search would run again for each new shape.
    {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"},
    {"session.use_env_allocators": "1"},
)
_INSTALL = f"{INSTALL}, which installs onnxruntime-gpu[cuda,cudnn]"
_SAME_AS_REQUESTED = 1


def _unusable(why: str) -> UnsupportedError:
    return UnsupportedError(f"the back end ort-cuda cannot use CUDA: {why}")


def _is_installed(name: str) -> bool:
    return any(True for _ in distributions(name=name))


def _share_one_arena() -> None:
    """Make all sessions share one memory arena. Otherwise each would hold on to its own peak usage."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cuda", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    growth = onnxruntime.OrtArenaCfg(0, _SAME_AS_REQUESTED, -1, -1)
    onnxruntime.create_and_register_allocator_v2(_PROVIDER.name, memory, {}, growth)


def _largest(g: Graph, x: Value) -> Value:
    return g("ReduceMax", x, g.constant([1]))


def _check_cudnn(device: OrtDevice) -> None:
    """Check for cuDNN by running a node that needs it. ONNX Runtime starts without cuDNN, and fails only then."""
    try:
        run_graph(device.empty(FP32, (2, 1, 2)), _largest, x=np.zeros((2, 2, 2), FP32))
    except UnsupportedError as error:
        raise _unusable(f"it needs cuDNN 9; {_INSTALL}.\n{error}") from None


def open_device() -> OrtDevice:
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        raise _unusable(
            f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other; {_INSTALL} alone"
        )
    if _PROVIDER.name not in onnxruntime.get_available_providers():
        raise _unusable(f"this ONNX Runtime is built for the CPU only; {_INSTALL}")
    problem = gpu_problem()
    if problem:
        raise _unusable(problem)
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # This prints missing libraries; the next call raises for them.
            onnxruntime.preload_dlls()
        _share_one_arena()
        device = OrtDevice("CUDA", _PROVIDER, CudaGraph, gpu_bytes())
        _check_cudnn(device)
    except UnsupportedError:
        raise
    except Exception as error:
        raise _unusable(f"it needs a driver for CUDA 13, and NVIDIA's libraries; {_INSTALL}.\n{error}") from None
    return device
