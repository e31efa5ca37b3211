"""What each call that carries no tensors does. It returns its response as JSON, as its HTTP twin does."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from google.protobuf import json_format

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._server.plane import DataPlane
from opserve._storage.formats.protocol import service_named
from opserve_kernels._api import OpError, UnsupportedError, show

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
Json = dict[str, Any]


def serving_status(plane: DataPlane, service: str) -> str:
    return "SERVICE_UNKNOWN" if service not in ("", INFERENCE) else "SERVING" if plane.is_ready else "NOT_SERVING"


class Handlers(NamedTuple):
    plane: DataPlane
    context: RequestContext
    request: Any

    @property
    def _model(self) -> tuple[str, str | None]:
        return self.request.name, self.request.version or None

    def _check_repository(self) -> None:
        if self.request.repository_name:
            raise UnsupportedError("this server has one models folder, so repository_name must be empty")

    def is_for_owner(self, method: str) -> bool:
        """Return whether this is one of several workers, and must leave the call to the one that owns the data."""
        owner = self.plane.owner
        if owner is None:
            return False
        if method.startswith("Model"):
            name, version = self._model
            return owner.is_needed(name or None, version)
        return method.startswith("Repository")

    async def live(self) -> Json:
        return {"live": self.plane.is_live}

    async def ready(self) -> Json:
        return {"ready": self.plane.is_ready}

    async def check_health(self) -> Json:
        status = serving_status(self.plane, self.request.service)
        if status == "SERVICE_UNKNOWN":
            raise NotFoundError(f"there is no service {show(self.request.service)}")
        return {"status": status}

    async def server_metadata(self) -> Json:
        return self.plane.server_metadata

    async def model_ready(self) -> Json:
        try:
            await self.plane.endpoints.check_model_ready(self.context, *self._model)
        except OpError:  # tritonclient would raise an error, where over HTTP it returns False.
            return {"ready": False}
        return {"ready": True}

    async def model_metadata(self) -> Json:
        return await self.plane.endpoints.model_metadata(self.context, *self._model)

    async def model_config(self) -> Json:
        return {"config": await self.plane.endpoints.model_config(self.context, *self._model)}

    async def model_statistics(self) -> Json:
        name, version = self._model
        return await self.plane.model_statistics(self.context, name or None, version)

    async def repository_index(self) -> Json:
        self._check_repository()
        return {"models": await self.plane.endpoints.repository_index(self.request.ready)}

    async def load_model(self) -> Json:
        self._check_repository()
        await self.plane.models.load(self.context, self.request.model_name, self.request.parameters)
        return {}

    async def unload_model(self) -> Json:
        self._check_repository()
        parameters = {name: each.bool_param for name, each in self.request.parameters.items()}
        await self.plane.models.unload(self.context, self.request.model_name, parameters)
        return {}


class Method(NamedTuple):
    handler: Callable[[Handlers], Awaitable[Json]]
    request_type: str
    reply_type: str
    labels: tuple[str, str]  # These are its kind and name in the metrics. A probe needs no key.


_HANDLERS = {
    "ServerLive": (Handlers.live, ("probe", "live")),
    "ServerReady": (Handlers.ready, ("probe", "ready")),
    "Check": (Handlers.check_health, ("probe", "ready")),
    "ServerMetadata": (Handlers.server_metadata, ("other", "")),
    "ModelReady": (Handlers.model_ready, ("other", "")),
    "ModelMetadata": (Handlers.model_metadata, ("other", "")),
    "ModelConfig": (Handlers.model_config, ("other", "")),
    "ModelStatistics": (Handlers.model_statistics, ("other", "")),
    "RepositoryIndex": (Handlers.repository_index, ("repository", "")),
    "RepositoryModelLoad": (Handlers.load_model, ("repository", "")),
    "RepositoryModelUnload": (Handlers.unload_model, ("repository", "")),
}


def _method(declared: Any) -> Method:
    handler, labels = _HANDLERS[declared.name]
    return Method(handler, declared.input_type.full_name, declared.output_type.full_name, labels)


METHODS = {
    declared.name: _method(declared)
    for service in (INFERENCE, HEALTH)
    for declared in service_named(service).methods
    if declared.name in _HANDLERS
}


def as_message(kind: Any, members: Json) -> bytes:
    text = json.dumps(members, ensure_ascii=False).encode(errors="replace")  # A file's name may be any bytes.
    return bytes(json_format.Parse(text, kind(), ignore_unknown_fields=True).SerializeToString())
