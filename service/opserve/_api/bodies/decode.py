"""Reads a request in any body form. The bytes decide which, since stock clients mislabel theirs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from opserve._api.bodies import multipart
from opserve._api.bodies.header import Header, read_header
from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Repeated, Request
from opserve._storage.formats.npy import is_npy, read_npy, reading_cost
from opserve._storage.formats.request_json import check_json_size, parse_request_json
from opserve_client._wire.messages import (
    HEADER_LENGTH,
    EncodedMessage,
    json_part,
    read_tensors,
    write_message,
)
from opserve_client._wire.tensors import BYTES, WireError
from opserve_kernels._api import BOOLEAN, TEXT_COST, Array, Cost, Parameter, charge_memory, show, text_cost

_MAX_FIELD_BYTES = 4096
_BINARY_OUTPUT = Parameter("binary_data_output", BOOLEAN, False, "")
_OTHER_FILES = {
    b"PK\x03\x04": "a .npz or zip file; send one .npy file, or a multipart form of them",
    b"\x1f\x8b": "compressed with gzip; say so with the header Content-Encoding: gzip",
}
# HEIC and other files that start as AVIF does are among these, so that `decode_image` can name the cause.
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0\0\0|\0\0\0.ftyp", re.DOTALL)


@dataclass(slots=True)
class Preferences:
    """What a request says about how to write its reply."""

    npy: bool = False
    binary: bool = False
    binary_by_output: Mapping[str, bool] = field(default_factory=dict)
    id: str | None = None
    header: Header | None = None  # A request in the protocol's form came with this.


def header_length_of(headers: Mapping[str, str]) -> int | None:
    text = headers.get(HEADER_LENGTH)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise WireError(f"Inference-Header-Content-Length must be a number of bytes, not {show(text)}")
    check_json_size(int(text or 0))
    return None if text is None else int(text)


def _as_fields(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    listed: dict[str, list[str]] = {}
    for name, value in pairs:
        listed.setdefault(name, []).append(value)
    if "timeout" in listed:
        raise WireError("timeout is a parameter of the protocol's JSON, in microseconds; it is no query or form field")
    return {name: values[0] if len(values) == 1 else Repeated(values) for name, values in listed.items()}


def query_fields(query: bytes) -> dict[str, Any]:
    try:
        return _as_fields(parse_qsl(query.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeDecodeError:
        raise WireError("the URL's query is not UTF-8") from None


async def _from_protocol(
    body: memoryview, header_length: int | None, context: RequestContext
) -> tuple[Request, Preferences]:
    text = json_part(body, header_length)
    header = await context.run(partial(read_header, text, header_length is None), text_cost(len(text)))
    cost = Cost(len(body) + TEXT_COST * (len(text) + header.text_tensor_bytes))
    tensors = await context.run(partial(read_tensors, header.inputs, body, len(text), charge_memory), cost)
    request = Request(tensors, header.parameters.copy(), outputs=header.outputs, text_bytes=len(text))
    request.class_counts = header.class_counts
    request.model_name = header.model_name
    request.model_version = header.model_version or None
    return request, Preferences(binary_by_output=header.binary_by_output, id=header.id, header=header)


def _as_files(contents: list[memoryview]) -> Array:
    charge_memory(sum(map(len, contents)))
    return np.array([bytes(content) for content in contents], BYTES)


def _from_form(body: memoryview, content_type: str) -> tuple[Request, Preferences]:
    request = Request()
    images = dict[str, list[memoryview]]()
    fields = []
    for name, is_file, content in multipart.parts(body, content_type):
        if name in request.inputs or (name in images and is_npy(content)):
            raise WireError(f"two parts of the form are named {show(name)}")
        if is_npy(content):
            try:
                request.inputs[name] = read_npy(content)
            except WireError as error:
                raise WireError(f"part {show(name)}: {error}") from None
        elif name == "pipeline":
            if name in request.parameters:
                raise WireError("two parts of the form are named 'pipeline'")
            request.parameters[name] = parse_request_json(content)
            request.text_bytes += len(content)
        elif _IMAGE.match(content) or name in images:  # Images with one name make a batch.
            images.setdefault(name, []).append(content)
        elif is_file or len(content) > _MAX_FIELD_BYTES:
            raise WireError(f"part {show(name)} of the form is not a .npy file, nor an image")
        else:
            try:
                fields.append((name, str(content, "utf-8")))
            except UnicodeDecodeError:
                raise WireError(f"part {show(name)} of the form is not UTF-8") from None
    request.parameters |= _as_fields(fields)
    request.inputs |= {name: _as_files(contents) for name, contents in images.items()}
    return request, Preferences(npy=not images)


async def _from_body(
    body: memoryview, headers: Mapping[str, str], context: RequestContext
) -> tuple[Request, Preferences]:
    header_length = header_length_of(headers)
    if header_length:
        return await _from_protocol(body, header_length, context)
    if is_npy(body):
        tensor = await context.run(partial(read_npy, body), reading_cost(body))
        return Request(unnamed=tensor), Preferences(npy=True)
    if not body:
        return Request(), Preferences()
    if header_length == 0:
        return Request(raw=body), Preferences(binary=True)
    content_type = headers.get("content-type", "")
    if bytes(body[:2]) == b"--" or content_type.lower().startswith("multipart/"):
        return await context.run(partial(_from_form, body, content_type), text_cost(len(body)))
    if _IMAGE.match(body):
        files = await context.run(partial(_as_files, [body]), Cost(len(body)))
        return Request(unnamed=files), Preferences()
    for magic, advice in _OTHER_FILES.items():
        if body[: len(magic)] == magic:
            raise WireError(f"the body is {advice}")
    if b"NUMPY" in bytes(body[:12]):
        raise WireError("the body is a .npy file that was altered as text; with curl, use --data-binary")
    return await _from_protocol(body, None, context)


async def decode(
    body: memoryview, headers: Mapping[str, str], query: bytes, context: RequestContext
) -> tuple[Request, Preferences]:
    """Decode a body that has been inflated. `headers` has lower-case names."""
    request, preferences = await _from_body(body, headers, context)
    if query:
        fields = query_fields(query)
        for name in fields.keys() & request.parameters.keys():
            raise WireError(f"{show(name)} is given both in the query and in the body")
        request.parameters |= fields
        request.query_names = frozenset(fields)
        request.text_bytes += len(query)
    binary = request.parameters.get(_BINARY_OUTPUT.name)
    if binary is not None:
        preferences.binary = _BINARY_OUTPUT.read(binary)
    request.idempotency_key = headers.get("idempotency-key")
    request.body = body
    return request, preferences


def in_binary_form(request: Request, header: Header) -> EncodedMessage:
    """Write a decoded request of the protocol again, with binary tensors, for a server that is to parse no values."""
    outputs = []
    for name in header.outputs:
        parameters = {"binary_data": header.binary_by_output.get(name), "classification": header.class_counts.get(name)}
        outputs.append({"name": name, "parameters": parameters})
    members = {
        "id": header.id,
        "model_name": header.model_name,
        "model_version": header.model_version,
        "parameters": header.parameters,
        "outputs": outputs,
    }
    return write_message(members, "inputs", request.inputs, request.inputs, allow_nan=True)
