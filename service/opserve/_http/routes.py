"""The one table of routes. Requests are dispatched by it, and the OpenAPI document is made from it."""

import re
from collections.abc import Awaitable, Callable
from functools import cache
from typing import NamedTuple

from opserve._formats.documents import Document
from opserve._formats.table_schema import TableDefinition
from opserve._http import openapi, v1
from opserve._http.bodies.encode import Encoded
from opserve._http.handlers import Handlers
from opserve._http.responses import json_reply


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Awaitable[Encoded | None]]
    tag: str | None = None  # A route without one is left out of the OpenAPI document.
    labels: tuple[str, str] = ("other", "")  # These are its kind and name in the metrics, until a look-up tells more.
    takes_tensors: bool = False
    needs_key: bool = True
    body: type[Document] | None = None  # A route that takes plain JSON takes this document.

    @property
    def reads_query(self) -> bool:
        """Return whether the route's query holds arguments, as it does wherever the body is an inference request."""
        return self.takes_tensors or self.method == "DELETE" or self.handler in (Handlers.run_op, Handlers.run_verb)


@cache
def _document() -> Encoded:
    return json_reply(openapi.document([route for route in ROUTES if route.tag]))


async def _openapi(handlers: Handlers) -> Encoded:
    return _document()


async def _docs(handlers: Handlers) -> Encoded:
    return openapi.swagger_page("../" if handlers.http.raw_path.endswith("/") else "")


_MODELS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REPOSITORY = ("repository", "")
ROUTES = [
    *(Route("POST", f"{model}/infer", Handlers.infer, "models", ("model", ""), True) for model in _MODELS),
    Route("POST", "/v2/ops/{op}", Handlers.run_op, None, ("op", "")),  # The document has a path for each op instead.
    Route("POST", "/v2/pipeline", Handlers.run_pipeline, "pipelines", ("pipeline", ""), True),
    Route("POST", "/v1/embeddings", Handlers.embeddings, "text", ("model", ""), body=v1.Embeddings),
    *(Route("POST", f"/{api}/rerank", Handlers.rerank, "text", ("model", ""), body=v1.Rerank) for api in ("v1", "v2")),
    Route("GET", "/v1/models", Handlers.list_text_models, "text"),
    Route("GET", "/v1/models/{name}", Handlers.text_model, "text"),
    Route("GET", "/v2/ops", Handlers.list_ops, "catalogue"),
    Route("GET", "/v2/ops/{op}", Handlers.explain_op, "catalogue"),
    Route("GET", "/v2/models", Handlers.list_models, "models"),
    *(Route("GET", f"{model}/stats", Handlers.model_statistics, "models") for model in ("/v2/models", *_MODELS)),
    *(Route("GET", model, Handlers.model_metadata, "models") for model in _MODELS),
    *(Route("GET", f"{model}/config", Handlers.model_config, "models") for model in _MODELS),
    *(Route("GET", f"{model}/ready", Handlers.model_ready, "models") for model in _MODELS),
    Route("GET", "/v2/tensors", Handlers.list_tensors, "tensors", ("tensor", "get")),
    Route("GET", "/v2/tensors/{name}/metadata", Handlers.tensor_metadata, "tensors", ("tensor", "get")),
    Route("GET", "/v2/tensors/{name}", Handlers.download_tensor, "tensors", ("tensor", "get")),
    Route("PUT", "/v2/tensors/{name}", Handlers.upload_tensor, "tensors", ("tensor", "put"), True),
    Route("DELETE", "/v2/tensors/{name}", Handlers.remove_tensor, "tensors", ("tensor", "delete")),
    Route("GET", "/v2/tables", Handlers.list_tables, "tables", ("table", "get")),
    Route("GET", "/v2/tables/{name}", Handlers.table_metadata, "tables", ("table", "get")),
    Route("GET", "/v2/tables/{name}/rows", Handlers.download_rows, "tables", ("table", "rows")),
    Route("PUT", "/v2/tables/{name}", Handlers.make_table, "tables", ("table", "create"), body=TableDefinition),
    Route("DELETE", "/v2/tables/{name}", Handlers.drop_table, "tables", ("table", "drop")),
    # The document has a path for each verb instead.
    Route("POST", "/v2/tables/{name}/{verb}", Handlers.run_verb, None, ("table", "")),
    Route("GET", "/v2/cluster", Handlers.describe_cluster, "tables", ("table", "cluster")),
    Route("POST", "/v2/repository/index", Handlers.repository_index, "repository", _REPOSITORY),
    Route("POST", "/v2/repository/models/{name}/load", Handlers.load_model, "repository", _REPOSITORY),
    Route("POST", "/v2/repository/models/{name}/unload", Handlers.unload_model, "repository", _REPOSITORY),
    Route("GET", "/v2", Handlers.server_metadata, "server"),
    Route("GET", "/v2/health/live", Handlers.live, "server", ("probe", "live"), needs_key=False),
    Route("GET", "/v2/health/ready", Handlers.ready, "server", ("probe", "ready"), needs_key=False),
    Route("GET", "/metrics", Handlers.prometheus_metrics, "server", ("probe", "metrics")),
    *(Route(method, "/openapi.json", _openapi) for method in ("GET", "HEAD")),
    Route("GET", "/docs", _docs),
]
_PATTERNS = [(re.compile(re.sub("{.*?}", "([^/]+)", route.path.replace(".", r"\."))), route) for route in ROUTES]


def find_route(method: str, path: str) -> tuple[Route, tuple[str, ...]] | None:
    """Return a request's route, and the parameters in its path."""
    for pattern, route in _PATTERNS:
        if route.method == method and (match := pattern.fullmatch(path)):
            return route, match.groups()
    return None


def methods_of(path: str) -> list[str]:
    return [route.method for pattern, route in _PATTERNS if pattern.fullmatch(path)]
