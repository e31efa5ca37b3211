"""Predictions on plain JSON records."""

import asyncio
from functools import partial

from opserve._api import schemas
from opserve._api.bodies import records
from opserve._api.bodies.encode import Encoded, check_json_fits, json_values_bytes
from opserve._api.forwarding import forward_body
from opserve._api.openapi import json_body
from opserve._api.receiving import read_body
from opserve._api.route import Call, model_routes, new_router, traits
from opserve._pipelines.saved import SavedPipeline
from opserve._runtime.messages import Request
from opserve._runtime.record import COMPUTING, DECODING, ENCODING, IN_TRANSIT
from opserve_kernels._api import Array, InvalidArgumentError, text_cost

router = new_router("models")
_CONVERSION_PASSES = 8  # Turning rows into columns takes this many times as long as parsing them.


async def _predict(call: Call, name: str, given: records.Records, text_bytes: int) -> list[dict[str, Array]]:
    context = call.context
    endpoints = call.endpoints
    number, model = endpoints.repository.find(name, call.version)
    if isinstance(model, SavedPipeline):
        ports = model.inputs
        outputs = []
    else:
        ports = [*model.declared.inputs, *model.optional_inputs]
        outputs = model.declared.outputs
    ports = [port for port in ports if port.name not in given.parameters]  # Such an input is resident, or an option.
    converting = partial(records.batches_of, given, ports)
    batches = await context.run(converting, text_cost(_CONVERSION_PASSES * text_bytes))
    if len(batches) > 1 and isinstance(model, SavedPipeline) and endpoints.has_final_write(name, number, model):
        raise InvalidArgumentError("the pipeline takes one row at a time and writes, so send one instance in a request")
    row_axes = {port.name: port.shown_shape[:1] == [1] for port in outputs} if records.takes_one_row(ports) else None
    handle = endpoints.model(context, name, str(number))
    context.record.enter(COMPUTING)
    results: list[dict[str, Array]] = []
    for inputs, rows in batches:
        if results:
            await asyncio.sleep(0)  # A tiny model's runs never leave the event loop, which others need too.
        request = Request(inputs, dict(given.parameters), idempotency_key=call.headers.get("idempotency-key"))
        reply = await handle(request, context)
        if reply.outputs:
            results.append(reply.outputs if rows is None else records.by_row(reply.outputs, rows, row_axes))
    return results


@model_routes(
    router, "POST", ":predict", "/v1", response_model=schemas.Predictions, dependencies=json_body(records.Records)
)
@traits("model", has_own_errors=True)
async def predict(call: Call, name: str) -> Encoded | None:
    context = call.context
    body = await read_body(call)
    context.record.enter(DECODING)
    given = await context.run(partial(records.read_records, body), text_cost(len(body)))
    owner = call.plane.owner
    if owner is not None and owner.is_needed(name, call.version, given.parameters):
        await forward_body(call, [body])
        return None
    results = await _predict(call, name, given, len(body))
    context.deadline = None
    context.record.enter(ENCODING)
    values = sum(tensor.size for outputs in results for tensor in outputs.values())
    check_json_fits(values, call.plane.settings.max_memory_bytes)
    context.charge(2 * json_values_bytes(values))
    if given.instances is None:
        writing = partial(records.write_outputs, results[0] if results else {})
    else:
        writing = partial(records.write_predictions, results)
    reply = await context.run(writing, text_cost(json_values_bytes(values)))
    context.record.enter(IN_TRANSIT)
    return reply
