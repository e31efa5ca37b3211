"""The errors that the SDK raises."""

import json
from typing import Any


class OpserveError(Exception):
    """A call failed. `status` is the HTTP status, or None if there was no reply. `code` names the kind of error.

    If a write may have been applied, in whole or in part, `idempotency_key` is set. Pass such an error to the
    client's `finish` to complete the write.
    """

    code = "internal"
    idempotency_key: str | None = None
    _unfinished: object = None

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or self.code

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the unfinished write out of a pickle, since it holds functions and views of the caller's arrays."""
        return type(self), self.args, vars(self) | {"_unfinished": None}


class InvalidArgumentError(OpserveError, ValueError):
    """The request is not valid."""

    code = "invalid_argument"


class UnsupportedError(OpserveError):
    """The request is valid, but the chosen back end or reply format does not support it."""

    code = "unsupported"


class UnauthenticatedError(OpserveError):
    """The server requires an API key, and the key was missing or wrong."""

    code = "unauthenticated"


class ForbiddenError(OpserveError):
    """The request is not permitted, for example a write with a read-only key."""

    code = "forbidden"


class OverloadedError(OpserveError):
    """The server was still overloaded or shutting down after the last retry."""

    code = "overloaded"


class NotFoundError(OpserveError):
    """The request names something that does not exist."""

    code = "not_found"


class ConflictError(OpserveError):
    """A write found a different version than it expected, or the tensor is read-only."""

    code = "conflict"


class StorageFullError(OpserveError):
    """The server's disk has no room for the write."""

    code = "storage_full"


class IncompleteError(OpserveError):
    """A write may have reached only some shards of a cluster, and the retries did not complete it."""

    code = "incomplete"


class TooLargeError(OpserveError):
    """The request or its result exceeds one of the server's limits."""

    code = "too_large"


class DeadlineError(OpserveError, TimeoutError):
    """The call timed out."""

    code = "timeout"


class TransportError(OpserveError, ConnectionError):
    """The server could not be reached, or its reply could not be read."""

    code = "transport"


_BY_CODE = {kind.code: kind for kind in OpserveError.__subclasses__()}


def error_from_reply(status: int, body: bytes) -> OpserveError:
    try:
        reply = json.loads(body)
        message = str(reply["error"])
        code = str(reply["code"])
    except (ValueError, KeyError, TypeError):  # The reply did not come from opserve. A proxy may have sent it.
        return TransportError(f"HTTP {status}: {body[:200].decode(errors='replace')}", status)
    return _BY_CODE.get(code, OpserveError)(message, status, code)
