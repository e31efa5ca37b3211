"""The second half of a request that carries tensors, on any transport: it is run, and its reply is encoded."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

from opserve._models.classification import classification_cost, classified
from opserve._runtime.context import LONG_TEXT_BYTES, RequestContext
from opserve._runtime.messages import Reply, Request
from opserve._runtime.record import COMPUTING, ENCODING, IN_TRANSIT
from opserve._server.endpoints import Handler

T = TypeVar("T")


async def _encode_classes(
    encode: Callable[[Reply], Awaitable[T]], counts: Mapping[str, int], context: RequestContext, reply: Reply
) -> T:
    return await encode(await context.run(partial(classified, reply, counts), classification_cost(reply, counts)))


async def exchange(
    request: Request, handle: Handler, encode: Callable[[Reply], Awaitable[T]], context: RequestContext
) -> T:
    record = context.record
    if request.class_counts:
        encode = partial(_encode_classes, encode, request.class_counts, context)
    request.check_encodable = encode
    has_short_text = request.text_bytes <= LONG_TEXT_BYTES
    context.may_use_loop = has_short_text
    record.enter(COMPUTING)
    reply = await handle(request, context)
    context.deadline = None
    context.may_use_loop = has_short_text
    record.enter(ENCODING)
    encoded = await encode(reply)
    record.enter(IN_TRANSIT)
    return encoded
