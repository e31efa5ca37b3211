"""Answers the HTTP requests that carry tensors, and the downloads."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from opserve._api.bodies.decode import Preferences, decode, in_binary_form
from opserve._api.bodies.encode import Encoded, download_head, encode
from opserve._api.call import HttpCall
from opserve._api.forwarding import forward, forward_body
from opserve._api.receiving import read_body
from opserve._runtime.messages import Download, Reply, Request
from opserve._runtime.record import DECODING
from opserve._server.endpoints import Handler
from opserve._server.exchange import exchange
from opserve._storage.resident import SnapshotLostError
from opserve_client._wire.messages import HEADER_LENGTH
from opserve_kernels._api import Cost, OpError

_log = logging.getLogger("opserve")


async def _forward_decoded(call: HttpCall, request: Request, preferences: Preferences) -> None:
    """Send a request on to the owner. Values that came as JSON go in binary, so that only this worker parses them."""
    header = preferences.header
    assert request.body is not None
    if header is None or all(each.binary_size is not None for each in header.inputs):
        await forward_body(call, [request.body])
        return
    parts, length = await call.context.run(partial(in_binary_form, request, header), Cost(4 * len(request.body)))
    await forward_body(call, parts, {HEADER_LENGTH: str(length)})


async def answer_inference(
    call: HttpCall, find_handler: Callable[[], Handler], model: str | None = None, is_upload: bool = False
) -> Encoded | None:
    """Read, run and encode a request. `find_handler` comes first, so that a wrong name is refused before the body."""
    context = call.context
    owner = call.plane.owner
    if owner is not None and owner.has_tables_of(model):
        await forward(call)
        return None
    handle = None if owner is not None and owner.runs_everything else find_handler()
    body = await read_body(call, is_upload)
    context.record.enter(DECODING)
    request, preferences = await decode(body, call.headers, call.query, context)
    version = call.version or request.model_version
    if handle is None or (owner is not None and owner.is_needed(model, version, request.parameters)):
        await _forward_decoded(call, request, preferences)
        return None
    accept = call.headers.get("accept", "")
    encoder = partial(encode, preferences, accept, call.plane.settings.max_memory_bytes, context)
    return await exchange(request, handle, encoder, context)


async def answer_with_copy(call: HttpCall, reply: Reply) -> Encoded:
    max_bytes = call.endpoints.store.available_bytes(call.context.account)
    return await encode(Preferences(binary=True), call.headers.get("accept", ""), max_bytes, call.context, reply)


async def stream_download(call: HttpCall, begin: Callable[[ExitStack], Awaitable[Download]]) -> None:
    with ExitStack() as stack:
        download = await begin(stack)
        parts, headers, status = download_head(download, call.headers.get("accept", ""))
        size = sum(map(len, parts)) + sum(download.sizes.values())
        await call.start_reply(status, headers, size)
        await call.write(parts)
        call.context.is_committed = True
        try:
            while call.method != "HEAD" and not call.is_lost:
                piece = await download.next_piece()
                if piece is None:
                    break
                await call.write([piece])
                del piece
        except (SnapshotLostError, OpError) as error:
            _log.warning("a download was cut off: %s", error)
