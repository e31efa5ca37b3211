"""Just enough of protobuf's wire format to keep large tensors away from its parser, which copies them twice."""

from collections.abc import Iterable

from opserve_client._wire.messages import MAX_TENSORS
from opserve_client._wire.tensors import Buffer, LimitError, WireError

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELDS = 4 * MAX_TENSORS
MALFORMED = "the message is not valid protobuf"


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise WireError(MALFORMED)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def split_off(message: Buffer, number: int) -> tuple[list[memoryview], list[memoryview]]:
    """Return views of a message's other fields, and of the values of one of its `repeated bytes` fields."""
    data = memoryview(message)
    at = 0
    others: list[memoryview] = []
    values: list[memoryview] = []
    for _ in range(_MAX_FIELDS):
        if at == len(data):
            return others, values
        key, start = _read_varint(data, at)
        if key & 7 in _FIXED_BYTES:
            end = start + _FIXED_BYTES[key & 7]
        else:
            size, start = _read_varint(data, start)
            end = start + size * (key & 7 != _VARINT)
        if end > len(data) or key & 7 not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES):
            raise WireError(MALFORMED)
        if key == number << 3 | _LENGTH_DELIMITED:
            values.append(data[start:end])
        else:
            others.append(data[at:end])
        at = end
    raise LimitError(f"the message has more than {_MAX_FIELDS} fields")


def field(number: int, parts: Iterable[Buffer]) -> list[Buffer]:
    """Return the pieces of a field that holds bytes or a message."""
    pieces = list(parts)
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, pieces))), *pieces]
