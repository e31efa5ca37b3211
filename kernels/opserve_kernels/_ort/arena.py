"""One memory arena for the intermediates of all CPU models. Sharing it lets the server free its unused blocks."""

from functools import cache
from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.runtime import CPU, Provider, onnxruntime, open_session

# Weights stay outside the arena, where they would pin the large blocks that they landed in.
_SHARING = CPU._replace(
    session_settings={"session.use_env_allocators": "1", "session.use_device_allocator_for_initializers": "1"}
)
_FEEDS = {"x": np.zeros(1, FP32)}


@cache
def _tiny_session() -> Any:
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *kinds), onnxruntime.OrtArenaCfg({}))
    graph = Graph()
    session = open_session(graph.serialise({"x": FP32}, graph("Neg", Value("x", FP32))), 1, _SHARING)
    session.run(None, _FEEDS)  # An arena never frees its first block, so that must be a small one.
    return session


def cpu_with_shared_arena() -> Provider:
    _tiny_session()
    return _SHARING


def shrink_arena() -> None:
    """Free the arena's unused blocks, which ONNX Runtime does only at the end of a run."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _tiny_session().run(None, _FEEDS, options)
