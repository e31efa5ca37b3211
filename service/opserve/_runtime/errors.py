"""The server's own refusals. They share `OpError` with those of the kernels, and its `code` names the kind."""

from opserve_kernels._api import OpError


class UnauthenticatedError(OpError):
    code = "unauthenticated"


class ForbiddenError(OpError):
    code = "forbidden"


class OverloadedError(OpError):
    code = "overloaded"


class RequestCancelledError(OpError):
    """The caller has left, so this error is only for the log and the metrics."""

    code = "disconnected"


class NotFoundError(OpError):
    code = "not_found"


class ConflictError(OpError):
    code = "conflict"


class DeadlineError(OpError):
    code = "timeout"


class StorageFullError(OpError):
    code = "storage_full"


class IncompleteError(OpError):
    """Some shards of a cluster may have taken a write, and others not. After any other error, nothing has changed."""

    code = "incomplete"


class StartupError(Exception):
    """The server cannot start as configured."""
