"""Reads and writes whole messages: a JSON object that describes tensors, followed by their bytes."""

import json
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from opserve_client._wire.json_data import from_json, parse_object, to_json
from opserve_client._wire.tensors import (
    DATATYPES,
    NAMES,
    Array,
    Buffer,
    DType,
    LimitError,
    ReserveMemory,
    WireError,
    checked_shape,
    from_bytes,
    reserve_nothing,
    show,
    to_bytes,
)

HEADER_LENGTH = "inference-header-content-length"
MAX_TENSORS = 4096
_BINARY_ENDING = b'"parameters":{"binary_data_size":%d}}'
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_encode_with_nan = json.JSONEncoder(separators=(",", ":")).encode


class Description(NamedTuple):
    """One entry of `inputs` or `outputs`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    binary_size: int | None
    data: Any


class EncodedMessage(NamedTuple):
    parts: list[Buffer]
    header_length: int | None  # This is None when the message is all JSON.


def parameters_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters")
    if parameters is not None and not isinstance(parameters, dict):
        raise WireError(f"parameters must be an object, not {show(parameters)}")
    return parameters or {}


def named_entries(header: Mapping[str, Any], member: str) -> dict[str, dict[str, Any]]:
    """Return the entries of `inputs` or `outputs` by name, in order."""
    entries = header.get(member)
    if entries is not None and not isinstance(entries, list):
        raise WireError(f"{member} must be a list, not {show(entries)}")
    if entries and len(entries) > MAX_TENSORS:
        raise LimitError(f"there are {len(entries)} {member}; the limit is {MAX_TENSORS}")
    named: dict[str, dict[str, Any]] = {}
    for entry in entries or ():
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise WireError(f"each of {member} must be an object with a name, not {show(entry)}")
        if entry["name"] in named:
            raise WireError(f"two {member} are named {show(entry['name'])}")
        named[entry["name"]] = entry
    return named


def datatype_named(name: object) -> DType:
    dtype = DATATYPES.get(name.upper()) if isinstance(name, str) else None
    if dtype is None:
        raise WireError(f"datatype must be one of {', '.join(DATATYPES)}, not {show(name)}")
    return dtype


def _describe(entry: Mapping[str, Any]) -> Description:
    dtype = datatype_named(entry.get("datatype"))
    shape = checked_shape(entry.get("shape"))
    size = parameters_of(entry).get("binary_data_size")
    data = entry.get("data")
    if size is None and data is None:
        raise WireError("it has neither data nor the parameter binary_data_size")
    if size is not None and (type(size) is not int or size < 0):
        raise WireError(f"binary_data_size must be a number of bytes, not {show(size)}")
    if size is not None and data not in (None, []):
        raise WireError("it has both data and the parameter binary_data_size")
    return Description(entry["name"], dtype, shape, size, data)


def json_part(body: memoryview, header_length: int | None) -> memoryview:
    if header_length is not None and header_length > len(body):
        raise WireError(f"Inference-Header-Content-Length is {header_length}, but the body has only {len(body)} bytes")
    return body[:header_length]


def descriptions(header: Mapping[str, Any], member: str) -> list[Description]:
    found = []
    for name, entry in named_entries(header, member).items():
        try:
            found.append(_describe(entry))
        except WireError as error:
            raise WireError(f"tensor {show(name)}: {error}") from None
    return found


def read_tensors(
    described: Iterable[Description], body: memoryview, at: int, reserve: ReserveMemory = reserve_nothing
) -> dict[str, Array]:
    """Decode the described tensors. Binary ones are views over `body`, and the first starts at offset `at`."""
    tensors = {}
    for name, dtype, shape, size, data in described:
        try:
            if size is None:
                tensors[name] = from_json(data, dtype, shape)
            elif at + size > len(body):
                raise WireError(f"binary_data_size is {size}, but only {len(body) - at} bytes are left in the body")
            else:
                tensors[name] = from_bytes(body[at : at + size], dtype, shape, reserve)
                at += size
        except WireError as error:
            raise WireError(f"tensor {show(name)}: {error}") from None
    if at < len(body):
        raise WireError(f"{len(body) - at} bytes are left over after the last tensor")
    return tensors


def read_message(body: memoryview, header_length: int | None, member: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a message's JSON object, and the tensors that are listed under `member`."""
    text = json_part(body, header_length)
    header = parse_object(text)
    return header, read_tensors(descriptions(header, member), body, len(text))


def _opening(members: Mapping[str, Any], member: str, allow_nan: bool = False) -> bytes:
    """Return a message's JSON up to the bracket that opens its list of tensors."""
    encode = _encode_with_nan if allow_nan else _encode
    unclosed = encode(members)[:-1]
    separator = "," if members else ""
    return f'{unclosed}{separator}"{member}":['.encode()


def _entry(name: str, dtype: DType, shape: tuple[int, ...]) -> bytes:
    """Return the start of a tensor's JSON object. The caller ends it with the data or its size in bytes."""
    return f'{{"name":{_encode(name)},"datatype":"{NAMES[dtype]}","shape":{list(shape)},'.encode()


def write_head(
    members: Mapping[str, Any],
    member: str,
    specs: Mapping[str, tuple[DType, tuple[int, ...]]],
    sizes: Mapping[str, int],
) -> bytes:
    """Return only a message's JSON, for a caller that streams the binary tensors, of these sizes, after it."""
    entries = [_entry(name, dtype, shape) + _BINARY_ENDING % sizes[name] for name, (dtype, shape) in specs.items()]
    return _opening(members, member) + b",".join(entries) + b"]}"


def write_message(
    members: Mapping[str, Any],
    member: str,
    tensors: Mapping[str, Array],
    binary: Container[str],
    *,
    allow_nan: bool = False,
) -> EncodedMessage:
    """Encode a message with canonical `tensors` under `member`. Those named in `binary` follow the JSON, uncopied."""
    text = [_opening(members, member, allow_nan)]
    payloads = []
    for position, (name, tensor) in enumerate(tensors.items()):
        if position > 0:
            text.append(b",")
        text.append(_entry(name, tensor.dtype, tensor.shape))
        if name in binary:
            payload = to_bytes(tensor)
            payloads.append(payload)
            text.append(_BINARY_ENDING % len(payload))
        else:
            text += [b'"data":', *to_json(tensor), b"}"]
    header = b"".join([*text, b"]}"])
    return EncodedMessage([header, *payloads], len(header) if payloads else None)
