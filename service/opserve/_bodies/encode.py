"""Writes a reply in the form that its request chose."""

from collections.abc import Hashable
from typing import NamedTuple

from opserve._bodies.decode import Preferences
from opserve._bodies.npy import write_npy, write_npz
from opserve._core.messages import Reply
from opserve_client._wire.messages import HEADER_LENGTH, write_message
from opserve_client._wire.tensors import Buffer, to_bytes
from opserve_kernels._blocking import TEXT_COST, may_scan
from opserve_kernels._errors import TooLargeError
from opserve_kernels._memory import charge_memory
from opserve_kernels._signatures import remember

JSON = "application/json"
NPY = "application/x-npy"
_JSON_BYTES_PER_VALUE = 50  # The longest number, twice: once in pieces and once joined.


class Encoded(NamedTuple):
    parts: list[Buffer]
    headers: dict[str, str]


_ALL_BINARY = Preferences(binary=True)
_binary_heads: dict[Hashable, Encoded] = {}


def _quality(options: list[str]) -> float:
    try:
        return next((float(option[2:]) for option in options if option.startswith("q=")), 1.0)
    except ValueError:
        return 1.0


def accepted_form(accept: str) -> str | None:
    """JSON or NPY if the Accept header insists on one. Many clients list JSON beside */* unasked."""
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
    may_scan(text_bytes * TEXT_COST)


def _encode(reply: Reply, preferences: Preferences, accept: str, max_bytes: int) -> Encoded:
    headers = {f"opserve-{name}": str(value) for name, value in reply.parameters.items()}
    form = accepted_form(accept)
    if reply.outputs and (form == NPY or (form is None and preferences.npy)):
        if len(reply.outputs) == 1:
            return Encoded(write_npy(*reply.outputs.values()), headers | {"content-type": NPY})
        charge_memory(sum(tensor.nbytes for tensor in reply.outputs.values()))
        return Encoded(write_npz(reply.outputs), headers | {"content-type": "application/x-npz"})
    binary = [
        name for name in reply.outputs if form is None and preferences.binary_by_output.get(name, preferences.binary)
    ]
    values = sum(tensor.size for name, tensor in reply.outputs.items() if name not in binary)
    check_json_fits(values, max_bytes)
    charge_memory(_JSON_BYTES_PER_VALUE * values)
    members = {"model_name": reply.model_name, "model_version": reply.model_version, "parameters": reply.parameters}
    if preferences.id is not None:
        members["id"] = preferences.id
    parts, header_length = write_message(members, "outputs", reply.outputs, binary)
    if header_length is None:
        return Encoded(parts, headers | {"content-type": JSON})
    return Encoded(parts, headers | {"content-type": "application/octet-stream", HEADER_LENGTH: str(header_length)})


def encode(reply: Reply, preferences: Preferences, accept: str, max_bytes: int) -> Encoded:
    if preferences != _ALL_BINARY or accepted_form(accept):
        return _encode(reply, preferences, accept, max_bytes)
    # The usual reply to a client in a loop differs from the last one only in its tensors' bytes.
    payloads = [to_bytes(tensor) for tensor in reply.outputs.values()]
    described = [(name, each.dtype, each.shape) for name, each in reply.outputs.items()]
    key = (reply.model_name, reply.model_version, *reply.parameters.items(), *described, *map(len, payloads))
    if (head := _binary_heads.get(key)) is None:
        parts, headers = _encode(reply, preferences, accept, max_bytes)
        head = remember(_binary_heads, key, Encoded(parts[:1], headers))
    return Encoded(head.parts + payloads, head.headers)


def download_head(reply: Reply, accept: str) -> Encoded:
    """A binary reply of one tensor, up to where the tensor's bytes begin."""
    parts, headers = encode(reply, _ALL_BINARY, accept, 0)
    return Encoded(parts[:-1], headers)
