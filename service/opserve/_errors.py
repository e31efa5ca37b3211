"""The server's own refusals. They share `OpError` with those of the kernels, and its `code` names the kind."""

from opserve_kernels._errors import OpError


class UnauthenticatedError(OpError):
    code = "unauthenticated"


class ForbiddenError(OpError):
    code = "forbidden"


class OverloadedError(OpError):
    code = "overloaded"


class RequestCancelledError(OpError):
    """Nobody reads this one; it is for the log and the metrics."""

    code = "disconnected"

    def __init__(self, message: str = "the caller left, or stalled, before the work began") -> None:
        super().__init__(message)


class NotFoundError(OpError):
    code = "not_found"


class ConflictError(OpError):
    code = "conflict"


class DeadlineError(OpError):
    code = "timeout"


class StorageFullError(OpError):
    code = "storage_full"


class StartupError(Exception):
    """The server cannot start as configured."""
