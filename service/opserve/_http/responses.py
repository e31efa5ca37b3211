"""Replies that hold no tensors: plain JSON, and the form of an error."""

import json
from typing import Any

from opserve._dataplane.refusals import Refusal
from opserve._http.bodies.encode import JSON, Encoded

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def json_reply(content: Any, status: int = 200) -> Encoded:
    # It is ASCII, since file names and callers' text may hold lone surrogates. KServe needs a type without a charset.
    return Encoded([json.dumps(content).encode()], {"content-type": JSON, **_HEADERS.get(status, {})}, status)


def error_reply(refusal: Refusal) -> Encoded:
    return json_reply({"error": refusal.message, "code": refusal.code}, refusal.status)
