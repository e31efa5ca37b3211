"""The one place that imports ONNX Runtime, so that its telemetry is always off."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from opserve_kernels._errors import OpError, TooLargeError, ran_out_of_memory

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The Python switch comes too late for the first event.

import onnxruntime

__all__ = [
    "CPU",
    "Provider",
    "attempt_on_cpu",
    "input_memories",
    "nodes_elsewhere",
    "onnxruntime",
    "open_session",
]

T = TypeVar("T")
FATAL_ONLY = 4  # Errors reach the caller as exceptions; logging them too would let any request fill the log.


class Provider(NamedTuple):
    name: str
    memory: str  # This is ONNX Runtime's name for the memory that holds the provider's tensors.
    options: Mapping[str, str] = {}
    session_settings: Mapping[str, str] = {}

    def with_options(self, options: Mapping[str, str]) -> "Provider":
        return self._replace(options={**self.options, **options})


CPU = Provider("CPUExecutionProvider", "cpu")


def open_session(
    model: bytes | str,
    threads: int,
    provider: Provider = CPU,
    *,
    generated: bool = False,
    weight_files: Mapping[str, bytes] | None = None,
    op_libraries: Iterable[str] = (),
) -> Any:
    """Open a session for a model's bytes or path. A `generated` graph runs as written, and keeps no memory.

    `weight_files` has the contents of the model's external files by name. The session copies what it needs of them.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # Its own default ignores container limits.
    options.log_severity_level = FATAL_ONLY
    # Its threads may spin between a model's nodes. Between runs, they would take cores from the native kernels.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, value in provider.session_settings.items():
        options.add_session_config_entry(name, value)
    for library in op_libraries:
        options.register_custom_ops_library(library)
    if weight_files:
        contents = list(weight_files.values())
        options.add_external_initializers_from_files_in_memory(list(weight_files), contents, list(map(len, contents)))
    if generated:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(model, options, [provider.name], [dict(provider.options)], enable_fallback=0)
    if provider.name not in session.get_providers():  # It only warns, and goes on with the CPU.
        raise RuntimeError(f"ONNX Runtime could not start {provider.name}")
    return session


def nodes_elsewhere(session: Any, provider: Provider) -> tuple[list[Any], int]:
    """Return the nodes that ONNX Runtime gave to the CPU rather than to `provider`, and the number of all nodes."""
    placed = []
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            placed.append((part.ep_name, node))
    return [node for name, node in placed if name != provider.name], len(placed)


def input_memories(session: Any) -> dict[str, str]:
    """Return where the session reads each required input, in the words of `Provider.memory`."""
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return {node.name: memory.name.lower() for node, memory in places}


def attempt_on_cpu(work: Callable[[], T], otherwise: type[OpError], prefix: str) -> T:
    """Do work in ONNX Runtime. A failure raises `otherwise`, unless memory ran out."""
    try:
        return work()
    except Exception as error:
        if ran_out_of_memory(error):
            raise TooLargeError(f"the model ran out of memory: {error}") from None
        raise otherwise(f"{prefix}: {error}") from None
