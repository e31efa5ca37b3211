"""The class of every route. It hands the raw request to the data plane, so FastAPI parses no body and solves nothing.

An endpoint's signature and its route's options are still what the OpenAPI document is made from.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from fastapi import APIRouter, Depends, Security
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from opserve._api.bodies.encode import Encoded
from opserve._api.call import HttpCall
from opserve._api.forwarding import forward
from opserve._api.schemas import Error
from opserve._runtime.errors import NotFoundError
from opserve._server.refusals import Refusal, RefusedError
from opserve_kernels._api import show

F = TypeVar("F", bound=Callable[..., Any])
Endpoint: TypeAlias = Callable[[HttpCall], Awaitable[Encoded | None]]  # It returns its reply, unless it has sent one.
_BEARER = HTTPBearer(auto_error=False, scheme_name="key", description="Either key of the server, if it has any.")
# An endpoint's first parameter has one of these types. To FastAPI, the first says that the route takes a key.
Call: TypeAlias = Annotated[HttpCall, Security(_BEARER)]
OpenCall: TypeAlias = Annotated[HttpCall, Depends(lambda: None)]
_NOT_STARTED = {
    "error": "this opserve app is not running; give the app that mounts it lifespan=app.router.lifespan_context,"
    " or use TestClient in a with statement",
    "code": "overloaded",
}


class Traits(NamedTuple):
    """How the data plane treats a route's requests."""

    labels: tuple[str, str] = ("other", "")  # These are its kind and name in the metrics, until a look-up tells more.
    reads_query: bool = False  # Any other route refuses a query.
    needs_key: bool = True
    on_owner: bool = False  # With several workers, only the one that owns the tensors and tables answers it.
    takes_any_name: bool = False  # Its path ends in a column's name, which may have a slash.
    has_own_errors: bool = False  # Even under /v1, its errors have opserve's form, and not OpenAI's.

    def has_openai_errors(self, path: str) -> bool:
        return not self.has_own_errors and path.startswith("/v1/")


def traits(kind: str = "other", name: str = "", **options: bool) -> Callable[[F], F]:
    def attach(endpoint: F) -> F:
        endpoint.traits = Traits((kind, name), **options)  # type: ignore[attr-defined]
        return endpoint

    return attach


async def _serve(endpoint: Endpoint, route_traits: Traits, scope: Scope, receive: Receive, send: Send) -> None:
    plane = getattr(scope["app"], "plane", None)
    if plane is None:
        await JSONResponse(_NOT_STARTED, 503)(scope, receive, send)
        return
    if route_traits.on_owner and plane.owner is not None:
        endpoint = forward
    await HttpCall(plane, endpoint, route_traits, scope, receive, send).serve()


class PlaneRoute(APIRoute):
    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        self.traits: Traits = getattr(endpoint, "traits", Traits())
        self.accepted_methods = set(self.methods or ())
        if "GET" in self.accepted_methods:
            self.accepted_methods.add("HEAD")
        # Stock clients would treat a redirect as a failure, so a slash at the end is simply taken.
        self.path_regex = re.compile(self.path_regex.pattern.removesuffix(r"\Z").removesuffix("/") + r"/?\Z")
        self._arguments = [name for name in self.param_convertors if name != "version"]

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """A request with another method is left to `refuse_unmatched`, which knows all the methods of a path."""
        if scope.get("method") not in self.accepted_methods:
            return Match.NONE, {}
        match, found = super().matches(scope)
        return (Match.FULL, found) if match is Match.PARTIAL else (match, found)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _serve(self._call_endpoint, self.traits, scope, receive, send)

    def _call_endpoint(self, call: HttpCall) -> Awaitable[Encoded | None]:
        given = call.scope["path_params"]
        reply: Awaitable[Encoded | None] = self.endpoint(call, *[given[name] for name in self._arguments])
        return reply


async def _no_route(call: HttpCall) -> None:
    routes = [route for route in call.scope["app"].routes if isinstance(route, PlaneRoute)]
    methods = {method for route in routes if route.path_regex.match(call.path) for method in route.accepted_methods}
    if not methods:
        raise NotFoundError(f"there is no route {show(call.path)}")
    message = f"{show(call.path)} does not take {call.method}"
    raise RefusedError(Refusal(405, "invalid_argument", message, [("allow", ", ".join(sorted(methods)))]))


async def refuse_unmatched(scope: Scope, receive: Receive, send: Send) -> None:
    """Answer what no route takes. It passes the data plane too, so that its key is checked and it is counted."""
    if scope["type"] == "http":
        await _serve(_no_route, Traits(reads_query=True, has_own_errors=True), scope, receive, send)
    else:
        await send({"type": "websocket.close"})


def new_router(tag: str, error: type[BaseModel] = Error) -> APIRouter:
    return APIRouter(
        tags=[tag],
        route_class=PlaneRoute,
        responses={"default": {"model": error, "description": "A refusal"}},
        generate_unique_id_function=lambda route: route.name,
    )


def _has_version(version: str) -> None:
    """Document the path's parameter, which an endpoint reads as `call.version`."""


def model_routes(router: APIRouter, method: str, ending: str, prefix: str = "/v2", **options: Any) -> Callable[[F], F]:
    """Register an endpoint for a model, and for one version of a model."""

    def register(endpoint: F) -> F:
        dependencies = options.pop("dependencies", [])
        for path, suffix, extra in (("", "", []), ("/versions/{version}", "_of_version", [Depends(_has_version)])):
            router.add_api_route(
                f"{prefix}/models/{{name}}{path}{ending}",
                endpoint,
                methods=[method],
                name=endpoint.__name__ + suffix,
                dependencies=[*dependencies, *extra],
                **options,
            )
        return endpoint

    return register
