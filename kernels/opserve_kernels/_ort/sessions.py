"""Runs generated graphs on the callers' own memory, with their sessions in a bounded cache."""

import ctypes
import os
import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from opserve_kernels._backends import THREADED_GRAPH_BYTES
from opserve_kernels._datatypes import COMPLEX, NAMES, Array, DType
from opserve_kernels._errors import UnsupportedError
from opserve_kernels._machine import spinning_thread_count
from opserve_kernels._memory import charge_memory
from opserve_kernels._ort.graph import OUTPUT, Graph, Value, onnx_type
from opserve_kernels._ort.runtime import open_session
from opserve_kernels._placement import DeviceTensor, address_of

if TYPE_CHECKING:
    from opserve_kernels._ort.device import OrtDevice


class Recipe(NamedTuple):
    """Everything that determines a graph. It is the key of the session caches."""

    build: Callable[..., Value]
    options: tuple[Hashable, ...]
    inputs: tuple[tuple[str, DType], ...]
    result: DType

    def model(self, graph: Graph) -> bytes:
        value = self.build(graph, *self.options, **{name: Value(name, dtype) for name, dtype in self.inputs})
        return graph.serialise(dict(self.inputs), graph.cast(value, self.result))


def _open(recipe: Recipe, threads: int) -> tuple[Any, int, set[str]]:
    graph = Graph()
    session = open_session(recipe.model(graph), threads, generated=True)
    if threads > 1:
        _threaded.add(session)
    return session, graph.temporary_bytes_per_element(), graph.read_in_full()


# A threaded session owns a pool of threads, so fewer of those are kept.
_serial_session = lru_cache(maxsize=512)(_open)
_threaded_session = lru_cache(maxsize=16)(_open)
_threaded: weakref.WeakSet[Any] = weakref.WeakSet()


def _abandon_threaded_sessions() -> None:
    """Leak the threaded sessions. A forked child has none of their threads, so freeing one would wait for ever."""
    for session in _threaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _threaded_session.cache_clear()


os.register_at_fork(after_in_child=_abandon_threaded_sessions)


def _device_of(tensor: DeviceTensor) -> "OrtDevice":
    return cast("OrtDevice", tensor.allocation.device)


def bind_input(binding: Any, name: str, tensor: Array | DeviceTensor) -> None:
    """Bind an input in its current memory. ONNX Runtime copies it if its first node runs elsewhere."""
    memory = _device_of(tensor).provider.memory if isinstance(tensor, DeviceTensor) else "cpu"
    binding.bind_input(name, memory, 0, onnx_type(tensor.dtype), tensor.shape, address_of(tensor))


def fill(out: Array, session: Any, **inputs: Array | DeviceTensor) -> None:
    binding = session.io_binding()
    for name, tensor in inputs.items():
        bind_input(binding, name, tensor)
    binding.bind_output(OUTPUT, "cpu", 0, onnx_type(out.dtype), out.shape, out.ctypes.data)
    session.run_with_iobinding(binding)


def run_graph(
    out: Array | DeviceTensor, build: Callable[..., Value], *options: Hashable, spans: int = 0, **inputs: Array
) -> None:
    """Fill `out` from the graph that `build(graph, *options, **inputs)` describes, cast to the type of `out`.

    It runs on the device of `out`. `spans` is the size of its largest value, if that can outgrow its inputs and output.
    """
    complex_types = COMPLEX.intersection([out.dtype, *(tensor.dtype for tensor in inputs.values())])
    if complex_types:
        refused = next(iter(complex_types))
        raise UnsupportedError(f"ONNX Runtime has no kernels for {NAMES[refused]}; use the native back end")
    recipe = Recipe(build, options, tuple((name, tensor.dtype) for name, tensor in inputs.items()), out.dtype)
    if isinstance(out, DeviceTensor):
        _device_of(out).run_graph(recipe, out, inputs, spans)
        return
    is_small = out.nbytes + sum(tensor.nbytes for tensor in inputs.values()) < THREADED_GRAPH_BYTES
    if is_small:
        session, bytes_per_element, read_in_full = _serial_session(recipe, 1)
    else:
        session, bytes_per_element, read_in_full = _threaded_session(recipe, spinning_thread_count())
    size = max(spans, out.size, *(inputs[name].size for name in read_in_full & inputs.keys()))
    charge_memory(bytes_per_element * size)
    fill(out, session, **inputs)
