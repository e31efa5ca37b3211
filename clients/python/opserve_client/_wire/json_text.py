"""Parses JSON. A long text is read in pieces, since each call into the JSON library holds the GIL."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opserve_client._wire.tensors import Buffer, WireError, show

MAX_DEPTH = 64
TOO_DEEP = f"the JSON is nested too deeply; the limit is {MAX_DEPTH} levels"
_LONG_TEXT = 1 << 20
_WINDOW = 1 << 16
_TENSOR_DATA = (("inputs", None, "data"), ("outputs", None, "data"))  # None stands for any item of a list.
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[-+.\w]*+')
_BRACKET_PAIRS = {b"[": b"[]", b"{": b"{}"}
# This table gives, for each byte, how it changes the depth of nesting.
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")] = 1
_DEPTH_CHANGES[list(b"]}")] = -1


def _add_members(unique: dict[str, Any], members: Any) -> dict[str, Any]:
    for name, value in members:
        if name in unique:
            raise WireError(f"the member {show(name)} appears twice in one object")
        unique[name] = value
    return unique


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(members)
    if len(unique) == len(members):
        return unique
    return _add_members({}, members)  # This slower way finds the repeated name, and raises.


def _finite_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise WireError(f"the number {show(text)} does not fit FP64")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite_float)


def _invalid(reason: object, at: int | None = None) -> WireError:
    message = f"the JSON is not valid: {reason}"
    if at is not None:
        message += f", near byte {at}"
    return WireError(message)


def _decode(text: Buffer, at: int | None = None) -> Any:
    """Parse `text`. If it is a piece of a longer text, `at` is its offset there, for error messages."""
    data = bytes(text)
    try:  # This is what json.loads does, but that would make a decoder for each call.
        return _DECODER.decode(data.decode(json.detect_encoding(data), "surrogatepass"))
    except RecursionError:
        raise WireError(TOO_DEEP) from None
    except ValueError as error:
        if at is not None and isinstance(error, json.JSONDecodeError):
            raise _invalid(error.msg, at + error.pos) from None
        raise _invalid(error, at) from None


class _Run(NamedTuple):
    """The text of some consecutive, complete members of a list or an object."""

    text: Buffer
    at: int
    brackets: bytes

    def parse(self) -> Any:
        return _decode(self.brackets[:1] + self.text + self.brackets[1:], self.at - 1)


@dataclass(frozen=True, repr=False)
class LongList:
    """A tensor's long `data`, kept as text. Collecting and freeing millions of Python lists would hold the GIL."""

    parts: list[Any]

    def pieces(self) -> Iterator[list[Any]]:
        """Yield the items in batches. An item that is itself a `LongList` comes in a batch of its own."""
        return (part.parse() if isinstance(part, _Run) else part for part in self.parts)

    def __repr__(self) -> str:
        return "[...]"


def _end_of(pattern: re.Pattern[bytes], text: Buffer, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _run_length(window: bytes) -> int | None:
    """Return how many bytes of `window`, which starts at a member, are whole members, or None if the first is cut."""
    # Brackets and commas inside strings do not count. So blank out the escapes, and then all that is between quotes.
    without_escapes = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    characters = np.frombuffer(without_escapes, np.uint8)
    if b'"' in window:
        in_string = np.logical_xor.accumulate(characters == ord('"'))
        characters = characters * ~in_string
    depths = np.cumsum(_DEPTH_CHANGES.take(characters), dtype=np.int32)
    closed = depths < 0
    if closed.any():  # The enclosing list or object ends within the window.
        return int(closed.argmax())
    commas = np.flatnonzero((characters == ord(",")) & (depths == 0))
    return int(commas[-1]) if commas.size else None


def _read_member(text: Buffer, at: int, path: tuple[str | None, ...], is_named: bool) -> tuple[Any, int]:
    """Read one long member. Return it in a list or a dict of its own, with the offset where it ends."""
    name = None
    if is_named:
        end = _end_of(_SCALAR, text, at)
        name = _decode(text[at:end], at)
        at = _end_of(_SPACE, text, end)
        if not isinstance(name, str) or text[at : at + 1] != b":":
            raise _invalid("Expecting a name and ':'", at)
        at += 1
    value, end = _read_value(text, at, (*path, name))
    member = {name: value} if is_named else [value]
    return member, end


def _read_parts(text: Buffer, at: int, path: tuple[str | None, ...], brackets: bytes) -> tuple[list[Any], int]:
    """Read the members from `at` on, as runs and single long members. Return them and the offset after the bracket."""
    parts: list[Any] = []
    while True:
        at = _end_of(_SPACE, text, at)
        length = _run_length(bytes(text[at : at + _WINDOW]))
        if length is None:
            member, at = _read_member(text, at, path, is_named=brackets == b"{}")
            parts.append(member)
        elif length:
            parts.append(_Run(text[at : at + length], at, brackets))
            at += length
        elif parts or text[at : at + 1] == b",":
            raise _invalid("Expecting value", at)
        if text[at : at + 1] == brackets[1:]:
            return parts, at + 1
        if text[at : at + 1] != b",":
            raise _invalid("Expecting ',' delimiter", at)
        at += 1


def _read_value(text: Buffer, at: int, path: tuple[str | None, ...]) -> tuple[Any, int]:
    """Read the value at `at`, whose key path is `path`. Return it and the offset after any whitespace that follows."""
    if len(path) > MAX_DEPTH:
        raise WireError(TOO_DEEP)
    at = _end_of(_SPACE, text, at)
    brackets = _BRACKET_PAIRS.get(bytes(text[at : at + 1]))
    if brackets is None:
        end = _end_of(_SCALAR, text, at)
        return _decode(text[at:end], at), _end_of(_SPACE, text, end)
    parts, end = _read_parts(text, at + 1, path, brackets)
    value: Any = LongList(parts)
    if brackets == b"{}":
        members: dict[str, Any] = {}
        for piece in value.pieces():
            _add_members(members, piece.items())
        value = members
    elif not parts or path[:3] not in _TENSOR_DATA:
        value = [item for piece in value.pieces() for item in piece]
    return value, _end_of(_SPACE, text, end)


def parse(text: Buffer) -> Any:
    if len(text) < _LONG_TEXT:
        return _decode(text)
    start = len(codecs.BOM_UTF8) if text[:3] == codecs.BOM_UTF8 else 0
    value, end = _read_value(memoryview(text), start, ())
    if end < len(text):
        raise _invalid("Extra data", end)
    return value
