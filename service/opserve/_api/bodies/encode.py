"""Writes a reply in the form that its request chose."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from opserve._api.bodies.decode import Preferences
from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Download, Reply
from opserve._storage.formats.npy import write_header, write_npy, write_npz
from opserve_client._wire.messages import HEADER_LENGTH, write_head, write_message
from opserve_client._wire.tensors import Buffer
from opserve_kernels._api import Cost, TooLargeError, text_cost

JSON = "application/json"
NPY = "application/x-npy"
_ZIP_COST = 16  # A zip file's checksum and copy take as long as this many passes.
_JSON_BYTES_PER_VALUE = 50  # This holds the longest number twice: once in pieces, and once joined.


class Encoded(NamedTuple):
    parts: list[Buffer]
    headers: dict[str, str]
    status: int = 200


def _quality(options: list[str]) -> float:
    try:
        return next((float(option[2:]) for option in options if option.startswith("q=")), 1.0)
    except ValueError:
        return 1.0


def accepted_form(accept: str) -> str | None:
    """Return JSON or NPY if the Accept header insists on one. Many clients list JSON beside */* unasked."""
    if not accept or "*/*" in accept:
        return None
    ranges = [item.split(";") for item in accept.lower().replace(" ", "").split(",")]
    offers = {kind: _quality(options) for kind, *options in ranges if kind in (JSON, NPY) and _quality(options) > 0}
    return max(offers, key=offers.__getitem__, default=None)


def json_values_bytes(values: int) -> int:
    return _JSON_BYTES_PER_VALUE * values


def check_json_fits(values: int, max_bytes: int) -> None:
    text_bytes = json_values_bytes(values)
    if text_bytes > max_bytes:
        raise TooLargeError(
            f"as JSON the result needs up to {text_bytes} bytes, over {max_bytes}; ask for it in binary"
        )


def _as_headers(parameters: Mapping[str, object]) -> dict[str, str]:
    return {f"opserve-{name}": str(value) for name, value in parameters.items()}


def _in_protocol(preferences: Preferences, binary: set[str], reply: Reply) -> Encoded:
    members = {"model_name": reply.model_name, "model_version": reply.model_version, "parameters": reply.parameters}
    if preferences.id is not None:
        members["id"] = preferences.id
    parts, header_length = write_message(members, "outputs", reply.outputs, binary)
    headers = _as_headers(reply.parameters)
    if header_length is None:
        headers["content-type"] = JSON
    else:
        headers["content-type"] = "application/octet-stream"
        headers[HEADER_LENGTH] = str(header_length)
    return Encoded(parts, headers)


async def _as_npy(reply: Reply, context: RequestContext) -> Encoded:
    headers = _as_headers(reply.parameters)
    if len(reply.outputs) == 1:
        return Encoded(write_npy(*reply.outputs.values()), headers | {"content-type": NPY})
    nbytes = sum(tensor.nbytes for tensor in reply.outputs.values())
    context.charge(nbytes)
    parts = await context.run(partial(write_npz, reply.outputs), Cost(_ZIP_COST * nbytes))
    return Encoded(parts, headers | {"content-type": "application/x-npz"})


async def encode(
    preferences: Preferences, accept: str, max_bytes: int, context: RequestContext, reply: Reply
) -> Encoded:
    form = accepted_form(accept)
    if reply.outputs and (form == NPY or (form is None and preferences.npy)):
        return await _as_npy(reply, context)
    binary = set()
    json_values = 0
    binary_texts = 0
    for name, tensor in reply.outputs.items():
        if form is None and preferences.binary_by_output.get(name, preferences.binary):
            binary.add(name)
            if tensor.dtype.hasobject:
                binary_texts += tensor.size
        else:
            json_values += tensor.size
    if json_values:
        check_json_fits(json_values, max_bytes)
        context.charge(_JSON_BYTES_PER_VALUE * json_values)
    cost = text_cost(_JSON_BYTES_PER_VALUE * (json_values + binary_texts))
    return await context.run(partial(_in_protocol, preferences, binary, reply), cost)


def download_head(download: Download, accept: str) -> Encoded:
    """Return a binary reply up to where its tensors' bytes begin."""
    name, parameters, specs, sizes, _ = download
    headers = _as_headers(parameters)
    if accepted_form(accept) == NPY:
        [spec] = specs.values()
        return Encoded([write_header(*spec)], headers | {"content-type": NPY})
    head = write_head({"model_name": name, "model_version": "1", "parameters": parameters}, "outputs", specs, sizes)
    return Encoded([head], headers | {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(head))})
