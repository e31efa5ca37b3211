"""The one place that imports ONNX Runtime, so that its telemetry is always off."""

import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The Python switch comes too late for the first event.

import onnxruntime

__all__ = ["onnxruntime", "open_session"]

_FATAL_ONLY = 4  # Errors reach the caller as exceptions; logging them too would let any request fill the log.


def open_session(model: bytes | str, threads: int, *, generated: bool = False) -> Any:
    """A CPU session for a model's bytes or path. A `generated` graph runs as written, and keeps no memory."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # Its own default ignores container limits.
    options.log_severity_level = _FATAL_ONLY
    # Its threads may spin between a model's nodes. Between runs, they would take cores from the native kernels.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if generated:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
