"""Gives each error its code, and the HTTP status that the metrics and the log also go by."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException

from opserve._runtime.record import DISCONNECTED
from opserve._runtime.user_code import CodeError
from opserve_client._wire.tensors import LimitError, UnrepresentableError, WireError
from opserve_kernels._api import OpError

_STATUSES = {
    "invalid_argument": 400,
    "unsupported": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "disconnected": DISCONNECTED,
    "incomplete": 502,
    "overloaded": 503,
    "timeout": 504,
    "storage_full": 507,
}


class Refusal(NamedTuple):
    status: int
    code: str
    message: str
    headers: Sequence[tuple[str, str]] = ()


class RefusedError(Exception):
    """Carries a refusal whose status is settled already."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def stalled(seconds: float) -> Refusal:
    return Refusal(408, "timeout", f"the request stalled for {seconds:g} s before its end")


def from_http_exception(error: HTTPException) -> Refusal:
    codes = (code for code, status in _STATUSES.items() if status == error.status_code)
    code = next(codes, "forbidden" if error.status_code < 500 else "overloaded")
    return Refusal(error.status_code, code, str(error.detail), list((error.headers or {}).items()))


def refusal_for(error: Exception) -> Refusal:
    match error:
        case RefusedError():
            return error.refusal
        case OpError():
            return Refusal(_STATUSES[error.code], error.code, str(error))
        case CodeError():
            return Refusal(500, "internal", str(error))
        case UnrepresentableError():
            return Refusal(406, "unsupported", str(error))
        case LimitError():
            return Refusal(413, "too_large", str(error))
        case WireError():
            return Refusal(400, "invalid_argument", str(error))
        case MemoryError():
            return Refusal(413, "too_large", "the server has too little memory for this request")
    return Refusal(500, "internal", f"a bug in opserve ({type(error).__name__}); the server's log has the details")
