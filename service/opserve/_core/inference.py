"""Runs one ONNX model for a request."""

from typing import TYPE_CHECKING

from opserve._core.controls import split_controls
from opserve._core.messages import Reply, Request
from opserve._core.ops import resident_arguments
from opserve._core.writes import versions_read
from opserve._models.signature import tensor_from_raw
from opserve._store.store import Store
from opserve_kernels._backends import ORT_CUDA
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError
from opserve_kernels._placement import on_host

if TYPE_CHECKING:
    from opserve._models.onnx_model import OnnxModel


def run_model(store: Store, name: str, version: int, model: "OnnxModel", request: Request) -> Reply:
    controls, parameters = split_controls(request)
    if controls.out is not None or controls.if_version is not None:
        raise InvalidArgumentError(
            "a model writes no resident tensor; an input named out or if_version goes under inputs"
        )
    if controls.backend == ORT_CUDA != model.backend:
        raise UnsupportedError("models run on CUDA only in a server that was started with --backend ort-cuda")
    if isinstance(parameters.get("pipeline"), dict):
        raise InvalidArgumentError("a pipeline is sent to /v2/pipeline, not to a model")
    request.assign_unnamed([port.name for port in model.inputs])
    inputs = request.inputs if request.raw is None else tensor_from_raw(model.inputs, request.raw)
    wanted = request.chosen_outputs([port.name for port in model.outputs])
    # Any "@name" counts, so that one under a misspelt input name is reported.
    references = resident_arguments(request, parameters, parameters)
    with store.transaction(references.values()) as transaction:
        controls.check_active()
        residents = {port: transaction.read(each) for port, each in references.items()}
        results = model.run(inputs | residents, wanted, store.available_bytes(request.account), transaction)
    outputs = {name: on_host(tensor) for name, tensor in results.items()}
    return Reply(name, str(version), outputs, {"backend": model.backend, **versions_read(transaction)})
