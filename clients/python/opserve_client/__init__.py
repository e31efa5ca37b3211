"""The Python SDK for opserve. Only the names in `__all__` are public."""

from opserve_client._async_client import AsyncClient
from opserve_client._client import Client
from opserve_client._errors import (
    DeadlineError,
    InvalidArgumentError,
    NotFoundError,
    OpserveError,
    TooLargeError,
    TransportError,
    UnsupportedError,
)

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpserveError",
    "TooLargeError",
    "TransportError",
    "UnsupportedError",
]
