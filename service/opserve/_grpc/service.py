"""The handlers that gRPC calls. Each is registered as taking a stream, so that its key is checked before it is read."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple

import grpc

from opserve._core.context import RequestContext
from opserve._core.messages import Request
from opserve._dataplane.plane import DataPlane, exchange
from opserve._dataplane.refusals import Refusal
from opserve._errors import RequestCancelledError
from opserve._formats.protocol import message_class, service_named
from opserve._grpc.call import GrpcCall, details_of
from opserve._grpc.intake import Intake, read_message
from opserve._grpc.methods import HEALTH, INFERENCE, METHODS, Handlers, as_message, serving_status
from opserve._grpc.ordering import Order, Place
from opserve._grpc.tensors import decode, encode, parse, parse_request
from opserve_kernels._api import TooLargeError

_MAX_CONTROL_BYTES = 1 << 16
_MAX_PIPELINED = 32  # So many of a stream's requests may be under way, so that they can share a batch.
_WATCH_SECONDS = 0.25
_MODEL = ("model", "")
_SMALL_MESSAGE_BYTES = 1 << 20
_BYTES_PER_STALL = 1 << 24


class _Intakes(NamedTuple):
    """Each kind of call has its own turns, so that neither a probe nor an idle stream waits with the uploads."""

    inference: Intake
    streams: Intake
    control: Intake


async def _read(call: GrpcCall, intake: Intake) -> bytes:
    data = await intake.read(call.rpc)
    if data is None:
        raise RequestCancelledError("the call ended, or was over --max-request-bytes, before its message came")
    return data


async def _control(method: Any, intake: Intake, call: GrpcCall, context: RequestContext) -> bytes:
    call.record.received = len(data := await _read(call, intake))
    if len(data) > _MAX_CONTROL_BYTES:
        raise TooLargeError(f"the message has {len(data)} bytes; the limit is {_MAX_CONTROL_BYTES}")
    request = parse(message_class(method.input_type.full_name), data)
    members = await METHODS[method.name].handler(Handlers(call.plane, context, request))
    return as_message(message_class(method.output_type.full_name), members)


async def _infer(source: Intake | bytes, place: Place | None, call: GrpcCall, context: RequestContext) -> bytes:
    """Answer the call's one message, or a message of a stream that has been read already."""
    is_streamed = isinstance(source, bytes)
    data = source if isinstance(source, bytes) else await _read(call, source)
    call.record.received = len(data)
    context.account.hold(len(data), "the message")
    message, raw = await context.compute(partial(parse_request, data))
    call.message_id = message.id

    def decoded() -> tuple[Request, Any]:
        request = decode(message, raw)
        request.idempotency_key = None if is_streamed else call.headers.get("idempotency-key")
        return request, partial(encode, message.id, is_streamed)

    handle = call.plane.endpoints.model(context, message.model_name, message.model_version or None)
    if place is not None:
        writes = call.plane.endpoints.may_write(message.model_name, message.model_version or None, message.parameters)
        await place.wait_for_turn(writes, context)
    reply: bytes = await exchange(context, decoded, handle)
    return reply


async def _nothing(call: GrpcCall, context: RequestContext) -> bytes:
    return b""


class _Stream:
    """One call of ModelStreamInfer. Its requests run side by side, and are answered in order."""

    def __init__(self, plane: DataPlane, path: str, rpc: Any, intake: Intake) -> None:
        self._intake = intake
        self._new_call, self._plane, self._rpc = partial(GrpcCall, plane, rpc, path), plane, rpc
        self._calls: asyncio.Queue[GrpcCall | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(_MAX_PIPELINED)

    async def _read_requests(self) -> None:
        order = Order()
        may_be_large = True  # Idle streams would use up the turns, so one of small messages takes none.
        while await self._room.acquire():
            data = await (self._intake.read(self._rpc) if may_be_large else read_message(self._rpc))
            if data is None:
                break
            may_be_large = len(data) > _SMALL_MESSAGE_BYTES
            place = order.next_place()
            call = self._new_call(_MODEL, partial(_infer, data, place))
            call.outcome.add_done_callback(place.finish)
            self._calls.put_nowait(call)
            del data, call
        self._calls.put_nowait(None)

    async def _answer(self, call: GrpcCall) -> None:
        try:
            if isinstance(outcome := await call.outcome, Refusal):
                if outcome.code == "overloaded" and self._plane.is_stopping:  # The client should go to another server.
                    await call.abort(outcome)
                failure = {"error_message": details_of(outcome), "infer_response": {"id": call.message_id}}
                outcome = as_message(message_class("inference.ModelStreamInferResponse"), failure)
            # gRPC shows no progress within a message, so a large one gets more time.
            seconds = self._plane.settings.stall_seconds * (1 + len(outcome) / _BYTES_PER_STALL)
            async with asyncio.timeout(seconds):
                await self._rpc.write(outcome)
        finally:
            call.end()

    async def run(self) -> None:
        opening = self._new_call(("other", ""), _nothing)  # A wrong key ends the stream, and not just one request.
        await opening.reply_or_abort()
        opening.end()
        # If this went out with a reply that then stalled, gRPC would refuse to send the stream's status.
        await self._rpc.send_initial_metadata(())
        reading = asyncio.create_task(self._read_requests())
        try:
            while call := await self._calls.get():
                await self._answer(call)
                self._room.release()
                del call
        except TimeoutError:
            self._rpc.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
            self._rpc.set_details("the stream's replies were not read within --stall-seconds")
        finally:
            reading.cancel()
            while not self._calls.empty():
                if unanswered := self._calls.get_nowait():
                    unanswered.end()


async def _watch_health(plane: DataPlane, request: bytes, rpc: Any) -> AsyncIterator[bytes]:
    try:
        service, sent = parse(message_class("grpc.health.v1.HealthCheckRequest"), request).service, None
    except ValueError as error:
        await rpc.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    while True:
        if (status := serving_status(plane, service)) != sent:
            yield as_message(message_class("grpc.health.v1.HealthCheckResponse"), {"status": (sent := status)})
        await asyncio.sleep(_WATCH_SECONDS)


def _handler(plane: DataPlane, method: Any, intakes: _Intakes) -> Any:
    path = f"/{method.containing_service.full_name}/{method.name}"

    async def stream(_: object, rpc: Any) -> None:
        await _Stream(plane, path, rpc, intakes.streams).run()

    async def unary(_: object, rpc: Any) -> bytes:
        return await GrpcCall(plane, rpc, path, labels, work).reply_or_abort()

    if method.name == "Watch":
        return grpc.unary_stream_rpc_method_handler(partial(_watch_health, plane))
    if method.name == "ModelStreamInfer":
        return grpc.stream_stream_rpc_method_handler(stream)
    is_inference = method.name == "ModelInfer"
    labels = _MODEL if is_inference else METHODS[method.name].labels
    work = partial(_infer, intakes.inference, None) if is_inference else partial(_control, method, intakes.control)
    return grpc.stream_unary_rpc_method_handler(unary)


def handlers(plane: DataPlane) -> list[Any]:
    settings = plane.settings
    long_turn, short_turn = settings.stall_seconds / 15, settings.stall_seconds / 60  # By default, 2 s and 0.5 s.
    intakes = _Intakes(Intake(settings, long_turn), Intake(settings, short_turn), Intake(settings, short_turn))
    return [
        grpc.method_handlers_generic_handler(
            name, {method.name: _handler(plane, method, intakes) for method in service_named(name).methods}
        )
        for name in (INFERENCE, HEALTH)
    ]
