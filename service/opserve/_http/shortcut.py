"""Takes the requests that compute past FastAPI's routing and middleware, which cost more than a small op."""

import logging
import re
from collections.abc import Callable
from functools import partial

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from opserve._core.messages import Reply, Request
from opserve._core.service import Service
from opserve._http.exchange import Exchange
from opserve._http.responses import refusal
from opserve_kernels._catalogue import FORMS

_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_log = logging.getLogger("opserve")


class Shortcut:
    """Anything that it does not know goes to `app`, which has the same routes."""

    def __init__(self, app: ASGIApp, service: Service, exchange: Exchange) -> None:
        self._app, self._service, self._exchange = app, service, exchange
        self._handlers: dict[str, Callable[[Request], Reply]] = {
            "/v2/pipeline": service.pipelines.run_sent,
            **{f"/v2/ops/{name}": partial(service.run_op, form) for name, form in FORMS.items()},
        }

    def _handler(self, path: str) -> Callable[[Request], Reply] | None:
        if (handler := self._handlers.get(path)) or not (match := _INFER.fullmatch(path)):
            return handler
        self._service.check_served(match[1], match[2])
        return partial(self._service.infer, match[1], match[2])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None = None
        if scope["type"] == "http" and scope["method"] == "POST":
            try:
                if handler := self._handler(scope["path"]):
                    response = await self._exchange.answer(scope, receive, handler)
            except Exception as error:
                response = refusal(scope, error)
                if response.status_code == 500:
                    _log.exception("a request failed")
        await (response or self._app)(scope, receive, send)
