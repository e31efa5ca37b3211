"""Runs one ONNX model or tokenizer for a request."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, tensor_from_raw
from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Reply, Request
from opserve._runtime.unknown_fields import check_spare_parameters
from opserve._storage.store import Store
from opserve._tensors.controls import argument_cost, resident_arguments, resident_name, split_controls
from opserve._tensors.fitting import fitted
from opserve._tensors.writes import versions_read
from opserve_kernels._api import (
    BOOL,
    BOOLEAN,
    BYTES,
    ORT_CPU,
    Array,
    InvalidArgumentError,
    Parameter,
    UnsupportedError,
    show,
)


def fit_inputs(request: Request, names: Iterable[str], ports: Iterable[tuple[str, Port]]) -> None:
    """Give each of the named inputs the datatype of its first port. `ports` pairs inputs with where they go."""
    waiting = request.inputs.keys() & set(names)
    for name, port in ports:
        if name in waiting:
            waiting.remove(name)
            given = request.inputs[name]
            if not given.size:
                request.inputs[name] = given.astype(port.dtype)
            elif port.dtype != BYTES:  # Numbers are no text, as the model's own check will say.
                request.inputs[name] = fitted(port.name, given, port.dtype)


def take_options(request: Request, parameters: dict[str, Any], ports: Iterable[Port]) -> None:
    """Move to the inputs each parameter that names an optional input of one text or one truth value."""
    for port in ports:
        value = parameters.get(port.name)
        is_option = port.optional and port.shape == () and port.name not in request.inputs
        if value is None or resident_name(value) is not None or not is_option:
            continue
        if port.dtype == BOOL:
            request.inputs[port.name] = np.array(Parameter(port.name, BOOLEAN, None, "").read(value))
            del parameters[port.name]
        elif port.dtype == BYTES:
            if not isinstance(value, str):
                raise InvalidArgumentError(f"{port.name} must be a string, not {show(value)}")
            request.inputs[port.name] = np.array(value.encode(errors="replace"), BYTES)
            del parameters[port.name]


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
    take_options(request, parameters, model.optional_inputs)
    # Any "@name" counts, so that one under a misspelt input name is reported.
    references = resident_arguments(request, parameters, parameters)
    ports = [*model.inputs, *model.optional_inputs]
    if controls.untyped:
        fit_inputs(request, controls.untyped, ((port.name, port) for port in ports))
    check_spare_parameters(request, parameters.keys() - references.keys(), (port.name for port in ports))
    return references, wanted


def check_needs_no_lock(store: Store, names: Iterable[str]) -> None:
    """Refuse to lock a writable tensor for a model that takes `client`, whose own calls could then wait for ever."""
    for name in names:
        store.find(name)  # One that is missing now could be made before the lock is taken.
        if name in store.tensors:
            raise UnsupportedError(
                f"a model that takes client cannot run beside the writable tensor @{name}; let it read that itself"
            )


async def run_model(
    store: Store, name: str, version: int, model: RunnableModel, request: Request, context: RequestContext
) -> Reply:
    def read() -> dict[str, Array]:
        return request.inputs | {port: transaction.read(each) for port, each in references.items()}

    references, wanted = await context.run(partial(_check, model, request, context), argument_cost(request, model))
    if model.takes_client:
        check_needs_no_lock(store, references.values())
    async with store.transaction(context, references.values()) as transaction:
        inputs = await context.run(read) if references else request.inputs
        results = await model.infer(inputs, wanted, store.available_bytes(context.account), transaction, context)
    return Reply(name, str(version), results, {"backend": model.backend.name, **versions_read(transaction)})
