"""Runs one ONNX model or tokenizer for a request."""

from collections.abc import Sequence
from functools import partial

from opserve._core.context import RequestContext
from opserve._core.controls import resident_arguments, split_controls
from opserve._core.fitting import fit_inputs
from opserve._core.messages import Reply, Request
from opserve._core.unknowns import check_spare_parameters
from opserve._core.writes import versions_read
from opserve._models.runnable import RunnableModel
from opserve._models.signature import tensor_from_raw
from opserve._store.store import Store
from opserve_kernels._api import ORT_CPU, Array, InvalidArgumentError, UnsupportedError


def _check(model: RunnableModel, request: Request, context: RequestContext) -> tuple[dict[str, str], Sequence[str]]:
    """Return the inputs that are resident, and the outputs that are wanted."""
    controls, parameters = split_controls(request, context)
    if controls.out is not None or controls.if_version is not None:
        raise InvalidArgumentError(
            "a model writes no resident tensor; an input named out or if_version goes under inputs"
        )
    if controls.backend and controls.backend.device and model.backend is ORT_CPU:
        raise UnsupportedError(
            "this model runs on the CPU; ONNX files run on CUDA in a server that was started with"
            " --backend cuda or --backend ort-cuda"
        )
    if isinstance(parameters.get("pipeline"), dict):
        raise InvalidArgumentError("a pipeline is sent to /v2/pipeline, not to a model")
    request.assign_unnamed([port.name for port in model.inputs])
    if request.raw is not None:
        request.inputs = tensor_from_raw(model.declared.inputs, request.raw)
    wanted = request.chosen_outputs([port.name for port in model.outputs])
    # Any "@name" counts, so that one under a misspelt input name is reported.
    references = resident_arguments(request, parameters, parameters)
    ports = [*model.inputs, *model.optional_inputs]
    if controls.untyped:
        fit_inputs(request, controls.untyped, ((port.name, port) for port in ports))
    check_spare_parameters(request, parameters.keys() - references.keys(), (port.name for port in ports))
    return references, wanted


async def run_model(
    store: Store, name: str, version: int, model: RunnableModel, request: Request, context: RequestContext
) -> Reply:
    def read() -> dict[str, Array]:
        return request.inputs | {port: transaction.read(each) for port, each in references.items()}

    references, wanted = await context.compute(partial(_check, model, request, context))
    async with store.transaction(context, references.values()) as transaction:
        inputs = await context.compute(read) if references else request.inputs
        results = await model.infer(inputs, wanted, store.available_bytes(context.account), transaction, context)
    return Reply(name, str(version), results, {"backend": model.backend.name, **versions_read(transaction)})
