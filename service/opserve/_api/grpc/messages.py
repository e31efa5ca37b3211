"""Answers one gRPC message, which has come from a caller or by way of another worker."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

from opserve._api.grpc.methods import INFERENCE, METHODS, Handlers, as_message
from opserve._api.grpc.ordering import Place
from opserve._api.grpc.tensors import decode, decoding_cost, encode, encoding_cost, parse, parse_request
from opserve._runtime.context import RequestContext
from opserve._runtime.link import Message
from opserve._runtime.messages import Reply
from opserve._runtime.record import DECODING
from opserve._runtime.timings import server_timing
from opserve._server.exchange import exchange
from opserve._server.plane import DataPlane
from opserve._server.workers.peers import GRPC_PATH, STREAMED_HEADER
from opserve._storage.formats.protocol import message_class
from opserve_client._wire.tensors import Buffer
from opserve_kernels._api import TooLargeError

INFER = "ModelInfer"
MODEL_LABELS = ("model", "")
_MAX_CONTROL_BYTES = 1 << 16


class Source(Protocol):
    """What a message's transport knows of it."""

    plane: DataPlane
    context: RequestContext

    @property
    def headers(self) -> Mapping[str, str]: ...


async def _forward(source: Source, method: str, data: Buffer, is_streamed: bool = False) -> bytes:
    assert source.plane.owner is not None
    headers = {STREAMED_HEADER: "1"} if is_streamed else {}
    if "idempotency-key" in source.headers:
        headers["idempotency-key"] = source.headers["idempotency-key"]
    return await source.plane.owner.fetch(Message("POST", f"{GRPC_PATH}/{method}", [data], headers), source.context)


def check_control_size(data: Buffer) -> None:
    if len(data) > _MAX_CONTROL_BYTES:
        raise TooLargeError(f"the message has {len(data)} bytes; the limit is {_MAX_CONTROL_BYTES}")


async def answer_control(source: Source, method: str, data: Buffer) -> bytes:
    check_control_size(data)
    handler, request_type, reply_type, _ = METHODS[method]
    handlers = Handlers(source.plane, source.context, parse(message_class(request_type), data))
    if handlers.is_for_owner(method):
        return await _forward(source, method, data)
    return as_message(message_class(reply_type), await handler(handlers))


async def answer_inference(
    source: Source, data: Buffer, is_streamed: bool, place: Place | None = None, ids: list[str] | None = None
) -> bytes:
    """Answer a ModelInferRequest. In a stream, it first waits for its `place`. Its id is added to `ids`."""
    plane = source.plane
    context = source.context
    context.account.hold(len(data), "the message")
    message, raw = await parse_request(data, context)
    if ids is not None:
        ids.append(message.id)
    name = message.model_name
    version = message.model_version or None
    if place is not None:
        await place.wait_for_turn(await plane.may_write(name, version, list(message.parameters)), context)
    if plane.owner is not None:
        texts = {key: parameter.string_param for key, parameter in message.parameters.items()}
        if plane.owner.is_needed(name, version, texts):
            return await _forward(source, INFER, data, is_streamed)
    handle = plane.endpoints.model(context, name, version)
    context.record.enter(DECODING)
    request = await context.run(partial(decode, message, raw), decoding_cost(message, raw, len(data)))
    request.idempotency_key = None if is_streamed else source.headers.get("idempotency-key")

    async def encoder(reply: Reply) -> bytes:
        if context.record.wants_timings:  # A stream's message has no headers of its own.
            reply = replace(reply, parameters=reply.parameters | {"server_timing": server_timing(context.record)})
        return await context.run(partial(encode, message.id, is_streamed, reply), encoding_cost(reply))

    return await exchange(request, handle, encoder, context)


async def answer_forwarded(source: Source, method: str, data: Buffer, is_streamed: bool) -> bytes:
    record = source.context.record
    record.method = "GRPC"
    record.path = f"/{INFERENCE}/{'ModelStreamInfer' if is_streamed else method}"
    if method == INFER:
        record.kind, record.name = MODEL_LABELS
        return await answer_inference(source, data, is_streamed)
    record.kind, record.name = METHODS[method].labels
    return await answer_control(source, method, data)
