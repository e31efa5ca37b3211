"""Reads the JSON of a protocol request: what it says of its tensors, its parameters and its outputs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from opserve._models.classification import class_counts
from opserve._runtime.unknown_fields import check_tensor_members, check_tensor_parameters
from opserve._storage.formats.request_json import parse_request_json
from opserve_client._wire.messages import Description, descriptions, named_entries, parameters_of
from opserve_client._wire.tensors import Buffer, WireError
from opserve_kernels._api import BOOLEAN, Parameter, show, suggest

_NAMES = ("id", "model_name", "model_version")
_MEMBERS = (*_NAMES, "inputs", "outputs", "parameters", "pipeline")
_BINARY_DATA = Parameter("binary_data", BOOLEAN, False, "")
_MAX_KEPT_BYTES = 1 << 10


class Header(NamedTuple):
    """Many requests may share one of these, so nothing in it may be changed."""

    id: str | None
    model_name: str | None
    model_version: str | None
    inputs: list[Description]
    parameters: dict[str, Any]
    outputs: tuple[str, ...]
    binary_by_output: Mapping[str, bool]
    class_counts: Mapping[str, int]
    text_tensor_bytes: int  # Its binary BYTES inputs have this size. They are much slower to read than numbers.


def _binary_by_output(outputs: Mapping[str, Any]) -> dict[str, bool]:
    binary = {}
    for name, entry in outputs.items():
        parameters = parameters_of(entry)
        if parameters.get("binary_data") is not None:
            binary[name] = _BINARY_DATA.read(parameters["binary_data"])
    return binary


def _parse(text: Buffer) -> Header:
    members = parse_request_json(text)
    for member in members:
        if member not in _MEMBERS:
            raise WireError(
                f"a request has no member {show(member)}; tensors go under inputs, and other arguments under parameters"
                + suggest(member, _MEMBERS)
            )
    if type(members.get("model_version")) is int:
        members["model_version"] = str(members["model_version"])
    names = [members.get(member) for member in _NAMES]
    for member, name in zip(_NAMES, names, strict=True):
        if name is not None and type(name) is not str:
            raise WireError(f"{member} must be a string, not {show(name)}")
    for name, entry in named_entries(members, "inputs").items():
        check_tensor_members("input", entry)
        check_tensor_parameters("input", name, parameters_of(entry))
    outputs = named_entries(members, "outputs")
    for entry in outputs.values():
        check_tensor_members("output", entry)
    parameters = parameters_of(members)
    inputs = descriptions(members, "inputs")
    if "pipeline" in members:
        if "pipeline" in parameters:
            raise WireError("pipeline is given both as a member and as a parameter")
        parameters["pipeline"] = members["pipeline"]
    counts = class_counts({name: parameters_of(entry) for name, entry in outputs.items()})
    text_bytes = sum([each.binary_size or 0 for each in inputs if each.dtype.hasobject])
    request_id, model, version = names
    binary = _binary_by_output(outputs)
    return Header(request_id, model, version, inputs, parameters, tuple(outputs), binary, counts, text_bytes)


_parse_recent = lru_cache(maxsize=512)(_parse)


def read_header(text: memoryview, is_whole_body: bool) -> Header:
    """Parse a header. Binary tensors' values are not in it, so callers repeat theirs, and recent ones are kept."""
    if is_whole_body or len(text) > _MAX_KEPT_BYTES:
        return _parse(text)
    return _parse_recent(bytes(text))
