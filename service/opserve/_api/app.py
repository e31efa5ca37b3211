"""The FastAPI app."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.utils import get_openapi
from starlette.types import ASGIApp, Receive, Scope, Send

from opserve._api.listening import grpc_host
from opserve._api.nested import open_client
from opserve._api.openapi import catalogue_routes
from opserve._api.route import refuse_unmatched
from opserve._api.routes import ROUTES
from opserve._runtime.settings import Settings
from opserve._server.access import Authorize
from opserve._server.flags import app_settings
from opserve._server.plane import DataPlane
from opserve._tensors.plug_ins import catalogue_with
from opserve_client._wire.messages import HEADER_LENGTH

_REPLY_PARAMETERS = ("backend", "datatype", "deleted", "models", "shape", "version", "versions")
_EXPOSED_HEADERS = [HEADER_LENGTH, "retry-after", "server-timing", "x-request-id"]
_EXPOSED_HEADERS += [f"opserve-{name}" for name in _REPLY_PARAMETERS]
_log = logging.getLogger("opserve")


def _under_root_path(app: ASGIApp, root_path: str) -> ASGIApp:
    """Unlike uvicorn's own option, this also takes a path from which the proxy has not stripped the prefix."""

    async def with_root_path(scope: Scope, receive: Receive, send: Send) -> None:
        await app(scope if scope.get("root_path") else {**scope, "root_path": root_path}, receive, send)

    return with_root_path


class App(FastAPI):
    """Making one opens nothing. Its lifespan opens the data folder and loads the models."""

    def __init__(self, settings: Settings, new_plane: Callable[[Settings], DataPlane] = DataPlane) -> None:
        super().__init__(
            title="opserve",
            version=version("opserve"),
            openapi_url=None,  # The app has routes of its own for these, so that they pass the data plane.
            redirect_slashes=False,
            lifespan=self._lifespan,
            # FastAPI's own logs would hold errors' messages, which may quote a caller's values.
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self.settings = settings
        self.plane: DataPlane | None = None
        self._new_plane = new_plane
        self.router.routes.extend(ROUTES)
        self.router.default = refuse_unmatched
        if settings.root_path:
            self.add_middleware(_under_root_path, settings.root_path)
        if settings.cors_origin:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=settings.cors_origin,
                allow_credentials=settings.authorize is not None,  # Such a function may go by a cookie.
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=_EXPOSED_HEADERS,
            )

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            ops = self.plane.endpoints.ops if self.plane else catalogue_with(self.settings.ops)
            routes = [*self.routes, *catalogue_routes(ops)]
            self.openapi_schema = get_openapi(
                title=self.title, version=self.version, routes=routes, separate_input_output_schemas=False
            )
        return self.openapi_schema

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[DataPlane]:
        """Open the data plane. Until it is started, only the health checks are answered, and other requests wait."""
        if self.plane is not None:
            raise RuntimeError("this opserve app is running already")
        plane = self.plane = self._new_plane(self.settings)
        plane.open_client = partial(open_client, self)
        try:
            yield plane
        finally:
            self.plane = None
            await plane.close()

    @asynccontextmanager
    async def _lifespan(self, app: object) -> AsyncIterator[None]:
        async with self.opened() as plane, serving_grpc(plane):
            await plane.start()
            try:
                yield
            finally:
                await plane.drain()


@asynccontextmanager
async def serving_grpc(plane: DataPlane, port: int | None = None) -> AsyncIterator[None]:
    """Serve gRPC, if the settings ask for it. With a `port`, that is shared with the other workers."""
    async with AsyncExitStack() as stack:
        if plane.settings.grpc_port is not None:
            from opserve._api.grpc.server import serving  # Importing grpcio is slow.

            host = grpc_host(plane.settings)
            chosen = await stack.enter_async_context(serving(plane, host, port))
            if port is None:
                _log.info("gRPC is on %s:%d", host, chosen)
        yield


def create_app(*, authorize: Authorize | None = None, ephemeral: bool = False, **flags: Any) -> FastAPI:
    """Return opserve as a FastAPI app: `create_app(models="models", data="data")`.

    `flags` are those of `opserve serve`, with the same defaults and variables. Without `data`, writes are refused
    unless the app is `ephemeral`. `authorize` takes the place of the keys: it is given the Starlette request, and
    returns "write", "read" or None.
    """
    return App(app_settings(flags, authorize, ephemeral))
