"""Reads a request in any body form. The bytes decide which, since stock clients mislabel theirs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from opserve._bodies import multipart
from opserve._bodies.npy import is_npy, read_npy
from opserve._bodies.request_json import check_json_size, parse_request_json
from opserve._core.messages import Request
from opserve_client._wire.messages import (
    HEADER_LENGTH,
    Description,
    descriptions,
    json_part,
    named_entries,
    parameters_of,
    read_tensors,
)
from opserve_client._wire.tensors import BYTES, WireError
from opserve_kernels._blocking import TEXT_COST, may_block, may_scan
from opserve_kernels._catalogue.parameters import BOOLEAN, Parameter
from opserve_kernels._errors import UnsupportedError, show, suggest
from opserve_kernels._memory import charge_memory

_SHORT_HEADER_BYTES = 1 << 13
_MAX_FIELD_BYTES = 4096
_MEMBERS = ("id", "inputs", "outputs", "parameters", "model_name", "model_version", "pipeline")
_UNOFFERED = ("classification", "shared_memory_region")
_BINARY_OUTPUT = Parameter("binary_data_output", BOOLEAN, False, "")
_BINARY_DATA = Parameter("binary_data", BOOLEAN, False, "")
_OTHER_FILES = {
    b"PK\x03\x04": "a .npz or zip file; send one .npy file, or a multipart form of them",
    b"\x1f\x8b": "compressed with gzip; say so with the header Content-Encoding: gzip",
}


class Preferences(NamedTuple):
    """What a request's body says about how to write its reply."""

    npy: bool = False
    binary: bool = False
    binary_by_output: Mapping[str, bool] = {}
    id: str | None = None


def header_length_of(headers: Mapping[str, str]) -> int | None:
    text = headers.get(HEADER_LENGTH)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20):
        raise WireError(f"Inference-Header-Content-Length must be a number of bytes, not {show(text)}")
    check_json_size(int(text or 0))
    return None if text is None else int(text)


def _add_field(fields: dict[str, Any], name: str, value: str) -> None:
    if name == "timeout":
        raise WireError("timeout is a parameter of the protocol's JSON, in microseconds; it is no query or form field")
    fields[name] = f"{fields[name]},{value}" if name in fields else value  # dims=0&dims=2 is a list


def query_fields(query: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        _add_field(fields, name, value)
    return fields


def _refuse_extensions(parameters: Mapping[str, Any]) -> None:
    for name in _UNOFFERED:
        if parameters.get(name):
            raise UnsupportedError(f"this server does not offer the protocol's {name} parameter")


class _Header(NamedTuple):
    inputs: list[Description]
    parameters: dict[str, Any]
    outputs: tuple[str, ...]
    preferences: Preferences


def _read_header(text: bytes | memoryview) -> _Header:
    header = parse_request_json(text)
    for member in header:
        if member not in _MEMBERS:
            raise WireError(
                f"a request has no member {show(member)}; tensors go under inputs, and other arguments under parameters"
                + suggest(member, _MEMBERS)
            )
    if not isinstance(header.get("id"), str | None):
        raise WireError(f"id must be a string, not {show(header['id'])}")
    outputs, binary_by_output = named_entries(header, "outputs"), {}
    for name, entry in outputs.items():
        _refuse_extensions(parameters := parameters_of(entry))
        if parameters.get("binary_data") is not None:
            binary_by_output[name] = _BINARY_DATA.read(parameters["binary_data"])
    parameters = parameters_of(header) | ({"pipeline": header["pipeline"]} if "pipeline" in header else {})
    preferences = _with_binary_output(Preferences(binary_by_output=binary_by_output, id=header.get("id")), parameters)
    return _Header(descriptions(header, "inputs"), parameters, tuple(outputs), preferences)


# A client in a loop sends the same JSON each time, before different bytes. Nothing changes what this returns.
_read_short_header = lru_cache(maxsize=256)(_read_header)


def _with_binary_output(preferences: Preferences, parameters: Mapping[str, Any]) -> Preferences:
    binary = parameters.get(_BINARY_OUTPUT.name)
    return preferences if binary is None else preferences._replace(binary=_BINARY_OUTPUT.read(binary))


def _from_protocol(body: memoryview, header_length: int | None) -> tuple[Request, Preferences]:
    text = json_part(body, header_length)
    may_scan(len(text) * TEXT_COST)
    brief = bytes(text) if len(text) <= _SHORT_HEADER_BYTES else None
    inputs, parameters, outputs, preferences = _read_header(text) if brief is None else _read_short_header(brief)
    if len(body) > _SHORT_HEADER_BYTES and any(each.dtype == BYTES for each in inputs):
        may_block()
    tensors = read_tensors(inputs, body, len(text), charge_memory)
    request = Request(tensors, parameters.copy(), outputs=outputs, is_brief=brief is not None, whole_json=brief)
    return request, preferences


def _from_form(body: memoryview, content_type: str) -> Request:
    may_scan(len(body) * TEXT_COST)
    request = Request()
    for name, is_file, content in multipart.parts(body, content_type):
        if name in request.inputs:
            raise WireError(f"two parts of the form are named {show(name)}")
        if is_npy(content):
            try:
                request.inputs[name] = read_npy(content)
            except WireError as error:
                raise WireError(f"part {show(name)}: {error}") from None
        elif name == "pipeline":
            request.parameters[name] = parse_request_json(content)
        elif is_file or len(content) > _MAX_FIELD_BYTES:
            raise WireError(f"part {show(name)} of the form is not a .npy file")
        else:
            _add_field(request.parameters, name, str(content, "utf-8", "replace"))
    return request


def _from_body(body: memoryview, headers: Mapping[str, str]) -> tuple[Request, Preferences]:
    may_scan(len(body))
    header_length = header_length_of(headers)
    if header_length:
        return _from_protocol(body, header_length)
    if is_npy(body):
        return Request(unnamed=read_npy(body)), Preferences(npy=True)
    if not body:
        return Request(), Preferences()
    if header_length == 0:
        return Request(raw=body), Preferences(binary=True)
    content_type = headers.get("content-type", "")
    if bytes(body[:2]) == b"--" or content_type.lower().startswith("multipart/"):
        return _from_form(body, content_type), Preferences(npy=True)
    for magic, advice in _OTHER_FILES.items():
        if body[: len(magic)] == magic:
            raise WireError(f"the body is {advice}")
    if b"NUMPY" in bytes(body[:12]):
        raise WireError("the body is a .npy file that was altered as text; with curl, use --data-binary")
    return _from_protocol(body, None)


def decode(body: memoryview, headers: Mapping[str, str], query: bytes) -> tuple[Request, Preferences]:
    """`headers` has lower-case names, and `body` is already inflated."""
    request, preferences = _from_body(body, headers)
    if query:
        fields = query_fields(query)
        for name in fields.keys() & request.parameters.keys():
            raise WireError(f"{show(name)} is given both in the query and in the body")
        request.parameters |= fields
        request.whole_json = None
    if query or preferences.npy:
        preferences = _with_binary_output(preferences, request.parameters)
    request.idempotency_key = headers.get("idempotency-key")
    return request, preferences
