"""Puts the application together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from opserve._core.service import Service
from opserve._http import openapi, routes
from opserve._http.exchange import Exchange
from opserve._http.responses import install_error_form
from opserve._http.shortcut import Shortcut
from opserve._http.tensor_routes import add_tensor_routes


def create_app(service: Service) -> ASGIApp:
    exchange = Exchange(service.settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.start()
        yield
        exchange.close()
        service.stop()

    app = FastAPI(
        title="opserve",
        version=version("opserve"),
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,  # Stock clients treat a redirect as a failure.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    install_error_form(app)
    routes.add_op_routes(app, service, exchange)
    routes.add_model_routes(app, service, exchange)
    add_tensor_routes(app, service.store, exchange)
    routes.add_repository_routes(app, service)
    routes.add_server_routes(app, service)
    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    return Shortcut(app, service, exchange)
