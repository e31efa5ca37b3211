"""The handlers that gRPC calls. Each is registered as taking a stream, so that its key is checked before it is read."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple

import grpc

from opserve._api.grpc.call import GrpcCall, details_of
from opserve._api.grpc.intake import Intake, read_message
from opserve._api.grpc.messages import INFER, MODEL_LABELS, answer_control, answer_inference, check_control_size
from opserve._api.grpc.methods import HEALTH, INFERENCE, METHODS, as_message, serving_status
from opserve._api.grpc.ordering import Order, Place
from opserve._api.grpc.reflection import METHOD, OLD_REFLECTION, REFLECTION, reflect
from opserve._api.grpc.tensors import parse
from opserve._runtime.errors import RequestCancelledError
from opserve._server.plane import DataPlane
from opserve._server.refusals import Refusal
from opserve._storage.formats.protocol import message_class, service_named

_MAX_PIPELINED = 32  # So many of a stream's requests may be under way, so that they can share a batch.
_WATCH_SECONDS = 0.25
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


async def _control(method: str, intake: Intake, call: GrpcCall) -> bytes:
    data = await _read(call, intake)
    call.record.received = len(data)
    return await answer_control(call, method, data)


async def _infer(intake: Intake, call: GrpcCall) -> bytes:
    data = await _read(call, intake)
    call.record.received = len(data)
    return await answer_inference(call, data, is_streamed=False)


async def _infer_in_stream(data: bytes, place: Place, call: GrpcCall) -> bytes:
    call.record.received = len(data)
    return await answer_inference(call, data, True, place, call.message_ids)


async def _nothing(call: GrpcCall) -> bytes:
    return b""


class _Stream:
    """One call of ModelStreamInfer. Its requests run side by side, and are answered in order."""

    def __init__(self, plane: DataPlane, path: str, rpc: Any, intake: Intake) -> None:
        self._intake = intake
        self._new_call = partial(GrpcCall, plane, rpc, path)
        self._plane = plane
        self._rpc = rpc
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
            call = self._new_call(MODEL_LABELS, partial(_infer_in_stream, data, place))
            call.outcome.add_done_callback(place.finish)
            self._calls.put_nowait(call)
            del data, call
        self._calls.put_nowait(None)

    async def _answer(self, call: GrpcCall) -> None:
        try:
            outcome = await call.outcome
            if isinstance(outcome, Refusal):
                if outcome.code == "overloaded" and self._plane.is_stopping:  # The client should go to another server.
                    await call.abort(outcome)
                failure = {"error_message": details_of(outcome), "infer_response": {"id": "".join(call.message_ids)}}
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
                unanswered = self._calls.get_nowait()
                if unanswered:
                    unanswered.end()


async def _watch_health(plane: DataPlane, request: bytes, rpc: Any) -> AsyncIterator[bytes]:
    try:
        service = parse(message_class("grpc.health.v1.HealthCheckRequest"), request).service
        sent = None
    except ValueError as error:
        await rpc.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    while True:
        status = serving_status(plane, service)
        if status != sent:
            sent = status
            yield as_message(message_class("grpc.health.v1.HealthCheckResponse"), {"status": status})
        await asyncio.sleep(_WATCH_SECONDS)


async def _reflect_once(data: bytes, call: GrpcCall) -> bytes:
    check_control_size(data)
    return reflect(data)


async def _reflect(plane: DataPlane, intake: Intake, _: object, rpc: Any) -> None:
    new_call = partial(GrpcCall, plane, rpc, f"/{REFLECTION}/{METHOD}", ("other", ""))
    call = new_call(_nothing)  # The key is checked before anything is read.
    await call.reply_or_abort()
    call.end()
    while (data := await intake.read(rpc)) is not None:
        call = new_call(partial(_reflect_once, data))
        try:
            outcome = await call.outcome
            if isinstance(outcome, Refusal):
                await call.abort(outcome)
            await rpc.write(outcome)
        finally:
            call.end()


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
    is_inference = method.name == INFER
    labels = MODEL_LABELS if is_inference else METHODS[method.name].labels
    work = partial(_infer, intakes.inference) if is_inference else partial(_control, method.name, intakes.control)
    return grpc.stream_unary_rpc_method_handler(unary)


def handlers(plane: DataPlane) -> list[Any]:
    settings = plane.settings
    # By default, 2 s and 0.5 s.
    long_turn = settings.stall_seconds / 15
    short_turn = settings.stall_seconds / 60
    intakes = _Intakes(Intake(settings, long_turn), Intake(settings, short_turn), Intake(settings, short_turn))
    services = {
        name: {method.name: _handler(plane, method, intakes) for method in service_named(name).methods}
        for name in (INFERENCE, HEALTH)
    }
    reflection = {METHOD: grpc.stream_stream_rpc_method_handler(partial(_reflect, plane, intakes.streams))}
    services |= dict.fromkeys([REFLECTION, OLD_REFLECTION], reflection)
    return [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
