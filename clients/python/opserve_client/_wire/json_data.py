"""Tensors as JSON numbers. Large ones go in pieces, since each call into the JSON library holds the GIL."""

import json
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from opserve_client._wire.tensors import BYTES, NAMES, Array, DType, UnrepresentableError, WireError, canonical, show

MAX_DEPTH = 64
TOO_DEEP = f"the JSON is nested too deeply; the limit is {MAX_DEPTH} levels"
_PIECE = 1 << 16
_LARGE_TEXT = 1 << 20
_BINARY_ONLY = ("BF16", "COMPLEX64", "COMPLEX128")
_USUAL_TYPES: dict[str, set[type]] = {"b": {bool}, "f": {int, float}, "O": {str}}
_NON_FINITE = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf, "inf": math.inf, "-inf": -math.inf}


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(members)
    if len(unique) < len(members):
        repeated = next(name for name, _ in members if unique.pop(name, members) is members)
        raise WireError(f"the member {show(repeated)} appears twice in one object")
    return unique


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise WireError(f"the number {show(text)} does not fit FP64")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite_float)
# Reading every number through a Python function lets other threads run meanwhile.
_YIELDING_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=_finite_float, parse_int=lambda text: int(text)
)


def parse_object(data: bytes | memoryview) -> dict[str, Any]:
    try:
        value = (_DECODER if len(data) < _LARGE_TEXT else _YIELDING_DECODER).decode(str(data, "utf-8-sig"))
    except RecursionError:
        raise WireError(TOO_DEEP) from None
    except ValueError as error:
        raise WireError(f"the JSON is not valid: {error}") from None
    if not isinstance(value, dict):
        raise WireError(f"the JSON must be an object, not {show(value)}")
    return value


def _flattened(data: Any, shape: tuple[int, ...]) -> list[Any]:
    """`data` may be flat, or nested exactly as `shape` says."""
    if not isinstance(data, list):
        return [data]
    if not data or not isinstance(data[0], list):
        return data
    rows = [data]
    for size in shape:
        if not all(type(row) is list and len(row) == size for row in rows):
            raise WireError(f"data is ragged, or not nested as shape {list(shape)}")
        rows = list(chain.from_iterable(rows))
    return rows


def _element(value: Any, dtype: DType) -> Any:
    """A value of another JSON type than usual, if it still means one element exactly."""
    if dtype.kind == "f" and isinstance(value, str) and value.lower() in _NON_FINITE:
        return _NON_FINITE[value.lower()]
    if dtype.kind in "iu" and isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if dtype.kind == "b" and type(value) is int and value in (0, 1):
        return bool(value)
    raise WireError(f"data holds {'null' if value is None else show(value)}, which is not {NAMES[dtype]}")


def _fits(value: Any, dtype: DType) -> bool:
    try:
        np.array(value, dtype)
    except (OverflowError, FloatingPointError):
        return False
    return True


def from_json(data: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    if NAMES[dtype] in _BINARY_ONLY:
        raise WireError(f"{NAMES[dtype]} travels in binary only")
    values = _flattened(data, shape)
    if len(values) != math.prod(shape):
        raise WireError(f"shape {list(shape)} holds {math.prod(shape)} values, but data has {len(values)}")
    usual = _USUAL_TYPES.get(dtype.kind, {int})
    array = np.empty(len(values), dtype)
    with np.errstate(over="raise"):
        for start in range(0, len(values), _PIECE):
            piece = values[start : start + _PIECE]
            if not set(map(type, piece)) <= usual:
                piece = [value if type(value) in usual else _element(value, dtype) for value in piece]
            try:
                array[start : start + _PIECE] = np.array(piece, dtype)
            except (OverflowError, FloatingPointError):
                culprit = next(value for value in piece if not _fits(value, dtype))
                raise WireError(f"data holds {show(culprit)}, which does not fit {NAMES[dtype]}") from None
    return canonical(array.reshape(shape))


def json_number(value: Any) -> Any:
    """JSON has no NaN or infinity. Stock clients read these strings as them."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(array: Array) -> Iterator[bytes]:
    """The pieces of a flat JSON list."""
    if NAMES[array.dtype] in _BINARY_ONLY:
        raise UnrepresentableError(f"{NAMES[array.dtype]} travels in binary only; set the parameter binary_data_output")
    flat = array.reshape(-1)
    yield b"["
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        values = piece.tolist()
        if array.dtype == BYTES:
            try:
                values = [item.decode() for item in values]
            except UnicodeDecodeError:
                raise UnrepresentableError("BYTES that are not UTF-8 travel in binary only") from None
        elif array.dtype.kind == "f" and not np.isfinite(piece).all():
            values = list(map(json_number, values))
        yield (b"," if start else b"") + json.dumps(values, separators=(",", ":"))[1:-1].encode()
    yield b"]"
