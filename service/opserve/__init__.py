"""A fast server for tensor ops and ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opserve import testing
    from opserve._api.app import create_app

__all__ = ["create_app", "testing"]


def __getattr__(name: str) -> Any:
    """Import the server only when it is asked for, so that the other commands start quickly."""
    if name == "create_app":
        return import_module("opserve._api.app").create_app
    if name == "testing":
        return import_module("opserve.testing")
    raise AttributeError(f"module 'opserve' has no attribute {name!r}")
