"""Models, and their repository."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from opserve._api import schemas
from opserve._api.bodies.encode import Encoded
from opserve._api.forwarding import forward
from opserve._api.inference import answer_inference
from opserve._api.openapi import json_body, takes_tensors
from opserve._api.receiving import read_control_json
from opserve._api.responses import json_reply
from opserve._api.route import Call, model_routes, new_router, traits
from opserve._runtime.unknown_fields import refuse_unknown
from opserve_client._wire.messages import parameters_of
from opserve_kernels._api import BOOLEAN, Parameter

router = new_router("models")
_READY_ONLY = Parameter("ready", BOOLEAN, False, "")


async def _describe(call: Call, name: str | None, describe: Callable[[], Awaitable[Any]]) -> Encoded | None:
    """Answer a question about a model, or have the owner answer it if only that worker could run the model."""
    owner = call.plane.owner
    if owner is not None and owner.is_needed(name, call.version):
        await forward(call)
        return None
    return json_reply(await describe())


@model_routes(router, "POST", "/infer", **takes_tensors())
@traits("model", reads_query=True)
async def infer(call: Call, name: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.model, call.context, name, call.version), name)


@router.get("/v2/models", response_model=schemas.ModelList)
async def list_models(call: Call) -> Encoded | None:
    async def describe() -> dict[str, Any]:
        return {"models": call.endpoints.repository.names()}

    return await _describe(call, None, describe)


@router.get("/v2/models/stats", response_model=schemas.StatisticsList)
async def all_statistics(call: Call) -> Encoded | None:
    return await _describe(call, None, partial(call.plane.model_statistics, call.context, None, None))


@model_routes(router, "GET", "/stats", response_model=schemas.StatisticsList)
async def model_statistics(call: Call, name: str) -> Encoded | None:
    return await _describe(call, name, partial(call.plane.model_statistics, call.context, name, call.version))


@model_routes(router, "GET", "", response_model=schemas.ModelMetadata)
async def model_metadata(call: Call, name: str) -> Encoded | None:
    return await _describe(call, name, partial(call.endpoints.model_metadata, call.context, name, call.version))


@model_routes(router, "GET", "/config", response_model=schemas.ModelConfig)
async def model_config(call: Call, name: str) -> Encoded | None:
    return await _describe(call, name, partial(call.endpoints.model_config, call.context, name, call.version))


@model_routes(router, "GET", "/ready", response_model=schemas.ModelReadiness)
async def model_ready(call: Call, name: str) -> Encoded | None:
    async def describe() -> dict[str, Any]:
        await call.endpoints.check_model_ready(call.context, name, call.version)
        return {"name": name, "ready": True}

    return await _describe(call, name, describe)


async def _read_only_member(call: Call, name: str) -> dict[str, Any]:
    body = await read_control_json(call)
    refuse_unknown("this route's body", "member", body, [name])
    return body


@router.post(
    "/v2/repository/index",
    response_model=list[schemas.IndexEntry],
    dependencies=json_body(schemas.IndexRequest, is_required=False),
)
@traits("repository", on_owner=True)
async def repository_index(call: Call) -> Encoded:
    body = await _read_only_member(call, "ready")
    return json_reply(await call.endpoints.repository_index(_READY_ONLY.read(body.get("ready") or False)))


@router.post("/v2/repository/models/{name}/load", response_model=schemas.Warnings)
@traits("repository", on_owner=True)
async def load_model(call: Call, name: str) -> Encoded:
    parameters = parameters_of(await _read_only_member(call, "parameters"))
    warnings = await call.plane.models.load(call.context, name, parameters)
    return json_reply({"warnings": warnings} if warnings else {})


@router.post("/v2/repository/models/{name}/unload", response_model=schemas.Warnings)
@traits("repository", on_owner=True)
async def unload_model(call: Call, name: str) -> Encoded:
    parameters = parameters_of(await _read_only_member(call, "parameters"))
    warnings = await call.plane.models.unload(call.context, name, parameters)
    return json_reply({"warnings": warnings} if warnings else {})
