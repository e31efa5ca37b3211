"""Writes a reply in the form that its request chose."""

from collections.abc import Mapping
from typing import NamedTuple

from opserve._core.messages import Download, Reply
from opserve._formats.npy import write_header, write_npy, write_npz
from opserve._http.bodies.decode import Preferences
from opserve_client._wire.messages import HEADER_LENGTH, write_head, write_message
from opserve_client._wire.tensors import Buffer
from opserve_kernels._api import TEXT_COST, TooLargeError, charge_memory, may_scan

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


def check_json_fits(values: int, max_bytes: int) -> None:
    text_bytes = _JSON_BYTES_PER_VALUE * values
    if text_bytes > max_bytes:
        raise TooLargeError(
            f"as JSON the result needs up to {text_bytes} bytes, over {max_bytes}; ask for it in binary"
        )


def _as_headers(parameters: Mapping[str, object]) -> dict[str, str]:
    return {f"opserve-{name}": str(value) for name, value in parameters.items()}


def encode(preferences: Preferences, accept: str, max_bytes: int, reply: Reply) -> Encoded:
    headers = _as_headers(reply.parameters)
    form = accepted_form(accept)
    if reply.outputs and (form == NPY or (form is None and preferences.npy)):
        if len(reply.outputs) == 1:
            return Encoded(write_npy(*reply.outputs.values()), headers | {"content-type": NPY})
        may_scan(_ZIP_COST * (nbytes := sum(tensor.nbytes for tensor in reply.outputs.values())))
        charge_memory(nbytes)
        return Encoded(write_npz(reply.outputs), headers | {"content-type": "application/x-npz"})
    binary, values = set(), 0
    for name, tensor in reply.outputs.items():
        if form is not None or not preferences.binary_by_output.get(name, preferences.binary):
            values += tensor.size
            continue
        binary.add(name)
        if tensor.dtype.hasobject:
            may_scan(_JSON_BYTES_PER_VALUE * TEXT_COST * tensor.size)
    if values:
        check_json_fits(values, max_bytes)
        may_scan(_JSON_BYTES_PER_VALUE * TEXT_COST * values)
        charge_memory(_JSON_BYTES_PER_VALUE * values)
    members = {"model_name": reply.model_name, "model_version": reply.model_version, "parameters": reply.parameters}
    if preferences.id is not None:
        members["id"] = preferences.id
    parts, header_length = write_message(members, "outputs", reply.outputs, binary)
    if header_length is None:
        return Encoded(parts, headers | {"content-type": JSON})
    return Encoded(parts, headers | {"content-type": "application/octet-stream", HEADER_LENGTH: str(header_length)})


def download_head(download: Download, accept: str) -> Encoded:
    """Return a binary reply up to where its tensors' bytes begin."""
    name, parameters, specs, _ = download
    headers = _as_headers(parameters)
    if accepted_form(accept) == NPY:
        [spec] = specs.values()
        return Encoded([write_header(*spec)], headers | {"content-type": NPY})
    head = write_head({"model_name": name, "model_version": "1", "parameters": parameters}, "outputs", specs)
    return Encoded([head], headers | {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(head))})
