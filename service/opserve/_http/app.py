"""Puts the application together."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException

from opserve._core.service import Service
from opserve._http import openapi, routes
from opserve._http.connections import Connections
from opserve._http.exchange import Exchange
from opserve._http.gate import Gate
from opserve._http.responses import Sent
from opserve._http.tensor_routes import add_tensor_routes


async def _left_to_the_gate(request: Request, error: Exception) -> Response:
    """Starlette raises an error again once this handler for it has answered."""
    return Sent()


async def _raise_again(request: Request, error: Exception) -> Response:
    raise error


def create_app(service: Service, exchange: Exchange, connections: Connections) -> Gate:
    gate = Gate(service, exchange, connections)
    gate.routes = app = FastAPI(
        title="opserve",
        version=version("opserve"),
        redoc_url=None,
        docs_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={Exception: _left_to_the_gate, HTTPException: _raise_again},
    )
    routes.add_op_routes(app, service, exchange)
    routes.add_model_routes(app, service, exchange)
    add_tensor_routes(app, service.store, exchange)
    routes.add_repository_routes(app, service)
    routes.add_server_routes(app, service, gate.metrics)

    @app.get("/docs", include_in_schema=False)
    async def swagger_ui(request: Request) -> Response:
        """The address is relative, so that it holds behind a proxy that strips a prefix."""
        up = "../" if request.scope["raw_path"].endswith(b"/") else ""
        return get_swagger_ui_html(openapi_url=f"{up}openapi.json", title="opserve")

    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    return gate
