"""The errors that the SDK raises."""

import json


class OpserveError(Exception):
    """A call failed. `status` is the reply's HTTP status, or None if there was no reply; `code` names the kind."""

    code = "internal"

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or self.code


class InvalidArgumentError(OpserveError, ValueError):
    """The request breaks a rule."""

    code = "invalid_argument"


class UnsupportedError(OpserveError):
    """The request is valid, but the chosen back end or reply form cannot serve it."""

    code = "unsupported"


class UnauthenticatedError(OpserveError):
    """The server needs a key, and got none or a wrong one."""

    code = "unauthenticated"


class ForbiddenError(OpserveError):
    """The request may not do this, as when a read key writes."""

    code = "forbidden"


class OverloadedError(OpserveError):
    """The server was still full, or stopping, after the last retry."""

    code = "overloaded"


class NotFoundError(OpserveError):
    """What the request names does not exist."""

    code = "not_found"


class ConflictError(OpserveError):
    """A write met another version than it expected, or a read-only tensor."""

    code = "conflict"


class StorageFullError(OpserveError):
    """The server's disk cannot take the write."""

    code = "storage_full"


class TooLargeError(OpserveError):
    """The request or its result is over a limit of the server."""

    code = "too_large"


class DeadlineError(OpserveError, TimeoutError):
    """The call's timeout passed."""

    code = "timeout"


class TransportError(OpserveError, ConnectionError):
    """The server could not be reached, or its reply could not be read."""

    code = "transport"


_BY_CODE = {kind.code: kind for kind in OpserveError.__subclasses__()}


def error_from_reply(status: int, body: bytes) -> OpserveError:
    try:
        reply = json.loads(body)
        message, code = str(reply["error"]), str(reply["code"])
    except (ValueError, KeyError, TypeError):  # Not opserve's own reply, but perhaps a proxy's.
        return TransportError(f"HTTP {status}: {body[:200].decode(errors='replace')}", status)
    return _BY_CODE.get(code, OpserveError)(message, status, code)
