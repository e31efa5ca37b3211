"""Responses: tensors sent without a copy, plain JSON, and the error form."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from opserve._bodies.encode import JSON, Encoded
from opserve._http.connection import CORK
from opserve_client._wire.tensors import UnrepresentableError, WireError
from opserve_kernels._errors import OpError, show

_STATUSES = {
    "invalid_argument": 400,
    "unsupported": 400,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "timeout": 504,
    "storage_full": 507,
}
_JOINED_BYTES = 1 << 16  # A smaller body is sent in one write.


def raw_headers(headers: Mapping[str, str], size: int) -> list[tuple[bytes, bytes]]:
    return [*((name.encode(), value.encode()) for name, value in headers.items()), (b"content-length", b"%d" % size)]


class TensorResponse(Response):
    def __init__(self, encoded: Encoded) -> None:
        size = sum(map(len, encoded.parts))
        self._parts = [b"".join(encoded.parts)] if size <= _JOINED_BYTES else encoded.parts
        self.status_code, self.background = 200, None
        self.raw_headers = raw_headers(encoded.headers, size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cork = scope[CORK]() if CORK in scope else None
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for count, part in enumerate(self._parts, 1):
            await send({"type": "http.response.body", "body": part, "more_body": count < len(self._parts)})
        if cork:
            cork.flush()


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII, since file names and callers' text may hold lone surrogates. KServe needs the type without a charset.
    return Response(json.dumps(content), status, headers, JSON)


def error_response(status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response({"error": message, "code": code}, status, headers)


def refusal(scope: Scope, error: Exception) -> Response:
    match error:
        case OpError():
            return error_response(_STATUSES[error.code], error.code, str(error))
        case UnrepresentableError():
            return error_response(406, "unsupported", str(error))
        case WireError():
            return error_response(400, "invalid_argument", str(error))
        case MemoryError():
            return error_response(413, "too_large", "the server has too little memory for this request")
        case ClientDisconnect():
            return error_response(400, "invalid_argument", "the connection closed before the body ended")
        case HTTPException(status_code=404):
            return error_response(404, "not_found", f"there is no route {show(scope['path'])}")
        case HTTPException(status_code=405):
            message = f"{show(scope['path'])} does not take {scope['method']}"
            return error_response(405, "invalid_argument", message, error.headers)
    return error_response(
        500, "internal", f"a bug in opserve ({type(error).__name__}); the server's log has the details"
    )


def install_error_form(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return refusal(request.scope, error)

    for kind in (OpError, WireError, MemoryError, ClientDisconnect, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
