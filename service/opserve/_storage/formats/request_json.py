"""Parses a request's JSON, within limits on its size, its depth and the memory that it takes once parsed."""

from operator import mul
from typing import Any

from opserve_client._wire.json_data import MAX_DEPTH, TOO_DEEP, parse_object
from opserve_client._wire.tensors import Buffer, LimitError, WireError
from opserve_kernels._api import charge_memory

MAX_JSON_BYTES = 1 << 28
_WINDOW = 1 << 20
# The value that follows each of these marks takes at most so many bytes, as Python objects and then in a tensor.
_COSTS = {b",": 64, b"[": 160, b"{": 320, b":": 160, b'"': 48}
_TEXT_COPIES = 3


def check_json_size(nbytes: int) -> None:
    if nbytes > MAX_JSON_BYTES:
        raise LimitError(f"the JSON has {nbytes} bytes, over the limit of {MAX_JSON_BYTES}; send the tensors in binary")


def _count_marks(text: Buffer) -> list[int]:
    if len(text) <= _WINDOW:
        return list(map(bytes(text).count, _COSTS))
    windows = (_count_marks(text[at : at + _WINDOW]) for at in range(0, len(text), _WINDOW))
    return list(map(sum, zip(*windows, strict=True)))


def _check_depth(document: dict[str, Any]) -> None:
    """Bound the nesting. A tensor's `data` is left out: it is long, and must be nested just as its shape says."""
    inputs = document.get("inputs")
    data_ids: set[int] = set()
    if type(inputs) is list:
        data_ids = {id(entry.get("data")) for entry in inputs if type(entry) is dict}
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        next_level = []
        for holder in level:
            members = holder.values() if type(holder) is dict else holder
            for member in members:
                if type(member) in (dict, list) and id(member) not in data_ids:
                    next_level.append(member)
        if not next_level:
            return
        level = next_level
    raise WireError(TOO_DEEP)


def parse_request_json(text: Buffer) -> dict[str, Any]:
    check_json_size(len(text))
    counts = _count_marks(text)
    _, lists, objects, *_ = counts
    charge_memory(_TEXT_COPIES * len(text) + sum(map(mul, counts, _COSTS.values())))
    document = parse_object(text)
    if lists + objects > MAX_DEPTH:
        _check_depth(document)
    return document
