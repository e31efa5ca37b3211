"""What a request is for: its labels in the metrics, and for one that computes, its handler."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opserve._core.messages import Reply, Request
from opserve._core.service import Service
from opserve._names import OP_MODEL_PREFIX
from opserve_kernels._catalogue import VARIANTS
from opserve_kernels._errors import OpError

HEALTH = ("/v2/health/live", "/v2/health/ready")
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_TENSOR_METHODS = ("GET", "PUT", "DELETE")


class Target(NamedTuple):
    kind: str
    name: str = ""
    handle: Callable[[Request], Reply] | None = None


class Targets:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._fixed = {
            **{("GET", path): Target("probe", path.rpartition("/")[2]) for path in (*HEALTH, "/metrics")},
            ("POST", "/v2/pipeline"): Target("pipeline", "", service.pipelines.run_sent),
            **{
                ("POST", path): Target("op", name, partial(service.run_op, variant))
                for name, variant in VARIANTS.items()
                for path in (f"/v2/ops/{name}", f"/v2/models/{OP_MODEL_PREFIX}{name}/infer")
            },
        }

    def find(self, method: str, path: str) -> Target:
        """It refuses nothing: without a handler, the routes say what is wrong, once the key has been checked."""
        if target := self._fixed.get((method, path)):
            return target
        if method == "POST" and (match := _INFER.fullmatch(path)):
            try:
                variant = self._service.check_served(match[1], match[2])
            except OpError:
                return Target("model")
            kind, name = ("model", match[1]) if variant is None else ("op", variant.name)
            return Target(kind, name, partial(self._service.infer, match[1], match[2]))
        if path.startswith("/v2/tensors") and method in _TENSOR_METHODS:
            return Target("tensor", method.lower())
        return Target("repository" if path.startswith("/v2/repository/") else "other")
