"""Responses: tensors sent without a copy, plain JSON, and the error form."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from opserve._bodies.encode import JSON, Encoded
from opserve._http.visit import HttpRequest
from opserve._observe.record import DISCONNECTED
from opserve_client._wire.tensors import LimitError, UnrepresentableError, WireError
from opserve_kernels._errors import OpError, show

_STATUSES = {
    "invalid_argument": 400,
    "unsupported": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "disconnected": DISCONNECTED,
    "overloaded": 503,
    "timeout": 504,
    "storage_full": 507,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


async def send_encoded(visit: HttpRequest, encoded: Encoded) -> None:
    size = sum(map(len, encoded.parts))
    visit.account.shrink_to(size)  # A slow reader keeps nothing else alive.
    visit.start_reply(200, encoded.headers | {"content-length": str(size)})
    await visit.write(encoded.parts)


class Sent(Response):
    """What a route returns when it has written its reply itself."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII, since file names and callers' text may hold lone surrogates. KServe needs the type without a charset.
    return Response(json.dumps(content), status, headers or _HEADERS.get(status), JSON)


def _explained(scope: Scope, error: Exception) -> tuple[int, str, str]:
    match error:
        case OpError():
            return _STATUSES[error.code], error.code, str(error)
        case UnrepresentableError():
            return 406, "unsupported", str(error)
        case LimitError():
            return 413, "too_large", str(error)
        case WireError():
            return 400, "invalid_argument", str(error)
        case MemoryError():
            return 413, "too_large", "the server has too little memory for this request"
        case HTTPException(status_code=404):
            return 404, "not_found", f"there is no route {show(scope['path'])}"
        case HTTPException(status_code=405):
            return 405, "invalid_argument", f"{show(scope['path'])} does not take {scope['method']}"
    return 500, "internal", f"a bug in opserve ({type(error).__name__}); the server's log has the details"


def refusal(visit: HttpRequest, error: Exception) -> Response:
    status, visit.record.code, visit.record.error = _explained(visit.scope, error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response({"error": visit.record.error, "code": visit.record.code}, status, headers)
