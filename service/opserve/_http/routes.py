"""The routes. None has a typed body: FastAPI would refuse the Content-Type that stock clients send."""

import asyncio
import uuid
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response

from opserve._core.metadata import as_config, describe_op
from opserve._core.service import Service
from opserve._http.exchange import Exchange
from opserve._http.openapi import INFERENCE
from opserve._http.receiving import read_control_json
from opserve._http.responses import Sent, json_response
from opserve._http.visit import HttpRequest
from opserve._observe.metrics import CONTENT_TYPE, Metrics
from opserve_client._wire.messages import parameters_of
from opserve_kernels._catalogue import VARIANTS, find
from opserve_kernels._catalogue.parameters import BOOLEAN, Parameter
from opserve_kernels._errors import UnsupportedError, show

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "parameters"]
_READY_ONLY = Parameter("ready", BOOLEAN, False, "")


def add_op_routes(app: FastAPI, service: Service, exchange: Exchange) -> None:
    @app.post("/v2/ops/{op}", include_in_schema=False)  # The schema has a path for each op instead.
    async def run_op(request: Request, op: str) -> Response:
        await exchange.answer(HttpRequest.of(request.scope), partial(service.run_op, find(op)))
        return Sent()

    @app.post("/v2/pipeline", tags=["pipelines"], openapi_extra=INFERENCE)
    async def run_pipeline(request: Request) -> Response:
        await exchange.answer(HttpRequest.of(request.scope), service.pipelines.run_sent)
        return Sent()

    @app.get("/v2/ops", tags=["catalogue"])
    async def list_ops() -> Response:
        return json_response({"ops": [describe_op(variant) for variant in VARIANTS.values()]})

    @app.get("/v2/ops/{op}", tags=["catalogue"])
    async def explain_op(op: str) -> Response:
        return json_response(describe_op(find(op)))


def add_model_routes(app: FastAPI, service: Service, exchange: Exchange) -> None:
    def target(request: Request) -> tuple[str, str | None]:
        return request.path_params["name"], request.path_params.get("version")

    async def infer(request: Request) -> Response:
        service.check_served(*target(request))
        await exchange.answer(HttpRequest.of(request.scope), partial(service.infer, *target(request)))
        return Sent()

    async def described(request: Request) -> dict[str, Any]:
        describe = partial(service.model_metadata, *target(request))
        return await exchange.run(HttpRequest.of(request.scope), describe, try_here=True)

    async def model_metadata(request: Request) -> Response:
        return json_response(await described(request))

    async def model_config(request: Request) -> Response:
        return json_response(as_config(await described(request)))

    async def model_ready(request: Request) -> Response:
        service.check_ready(*target(request))
        return json_response({"name": request.path_params["name"], "ready": True})

    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        app.post(f"{model}/infer", tags=["models"], openapi_extra=INFERENCE)(infer)
        for suffix, endpoint in (("", model_metadata), ("/config", model_config), ("/ready", model_ready)):
            app.get(model + suffix, tags=["models"])(endpoint)


def _with_warnings(warnings: list[str]) -> Response:
    return json_response({"warnings": warnings} if warnings else {})


def add_repository_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v2/repository/index", tags=["repository"])
    async def repository_index(request: Request) -> Response:
        ready_only = _READY_ONLY.read((await read_control_json(HttpRequest.of(request.scope))).get("ready") or False)
        index = await asyncio.to_thread(lambda: list(service.repository.index()))
        return json_response([entry for entry in index if entry["state"] == "READY" or not ready_only])

    @app.post("/v2/repository/models/{name}/load", tags=["repository"])
    async def load_model(request: Request, name: str) -> Response:
        (visit := HttpRequest.of(request.scope)).check_may_write()
        for parameter in parameters_of(await read_control_json(visit)):
            raise UnsupportedError(f"models load from the server's folder only, so {show(parameter)} is refused")
        return _with_warnings(await asyncio.to_thread(service.repository.load, name))

    @app.post("/v2/repository/models/{name}/unload", tags=["repository"])
    async def unload_model(request: Request, name: str) -> Response:
        (visit := HttpRequest.of(request.scope)).check_may_write()
        await read_control_json(visit)
        return _with_warnings(await asyncio.to_thread(service.repository.unload, name))


def add_server_routes(app: FastAPI, service: Service, metrics: Metrics) -> None:
    metadata = {
        "name": "opserve",
        "version": version("opserve"),
        "extensions": _EXTENSIONS,
        "instance": uuid.uuid4().hex,
    }

    @app.get("/v2", tags=["server"])
    async def server_metadata() -> Response:
        return json_response(metadata)

    @app.get("/v2/health/live", tags=["server"])
    async def live() -> Response:
        return json_response({"live": service.live}, 200 if service.live else 503)

    @app.get("/v2/health/ready", tags=["server"])
    async def ready() -> Response:
        return json_response({"ready": service.ready}, 200 if service.ready else 503)

    @app.get("/metrics", tags=["server"])
    async def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE)
