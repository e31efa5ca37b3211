"""Converts tensors to and from JSON. Large ones go in pieces, since each call into the JSON library holds the GIL."""

import json
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from opserve_client._wire.json_text import MAX_DEPTH as MAX_DEPTH
from opserve_client._wire.json_text import TOO_DEEP as TOO_DEEP
from opserve_client._wire.json_text import LongList, parse
from opserve_client._wire.tensors import BYTES, NAMES, Array, DType, UnrepresentableError, WireError, canonical, show

_VALUES_PER_PIECE = 1 << 16
_BINARY_ONLY = ("BF16", "COMPLEX64", "COMPLEX128")
_USUAL_TYPES: dict[str, set[type]] = {"b": {bool}, "f": {int, float}, "O": {str}}
_NON_FINITE = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf, "inf": math.inf, "-inf": -math.inf}


def parse_object(data: bytes | memoryview) -> dict[str, Any]:
    """Parse a JSON object. A long tensor's `data` stays a `LongList`, which `from_json` reads later."""
    value = parse(data)
    if not isinstance(value, dict):
        raise WireError(f"the JSON must be an object, not {show(value)}")
    return value


def _leaves(rows: list[Any], sizes: tuple[int, ...], shape: tuple[int, ...]) -> Iterator[list[Any]]:
    """Yield the values of `rows` in pieces. Each row must be nested as `sizes`, the trailing sizes of `shape`."""
    ragged = f"data is ragged, or not nested as shape {list(shape)}"
    if sizes and isinstance(rows[0], LongList):
        count = 0
        for piece in rows[0].pieces():
            count += len(piece)
            yield from _leaves(piece, sizes[1:], shape)
        if count != sizes[0]:
            raise WireError(ragged)
        return
    for size in sizes:
        if not all(type(row) is list and len(row) == size for row in rows):
            raise WireError(ragged)
        rows = list(chain.from_iterable(rows))
    yield rows


def _flattened(data: Any, shape: tuple[int, ...]) -> Iterator[list[Any]]:
    """Return the values of `data` in flat pieces. `data` may be flat, or nested exactly as `shape` says."""
    if isinstance(data, LongList):
        pieces = data.pieces()
    elif isinstance(data, list):
        pieces = iter([data])
    else:
        pieces = iter([[data]])
    first = next(pieces)
    if first and isinstance(first[0], list | LongList):
        return _leaves([data], shape, shape)
    return chain([first], pieces)


def _element(value: Any, dtype: DType) -> Any:
    """Convert a value whose JSON type is unusual for `dtype`. Raise unless it stands for one exact element."""
    if dtype.kind == "f" and isinstance(value, str) and value.lower() in _NON_FINITE:
        return _NON_FINITE[value.lower()]
    if dtype.kind in "iu" and isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if dtype.kind == "b" and type(value) is int and value in (0, 1):
        return bool(value)
    shown = "null" if value is None else show(value)
    raise WireError(f"data holds {shown}, which is not {NAMES[dtype]}")


def _fits(value: Any, dtype: DType) -> bool:
    try:
        np.array(value, dtype)
    except (OverflowError, FloatingPointError):
        return False
    return True


def _to_array(values: list[Any], dtype: DType) -> Array:
    usual = _USUAL_TYPES.get(dtype.kind, {int})
    if not set(map(type, values)) <= usual:
        values = [value if type(value) in usual else _element(value, dtype) for value in values]
    with np.errstate(over="raise"):
        try:
            return canonical(np.array(values, dtype))
        except (OverflowError, FloatingPointError):
            culprit = next(value for value in values if not _fits(value, dtype))
            raise WireError(f"data holds {show(culprit)}, which does not fit {NAMES[dtype]}") from None


def _may_be_base64(data: Any, dtype: DType) -> bool:
    match data:
        case str() | {"b64": _} | [{"b64": _}, *_]:
            return True
        case [str()]:
            return dtype != BYTES
    return False


def from_json(data: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    try:
        if NAMES[dtype] in _BINARY_ONLY:
            raise WireError(f"{NAMES[dtype]} travels in binary only")
        arrays = [_to_array(values, dtype) for values in _flattened(data, shape)]
        count = sum(map(len, arrays))
        if count != math.prod(shape):
            raise WireError(f"shape {list(shape)} holds {math.prod(shape)} values, but data has {count}")
    except WireError as error:
        if _may_be_base64(data, dtype):
            raise WireError(f"{error}; base64 is not read, so send a list of values, or a binary tensor") from None
        raise
    flat = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    return flat.reshape(shape)


def json_number(value: Any) -> Any:
    """Replace NaN or an infinity, which JSON lacks, with the string that stock clients read as that value."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def to_json(array: Array) -> Iterator[bytes]:
    """Yield the array as a flat JSON list, in pieces."""
    if NAMES[array.dtype] in _BINARY_ONLY:
        raise UnrepresentableError(f"{NAMES[array.dtype]} travels in binary only; set the parameter binary_data_output")
    flat = array.reshape(-1)
    yield b"["
    for start in range(0, flat.size, _VALUES_PER_PIECE):
        piece = flat[start : start + _VALUES_PER_PIECE]
        values = piece.tolist()
        if array.dtype == BYTES:
            try:
                values = [item.decode() for item in values]
            except UnicodeDecodeError:
                raise UnrepresentableError("BYTES that are not UTF-8 travel in binary only") from None
        elif array.dtype.kind == "f" and not np.isfinite(piece).all():
            values = list(map(json_number, values))
        separator = b"," if start else b""
        without_brackets = json.dumps(values, separators=(",", ":"))[1:-1]
        yield separator + without_brackets.encode()
    yield b"]"
