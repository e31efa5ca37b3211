"""The Python SDK for opserve. Only the names in `__all__` are public."""

from opserve_client._async_client import AsyncClient
from opserve_client._client import Client
from opserve_client._errors import (
    ConflictError,
    DeadlineError,
    ForbiddenError,
    IncompleteError,
    InvalidArgumentError,
    NotFoundError,
    OpserveError,
    OverloadedError,
    StorageFullError,
    TooLargeError,
    TransportError,
    UnauthenticatedError,
    UnsupportedError,
)
from opserve_client._handles import AsyncHandle, Handle
from opserve_client._pipelines import save_pipeline
from opserve_client._reference import is_tensor
from opserve_client._tables import AsyncTable, Table

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "AsyncTable",
    "Client",
    "ConflictError",
    "DeadlineError",
    "ForbiddenError",
    "Handle",
    "IncompleteError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpserveError",
    "OverloadedError",
    "StorageFullError",
    "Table",
    "TooLargeError",
    "TransportError",
    "UnauthenticatedError",
    "UnsupportedError",
    "is_tensor",
    "save_pipeline",
]
