"""The server's own refusals. They share `OpError` with those of the kernels, and its `code` names the kind."""

from opserve_kernels._errors import OpError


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
