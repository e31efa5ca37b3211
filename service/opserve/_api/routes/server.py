"""The server itself: its health, its metrics and its documentation."""

from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import PlainTextResponse

from opserve._api import schemas
from opserve._api.bodies.encode import Encoded
from opserve._api.responses import json_reply
from opserve._api.route import Call, OpenCall, new_router, traits
from opserve._runtime.metrics import CONTENT_TYPE
from opserve_kernels._api import WAITS

router = new_router("server")


@router.get("/v2", response_model=schemas.ServerMetadata)
async def server_metadata(call: Call) -> Encoded:
    return json_reply(call.plane.server_metadata)


@router.get("/v2/health/live", response_model=schemas.Liveness, responses={503: {"model": schemas.Liveness}})
@traits("probe", "live", needs_key=False)
async def live(call: OpenCall) -> Encoded:
    is_live = call.plane.is_live
    return json_reply({"live": is_live}, 200 if is_live else 503)


@router.get("/v2/health/ready", response_model=schemas.Readiness, responses={503: {"model": schemas.Readiness}})
@traits("probe", "ready", needs_key=False)
async def ready(call: OpenCall) -> Encoded:
    is_ready = call.plane.is_ready
    return json_reply({"ready": is_ready}, 200 if is_ready else 503)


@router.get("/metrics", response_model=None, response_class=PlainTextResponse)
@traits("probe", "metrics")
async def metrics(call: Call) -> Encoded:
    return Encoded([await call.plane.exposition(call.context)], {"content-type": CONTENT_TYPE})


# These two tell nothing of this server's models or data. They take no key, since a browser could not send one.
@router.get("/openapi.json", response_model=None, include_in_schema=False)
@traits(needs_key=False)
async def openapi(call: OpenCall) -> Encoded:
    # A relative URL holds behind any proxy, but tools that have only the document need the root path.
    servers = [{"url": call.scope.get("root_path") or "."}]
    return await call.context.run(lambda: json_reply(call.scope["app"].openapi() | {"servers": servers}), WAITS)


@router.get("/docs", response_model=None, include_in_schema=False)
@traits(needs_key=False)
async def docs(call: OpenCall) -> Encoded:
    folder = "../" if call.scope["path"].endswith("/") else ""
    page = get_swagger_ui_html(openapi_url=f"{folder}openapi.json", title="opserve", swagger_favicon_url="data:,")
    return Encoded([bytes(page.body)], {"content-type": "text/html; charset=utf-8"})
