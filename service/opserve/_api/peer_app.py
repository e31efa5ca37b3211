"""The app on a worker's private port, through which the other workers reach it."""

import hmac

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from opserve._api.bodies.encode import Encoded
from opserve._api.call import GRANT
from opserve._api.receiving import read_body
from opserve._api.responses import error_reply, json_reply
from opserve._api.route import Call, new_router, refuse_unmatched, traits
from opserve._api.routes import ROUTES
from opserve._server.plane import DataPlane
from opserve._server.refusals import RefusedError, refusal_for
from opserve._server.workers.peers import ACTION_PATH, GRPC_PATH, KEY_HEADER, STREAMED_HEADER, Grant
from opserve_kernels._api import OpError

_router = new_router("workers")


@_router.post(GRPC_PATH + "/{method}", response_model=None)
@traits()
async def _answer_grpc(call: Call, method: str) -> Encoded:
    """Answer a message that another worker was sent over gRPC."""
    from opserve._api.grpc.messages import answer_forwarded  # Only a server with gRPC needs its modules.

    is_streamed = STREAMED_HEADER in call.headers
    reply = await answer_forwarded(call, method, await read_body(call), is_streamed)
    return Encoded([reply], {})


class PeerApp(FastAPI):
    def __init__(self, plane: DataPlane, key: str) -> None:
        super().__init__(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
        self.plane = plane
        self._key = key.encode()
        self.router.routes.extend([*ROUTES, *_router.routes])
        self.router.add_route(ACTION_PATH + "/{action}", self._act, ["POST"])
        self.router.default = refuse_unmatched

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if not hmac.compare_digest(headers.get(KEY_HEADER.encode(), b""), self._key):
            await Response(status_code=401, headers={"connection": "close"})(scope, receive, send)
            return
        scope[GRANT] = Grant.from_headers(headers)
        await super().__call__(scope, receive, send)

    async def _act(self, request: Request) -> Response:
        assert self.plane.workers is not None
        action = self.plane.workers.actions[request.path_params["action"]]
        try:
            reply = json_reply(await action(**await request.json()))
        except (OpError, RefusedError) as error:
            reply = error_reply(refusal_for(error))
        return Response(reply.parts[0], reply.status)
