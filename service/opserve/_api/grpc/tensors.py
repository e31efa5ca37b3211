"""Reads a ModelInferRequest, and writes its response."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opserve._api.grpc.wire import MALFORMED, field, split_off
from opserve._models.classification import class_counts
from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Reply, Request
from opserve._runtime.unknown_fields import check_tensor_parameters
from opserve._storage.formats.protocol import message_class
from opserve_client._wire.messages import MAX_TENSORS, datatype_named
from opserve_client._wire.tensors import (
    BYTES,
    NAMES,
    Buffer,
    LimitError,
    WireError,
    checked_shape,
    from_bytes,
    to_bytes,
)
from opserve_kernels._api import TEXT_COST, Array, Cost, DType, charge_memory, show, text_cost

MAX_MESSAGE_BYTES = 2**31 - 1
_RAW_INPUTS = 7
_RAW_OUTPUTS = 6
_STREAMED_RESPONSE = 2
_PARSED_COST = 32  # A byte of a message, apart from raw tensors, may take this much memory once it is parsed.
_PIECE = 1 << 16
_CONTENTS = {
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
    **{f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)},
}
_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")


def parse(kind: Any, data: Buffer) -> Any:
    charge_memory(_PARSED_COST * len(data))
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise WireError(MALFORMED) from None


def _parse_joined(fields: list[memoryview]) -> Any:
    return parse(_Request, b"".join(fields))


async def parse_request(data: Buffer, context: RequestContext) -> tuple[Any, list[memoryview]]:
    """Return the message, and its raw tensors."""
    others, raw = split_off(data, _RAW_INPUTS)
    return await context.run(partial(_parse_joined, others), text_cost(sum(map(len, others)))), raw


def _values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, parameter in parameters.items() for _, value in parameter.ListFields()}


def _from_contents(contents: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    name = _CONTENTS.get(NAMES[dtype])
    if name is None:
        raise WireError(f"{NAMES[dtype]} travels only in raw_input_contents")
    values = getattr(contents, name)
    count = math.prod(shape)
    if len(values) != count or any(each.name != name for each, _ in contents.ListFields()):
        raise WireError(f"{NAMES[dtype]} {list(shape)} takes {count} values in {name} alone, which has {len(values)}")
    tensor = np.empty(count, dtype)
    try:
        for at in range(0, count, _PIECE):  # Each piece holds the GIL.
            tensor[at : at + _PIECE] = np.fromiter(values[at : at + _PIECE], dtype)
    except OverflowError:
        raise WireError(f"a value does not fit {NAMES[dtype]}") from None
    return tensor.reshape(shape)


def _tensor(entry: Any, raw: memoryview | None) -> Array:
    dtype = datatype_named(entry.datatype)
    shape = checked_shape(list(entry.shape))
    if raw is None:
        return _from_contents(entry.contents, dtype, shape)
    if entry.HasField("contents") and entry.contents.ListFields():
        raise WireError("it has both contents and raw_input_contents")
    return from_bytes(raw, dtype, shape, charge_memory)


def decoding_cost(message: Any, raw: list[memoryview], message_bytes: int) -> Cost:
    raw_bytes = sum(map(len, raw))
    has_text = any(entry.datatype.upper() == "BYTES" for entry in message.inputs[:MAX_TENSORS])
    # Values that are not raw become Python objects on the way.
    return Cost(raw_bytes * (TEXT_COST if has_text else 1) + 8 * TEXT_COST * (message_bytes - raw_bytes))


def encoding_cost(reply: Reply) -> Cost:
    return Cost(sum(2 * each.nbytes * (TEXT_COST if each.dtype == BYTES else 1) for each in reply.outputs.values()))


def decode(message: Any, raw: list[memoryview]) -> Request:
    if max(len(message.inputs), len(message.outputs)) > MAX_TENSORS:
        raise LimitError(f"there are more inputs or outputs than the limit of {MAX_TENSORS}")
    if raw and len(raw) != len(message.inputs):
        raise WireError(f"there are {len(message.inputs)} inputs, but {len(raw)} raw_input_contents")
    request = Request(parameters=_values(message.parameters))
    for at, entry in enumerate(message.inputs):
        check_tensor_parameters("input", entry.name, _values(entry.parameters))
        if entry.name in request.inputs:
            raise WireError(f"two inputs are named {show(entry.name)}")
        try:
            request.inputs[entry.name] = _tensor(entry, raw[at] if raw else None)
        except WireError as error:
            raise WireError(f"tensor {show(entry.name)}: {error}") from None
    outputs = {entry.name: _values(entry.parameters) for entry in message.outputs}
    request.outputs = tuple(outputs)
    request.class_counts = class_counts(outputs)
    request.text_bytes = sum(len(value) for value in request.parameters.values() if type(value) is str)
    return request


def encode(request_id: str, is_streamed: bool, reply: Reply) -> bytes:
    """Write a response. Its tensors are always raw, since tritonclient reads no others."""
    message = _Response(model_name=reply.model_name, model_version=reply.model_version, id=request_id)
    for name, value in reply.parameters.items():
        setattr(message.parameters[name], "string_param" if isinstance(value, str) else "int64_param", value)
    if is_streamed:
        message.parameters["triton_final_response"].bool_param = True
    raw: list[Buffer] = []
    for name, tensor in reply.outputs.items():
        message.outputs.add(name=name, datatype=NAMES[tensor.dtype], shape=tensor.shape)
        raw += field(_RAW_OUTPUTS, [to_bytes(tensor)])
    parts = [message.SerializeToString(), *raw]
    parts = field(_STREAMED_RESPONSE, parts) if is_streamed else parts
    size = sum(map(len, parts))
    if size > MAX_MESSAGE_BYTES:
        raise LimitError(f"the reply has {size} bytes, and gRPC takes at most {MAX_MESSAGE_BYTES}; use HTTP")
    charge_memory(2 * size)  # gRPC's core copies it once more.
    return b"".join(parts)
