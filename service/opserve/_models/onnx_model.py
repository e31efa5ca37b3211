"""One ONNX file, loaded."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve._models.signature import Port, check_inputs, expected_outputs
from opserve._store.store import Access
from opserve_client._wire.tensors import BYTES, DATATYPES, NAMES, canonical
from opserve_kernels._backends import ORT_CPU, ORT_CUDA, cuda_device
from opserve_kernels._catalogue.declaration import UNKNOWN
from opserve_kernels._datatypes import BF16, FP32, FP64, Array
from opserve_kernels._deferral import about_to_block
from opserve_kernels._engine import check_fits
from opserve_kernels._errors import InvalidArgumentError, TooLargeError, UnsupportedError
from opserve_kernels._machine import thread_count
from opserve_kernels._memory import about_to_allocate
from opserve_kernels._ort.runtime import CPU, nodes_elsewhere, onnxruntime, open_session, ran_out_of_memory
from opserve_kernels._placement import on_host

_SPELLINGS = {FP32: "float", FP64: "double", BYTES: "string"}
_DTYPES = {f"tensor({_SPELLINGS.get(dtype, dtype.name)})": dtype for dtype in DATATYPES.values()}
_ONNX_BFLOAT16 = 16


def _of_unknown_rank(path: Path) -> set[str]:
    """ONNX Runtime reports the shape [] for these, as it does for rank 0."""
    import onnx  # Slow to import, and few models need it.

    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    return {value.name for value in (*graph.input, *graph.output) if not value.type.tensor_type.HasField("shape")}


def _port(node: Any, any_rank: set[str], optional: bool = False) -> Port:
    if node.type not in _DTYPES:
        raise ValueError(
            f"{node.name!r} has the type {node.type}, but only tensors of the protocol's datatypes are served"
        )
    shape = None if node.name in any_rank and not node.shape else tuple(node.shape)
    return Port(node.name, _DTYPES[node.type], shape, optional)


def _feed(name: str, tensor: Array) -> Any:
    if tensor.dtype == BF16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(tensor.view(np.uint16), _ONNX_BFLOAT16)
    if tensor.dtype != BYTES:
        return tensor
    try:  # Given bytes, ONNX Runtime would take the text of their repr.
        return np.fromiter((item.decode() for item in tensor.flat), BYTES, tensor.size).reshape(tensor.shape)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"input {name!r} must hold UTF-8 text: {error}") from None


def _fetched(value: Any) -> Any:
    if value.element_type() != _ONNX_BFLOAT16:
        return value.numpy()
    result = np.empty(value.shape(), BF16)
    ctypes.memmove(result.ctypes.data, value.data_ptr(), result.nbytes)
    return result


def _on_device_if_it_fits(tensor: Array, access: Access) -> Array:
    """A model has no other back end to go to, so a resident tensor that is too large is copied for each run."""
    try:
        return access.on_device(tensor)
    except UnsupportedError:
        return tensor


class OnnxModel:
    platform = "onnxruntime_onnx"

    def __init__(self, path: Path, on_cuda: bool) -> None:
        self.backend = ORT_CUDA if on_cuda else ORT_CPU
        self._device = cuda_device() if on_cuda else None
        provider = self._device.provider if self._device else CPU
        # By path, so that external weights are found beside it.
        self._session = session = open_session(str(path), thread_count(), provider)
        self.placement: dict[str, str | int] = {}
        if on_cuda:
            elsewhere, nodes = nodes_elsewhere(session, provider)
            self.placement = {"backend": self.backend, "nodes": nodes, "cpu_nodes": len(elsewhere)}
        inputs, outputs = session.get_inputs(), session.get_outputs()
        any_rank = set() if all(node.shape for node in (*inputs, *outputs)) else _of_unknown_rank(path)
        self.inputs = [_port(node, any_rank) for node in inputs]
        self.outputs = [_port(node, any_rank) for node in outputs]
        self.optional_inputs = [_port(node, any_rank, optional=True) for node in session.get_overridable_initializers()]
        self._gives_bf16 = any(port.dtype == BF16 for port in self.outputs)
        if self._gives_bf16 and any(port.dtype == BYTES for port in self.inputs):
            raise ValueError(f"ONNX Runtime cannot take {NAMES[BYTES]} and give BF16 in one call")

    def run(
        self, inputs: Mapping[str, Array], wanted: Sequence[str], max_bytes: int, access: Access
    ) -> dict[str, Array]:
        """The inputs may lie on a device, and so may the outputs."""
        about_to_block()
        check_inputs([*self.inputs, *self.optional_inputs], inputs)
        foreseen = 0
        for name, spec in expected_outputs(self.inputs, self.outputs, inputs).items():
            if name in wanted and UNKNOWN not in spec.shape:
                check_fits(spec, max_bytes, f"output {name!r}")
                foreseen += spec.nbytes
        if self._device:
            ports = {port.name: port for port in self.outputs}
            dtypes = {name: ports[name].dtype for name in wanted}
            # Text cannot be bound to a device.
            if BYTES not in (*dtypes.values(), *(tensor.dtype for tensor in inputs.values())):
                placed = {name: _on_device_if_it_fits(tensor, access) for name, tensor in inputs.items()}
                return self._device.run_model(self._session, placed, dtypes)
        about_to_allocate(foreseen)
        return self._run_on_arrays({name: on_host(tensor) for name, tensor in inputs.items()}, wanted, foreseen)

    def _run_on_arrays(self, inputs: Mapping[str, Array], wanted: Sequence[str], foreseen: int) -> dict[str, Array]:
        feeds = {name: _feed(name, tensor) for name, tensor in inputs.items()}
        try:
            results = self._run(list(wanted), feeds)
        except Exception as error:  # The model loaded, so it is these inputs that it cannot take.
            if ran_out_of_memory(error):
                raise TooLargeError(f"the model ran out of memory: {error}") from None
            raise InvalidArgumentError(f"the model failed on these inputs: {error}") from None
        about_to_allocate(max(sum(out.nbytes for out in results) - foreseen, 0))
        # An input that passes straight through may come back as a view, and a resident one may change later.
        owned = (out.copy() if any(np.may_share_memory(out, x) for x in inputs.values()) else out for out in results)
        return dict(zip(wanted, map(canonical, owned), strict=True))

    def _run(self, wanted: list[str], feeds: dict[str, Any]) -> list[Array]:
        if not self._gives_bf16:
            return list(self._session.run(wanted, feeds))
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        values = {name: wrap(feed) if isinstance(feed, np.ndarray) else feed for name, feed in feeds.items()}
        return [_fetched(value) for value in self._session.run_with_ort_values(wanted, values)]
