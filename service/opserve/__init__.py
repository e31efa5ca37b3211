"""A fast server for tensor ops and ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opserve import testing
    from opserve._api.app import create_app
    from opserve._models.python.declaration import model
    from opserve._tensors.plug_ins import op
    from opserve_kernels._api import InvalidArgumentError

__all__ = ["InvalidArgumentError", "create_app", "model", "op", "testing"]
_HOMES = {
    "InvalidArgumentError": "opserve_kernels._api",
    "create_app": "opserve._api.app",
    "model": "opserve._models.python.declaration",
    "op": "opserve._tensors.plug_ins",
}


def __getattr__(name: str) -> Any:
    """Import each part only when it is asked for, so that the other commands start quickly."""
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name == "testing":
        return import_module("opserve.testing")
    raise AttributeError(f"module 'opserve' has no attribute {name!r}")
