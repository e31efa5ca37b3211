"""Presents an HTTP request to the data plane."""

from collections.abc import Mapping

from opserve._core.context import RequestContext
from opserve._dataplane.plane import DataPlane
from opserve._dataplane.refusals import Refusal
from opserve._errors import MethodError, NotFoundError, OverloadedError
from opserve._http import v1
from opserve._http.connections import Connections
from opserve._http.handlers import Handlers
from opserve._http.request import HttpRequest
from opserve._http.responses import error_reply
from opserve._http.routes import find_route, methods_of
from opserve._http.unread import check_headers, check_no_query, check_path
from opserve_kernels._api import show


class HttpCall:
    def __init__(self, plane: DataPlane, connections: Connections, request: HttpRequest) -> None:
        self._plane, self._connections, self._request = plane, connections, request
        self.headers: Mapping[str, str] = request.headers
        self.record, self.needs_key = request.record, True
        self._found = find_route(request.method, request.path)
        if self._found is not None:
            (self.record.kind, self.record.name), self.needs_key = self._found[0].labels, self._found[0].needs_key
        self._has_place = connections.has_place(request.connection)
        if plane.is_stopping or not self._has_place:
            request.keep_alive = False

    async def answer(self, context: RequestContext) -> None:
        request = self._request
        if not self._has_place and self.record.kind != "probe":
            raise OverloadedError(f"the server has its {self._connections.limit} connections; see --max-connections")
        check_path(request.encoded_path)
        if self._found is None:
            if methods_of(request.path):
                raise MethodError(f"{show(request.path)} does not take {request.method}")
            raise NotFoundError(f"there is no route {show(request.path)}")
        (route, parameters), request.on_lost = self._found, context.cancel
        if self.record.kind != "probe":
            check_headers(request.method, request.headers)
        if not route.reads_query:
            check_no_query(request.path, request.query)
        if (reply := await route.handler(Handlers(self._plane, request, context), *parameters)) is not None:
            context.account.shrink_to(size := sum(map(len, reply.parts)))  # A slow reader keeps nothing else alive.
            request.start_reply(reply.status, reply.headers, size)
            await request.write(reply.parts)

    async def refuse(self, refusal: Refusal) -> None:
        if not self._request.has_replied:
            is_v1 = self._found is not None and self._request.path.startswith("/v1/")
            parts, headers, status = (v1.error_reply if is_v1 else error_reply)(refusal)
            allowed = {"allow": ", ".join(methods_of(self._request.path))} if status == 405 else {}
            self._request.start_reply(status, headers | allowed, sum(map(len, parts)))
            await self._request.write(parts)
