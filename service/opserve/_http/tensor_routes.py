"""The routes of resident tensors. Large ones stream in and out without a second copy."""

import logging
from functools import partial

from fastapi import FastAPI, Request, Response

from opserve._bodies.decode import Preferences
from opserve._bodies.encode import JSON, Encoded, accepted_form, check_json_fits, download_head, encode
from opserve._core.messages import Reply
from opserve._core.tensors import delete_tensor, describe_tensor, put_tensor
from opserve._core.writes import versions_read
from opserve._http.exchange import Exchange
from opserve._http.openapi import INFERENCE
from opserve._http.responses import Sent, json_response, send_encoded
from opserve._http.visit import HttpRequest
from opserve._store.resident import PIECE_BYTES, SnapshotLostError, SnapshotReader
from opserve._store.store import Store
from opserve_kernels._memory import charge_memory

_log = logging.getLogger("opserve")


async def _stream(visit: HttpRequest, head: Encoded, reader: SnapshotReader, exchange: Exchange) -> None:
    with reader:
        visit.start_reply(200, head.headers | {"content-length": str(sum(map(len, head.parts)) + reader.spec.nbytes)})
        await visit.write(head.parts)
        next_piece = partial(next, reader.pieces(), None)
        try:
            while not visit.is_cancelled() and (piece := await exchange.on_worker(next_piece)) is not None:
                await visit.write([piece])
                del piece
        except SnapshotLostError as error:
            _log.warning("a download was cut off: %s", error)


def add_tensor_routes(app: FastAPI, store: Store, exchange: Exchange) -> None:
    @app.get("/v2/tensors", tags=["tensors"])
    async def list_tensors() -> Response:
        return json_response({"tensors": [describe_tensor(*named) for named in store.all().items()]})

    @app.get("/v2/tensors/{name}/metadata", tags=["tensors"])
    async def tensor_metadata(name: str) -> Response:
        return json_response(describe_tensor(name, store.find(name)))

    @app.put("/v2/tensors/{name}", tags=["tensors"], openapi_extra=INFERENCE)
    async def upload_tensor(request: Request, name: str) -> Response:
        (visit := HttpRequest.of(request.scope)).check_may_write()
        store.check_writable(name)
        await exchange.answer(visit, partial(put_tensor, store, name), is_upload=True)
        return Sent()

    @app.delete("/v2/tensors/{name}", tags=["tensors"])
    async def remove_tensor(request: Request, name: str) -> Response:
        (visit := HttpRequest.of(request.scope)).check_may_write()
        await exchange.answer(visit, partial(delete_tensor, store, name))
        return Sent()

    @app.get("/v2/tensors/{name}", tags=["tensors"])
    async def download_tensor(request: Request, name: str) -> Response:
        visit = HttpRequest.of(request.scope)
        accept = visit.headers.get("accept", "")

        def prepare() -> tuple[Encoded, SnapshotReader | None]:
            with store.transaction([name]) as transaction:
                tensor = transaction.read(name)
                reply = Reply(name, "1", {"out": tensor}, versions_read(transaction))
                if accepted_form(accept) != JSON:
                    # However full the store is, its tensors can be fetched.
                    charge_memory(min(tensor.nbytes, PIECE_BYTES, store.budget.limit - store.budget.resident_bytes))
                    return download_head(reply, accept), transaction.open_reader(name)
                check_json_fits(tensor.size, store.available_bytes(visit.account))
                charge_memory(tensor.nbytes)
                reply.outputs["out"] = tensor.copy()  # Writers need not wait for the text.
            return encode(reply, Preferences(), accept, store.available_bytes(visit.account)), None

        encoded, reader = await exchange.run(visit, prepare, try_here=True)
        await (send_encoded(visit, encoded) if reader is None else _stream(visit, encoded, reader, exchange))
        return Sent()
