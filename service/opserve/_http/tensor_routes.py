"""The routes of resident tensors. Large ones stream in and out without a second copy."""

import asyncio
import logging
import time
from functools import partial
from itertools import chain

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from opserve._bodies.alignment import with_tensor_aligned
from opserve._bodies.compression import inflated
from opserve._bodies.decode import Preferences, decode
from opserve._bodies.encode import JSON, Encoded, accepted_form, check_json_fits, download_head, encode
from opserve._core.messages import Reply
from opserve._core.tensors import delete_tensor, describe_tensor, put_tensor
from opserve._core.writes import versions_read
from opserve._http.exchange import Exchange
from opserve._http.openapi import INFERENCE
from opserve._http.receiving import headers_of, read_body
from opserve._http.responses import TensorResponse, json_response, raw_headers
from opserve._store.budget import Lease
from opserve._store.resident import CutOffError, View
from opserve._store.store import Store

_log = logging.getLogger("opserve")


class Download(Response):
    def __init__(self, head: Encoded, view: View, exchange: Exchange) -> None:
        self._head, self._view, self._exchange = head, view, exchange
        self.status_code, self.background = 200, None
        self.raw_headers = raw_headers(head.headers, sum(map(len, head.parts)) + view.spec.nbytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        pieces = chain(self._head.parts, self._view.pieces())
        gone = asyncio.create_task(wait_for_disconnect())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while not gone.done() and (piece := await self._exchange.run(partial(next, pieces, None))) is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        except CutOffError:  # Returning closes the connection, so the client sees a short body and not a torn one.
            _log.warning("a download was cut off: what was written meanwhile outgrew --max-memory-bytes")
        finally:
            gone.cancel()
            self._view.close()


def add_tensor_routes(app: FastAPI, store: Store, exchange: Exchange) -> None:
    @app.get("/v2/tensors", tags=["tensors"])
    async def list_tensors() -> Response:
        return json_response({"tensors": [describe_tensor(*named) for named in store.all().items()]})

    @app.get("/v2/tensors/{name}/metadata", tags=["tensors"])
    async def tensor_metadata(name: str) -> Response:
        return json_response(describe_tensor(name, store.find(name)))

    @app.put("/v2/tensors/{name}", tags=["tensors"], openapi_extra=INFERENCE)
    async def upload_tensor(request: Request, name: str) -> Response:
        store.check_writable(name)
        headers, received_at = headers_of(request.scope), time.monotonic()
        with Lease(store.budget) as lease:
            body = await read_body(
                request.scope, request.receive, headers, partial(lease.resize, what="the upload"), kept=True
            )

            def work() -> Encoded:
                sent = len(body)
                plain = inflated(
                    body, headers.get("content-encoding", ""), lambda n: lease.resize(sent + n, "the upload")
                )
                plain = with_tensor_aligned(plain, headers)
                decoded, preferences = decode(plain, headers, request.scope["query_string"])
                decoded.received_at = received_at
                return encode(put_tensor(store, name, decoded, plain, lease), preferences, "", 0)

            return TensorResponse(await exchange.run(work))

    @app.delete("/v2/tensors/{name}", tags=["tensors"])
    async def remove_tensor(request: Request, name: str) -> Response:
        return await exchange.answer(request.scope, request.receive, partial(delete_tensor, store, name))

    @app.get("/v2/tensors/{name}", tags=["tensors"])
    async def download_tensor(request: Request, name: str) -> Response:
        accept = request.headers.get("accept", "")

        def respond() -> Response:
            with store.access([name]) as access:
                reply = Reply(name, "1", {"out": access.read(name)}, versions_read(access))
                if accepted_form(accept) != JSON:
                    return Download(download_head(reply, accept), access.view(name), exchange)
                check_json_fits(reply.outputs["out"].size, store.room)
                reply.outputs["out"] = reply.outputs["out"].copy()  # Writers need not wait for the text.
            return TensorResponse(encode(reply, Preferences(), accept, store.room))

        return await exchange.run(respond, try_here=True)
