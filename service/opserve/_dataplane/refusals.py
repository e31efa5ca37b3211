"""Gives each error its code, and the HTTP status that the metrics and the log also go by."""

from typing import NamedTuple

from opserve._errors import MethodError
from opserve._observe.record import DISCONNECTED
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


def refusal_for(error: Exception) -> Refusal:
    match error:
        case OpError():
            return Refusal(405 if isinstance(error, MethodError) else _STATUSES[error.code], error.code, str(error))
        case UnrepresentableError():
            return Refusal(406, "unsupported", str(error))
        case LimitError():
            return Refusal(413, "too_large", str(error))
        case WireError():
            return Refusal(400, "invalid_argument", str(error))
        case MemoryError():
            return Refusal(413, "too_large", "the server has too little memory for this request")
    return Refusal(500, "internal", f"a bug in opserve ({type(error).__name__}); the server's log has the details")
