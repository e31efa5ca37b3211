"""Runs generated graphs on the callers' own memory, with their sessions in a bounded cache."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from opserve_kernels._datatypes import COMPLEX, NAMES, Array, DType
from opserve_kernels._deferral import about_to_block
from opserve_kernels._errors import UnsupportedError
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.graph import OUTPUT, Graph, Value, onnx_type
from opserve_kernels._ort.runtime import open_session

_THREADED_BYTES = 1 << 20


def _open(
    build: Callable[..., Value],
    options: tuple[Hashable, ...],
    inputs: tuple[tuple[str, DType], ...],
    result: DType,
    threads: int,
) -> Any:
    graph = Graph()
    value = build(graph, *options, **{name: Value(name, dtype) for name, dtype in inputs})
    return open_session(graph.serialise(dict(inputs), graph.cast(value, result)), threads, generated=True)


# A threaded session owns a pool of threads, so fewer of those are kept.
_serial_session = lru_cache(maxsize=512)(_open)
_threaded_session = lru_cache(maxsize=16)(_open)


def run_graph(out: Array, build: Callable[..., Value], *options: Hashable, **inputs: Array) -> None:
    """Fill `out` from the graph that `build(graph, *options, **inputs)` describes, cast to the type of `out`."""
    for tensor in (*inputs.values(), out):
        if tensor.dtype in COMPLEX:
            raise UnsupportedError(f"ONNX Runtime has no kernels for {NAMES[tensor.dtype]}; use the native back end")
    about_to_block()
    key = build, options, tuple((name, tensor.dtype) for name, tensor in inputs.items()), out.dtype
    if out.nbytes + sum(tensor.nbytes for tensor in inputs.values()) < _THREADED_BYTES:
        session = _serial_session(*key, 1)
    else:
        session = _threaded_session(*key, thread_count())
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_input(name, "cpu", 0, onnx_type(tensor.dtype), tensor.shape, tensor.ctypes.data)
    binding.bind_output(OUTPUT, "cpu", 0, onnx_type(out.dtype), out.shape, out.ctypes.data)
    session.run_with_iobinding(binding)
