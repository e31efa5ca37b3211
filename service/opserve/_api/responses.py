"""Replies that hold no tensors: plain JSON, and the form of an error."""

import json
from typing import Any

from opserve._api.bodies.encode import JSON, Encoded
from opserve._server.refusals import Refusal

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def json_reply(content: Any, status: int = 200) -> Encoded:
    # It is ASCII, since file names and callers' text may hold lone surrogates. KServe needs a type without a charset.
    return Encoded([json.dumps(content).encode()], {"content-type": JSON, **_HEADERS.get(status, {})}, status)


def error_reply(refusal: Refusal) -> Encoded:
    return json_reply({"error": refusal.message, "code": refusal.code}, refusal.status)


def openai_error_reply(refusal: Refusal) -> Encoded:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    error = {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}
    return json_reply({"error": error}, refusal.status)
