"""The types of op parameters. Each type reads a Python value, or its text in a query or a protocol parameter."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_kernels._datatypes import DATATYPES, NAMES, DType, names_of
from opserve_kernels._errors import InvalidArgumentError, show

MAX_RANK = 32
_NUMPY_VALUES = (np.ndarray, np.generic)


@dataclass(frozen=True)
class Kind:
    name: str  # The catalogue shows this name.
    expected: str  # Error messages describe a valid value with these words.
    annotation: str  # The SDK uses this type annotation.
    schema: Mapping[str, Any]  # The OpenAPI document uses this schema.
    read: Callable[[Any], Any]  # It raises ValueError or TypeError for a bad value.
    datatypes: frozenset[DType] = frozenset()  # A parameter that names a datatype may name these.


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: Any
    doc: str
    required: bool = False

    @property
    def shown_default(self) -> Any:
        """Return the default as a caller would write it."""
        return NAMES[self.default] if isinstance(self.default, np.dtype) else self.default

    @property
    def default_text(self) -> str:
        if self.default is None:
            return "required" if self.required else "none"
        return str(self.default).lower() if isinstance(self.default, bool) else str(self.shown_default)

    def read(self, value: object) -> Any:
        try:
            return self.kind.read(value)
        except InvalidArgumentError:  # The kind has said more exactly what is wrong.
            raise
        except (ValueError, TypeError, OverflowError):
            raise InvalidArgumentError(f"{self.name} must be {self.kind.expected}, not {show(value)}") from None


def read_number(text: str) -> bool | int | float:
    """Parse `text` as a number or a boolean. Integers stay exact."""
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    try:
        return int(word)
    except ValueError:
        number = float(word)
    if np.isinf(number) and "inf" not in word:
        raise ValueError(text)
    return number


def _scalar(value: Any) -> Any:
    if isinstance(value, _NUMPY_VALUES):
        return value.item()
    return read_number(value) if isinstance(value, str) else value


def _read_integer(value: Any) -> int:
    number = value if type(value) is int else _scalar(value)
    if isinstance(number, float) and number.is_integer() and abs(number) <= 2**53:
        return int(number)
    if isinstance(number, bool) or not -(2**63) <= operator.index(number) < 2**63:
        raise ValueError(value)
    return operator.index(number)


def _read_integers(value: Any) -> tuple[int, ...]:
    if isinstance(value, np.ndarray) and value.size > MAX_RANK:
        raise ValueError(value)
    items = value.tolist() if isinstance(value, _NUMPY_VALUES) else value
    if isinstance(items, str):
        text = items.strip()
        if text[:1] + text[-1:] in ("[]", "()"):
            text = text[1:-1].strip()
        items = text.removesuffix(",").split(",", MAX_RANK) if text else []
    elif not isinstance(items, (list, tuple, range)):
        items = [items]
    if len(items) > MAX_RANK:
        raise ValueError(value)
    return tuple(map(_read_integer, items))


def _read_float(value: Any) -> float:
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(value)
    return float(number)


def _read_bare_number(value: Any) -> Any:
    number = _scalar(value)
    if not isinstance(number, int | float):
        raise TypeError(value)
    return number


def _read_boolean(value: Any) -> bool:
    number = _scalar(value)
    if not isinstance(number, int) or number not in (0, 1):
        raise ValueError(value)
    return bool(number)


def datatype_among(allowed: frozenset[DType]) -> Kind:
    """Return a parameter type that accepts the `allowed` datatypes, by protocol name or in NumPy's spelling."""
    names = names_of(allowed)
    spellings = {}
    for name in names:
        dtype = DATATYPES[name]
        spellings[name.lower()] = dtype
        spellings[dtype.name] = dtype

    def read(value: Any) -> DType:
        word = np.dtype(value).name if isinstance(value, type | np.dtype) else value
        if not isinstance(word, str) or word.strip().lower() not in spellings:
            raise ValueError(value)
        return spellings[word.strip().lower()]

    return Kind("datatype", f"one of {', '.join(names)}", "DTypeLike", {"type": "string", "enum": names}, read, allowed)


def word_among(*words: str) -> Kind:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in words:
            raise ValueError(value)
        return value.strip().lower()

    return Kind(" / ".join(words), f"one of {', '.join(words)}", "str", {"type": "string", "enum": list(words)}, read)


INTEGER = Kind("integer", "a 64-bit integer", "int", {"type": "integer"}, _read_integer)
INTEGER_LIST = Kind(
    "integers",
    f"a list of at most {MAX_RANK} integers",
    "int | Sequence[int]",
    {"type": "array", "items": {"type": "integer"}},
    _read_integers,
)
FLOAT = Kind("float", "a number", "float", {"type": "number"}, _read_float)
NUMBER = Kind("number", "a number, true or false", "float", {"type": "number"}, _read_bare_number)
BOOLEAN = Kind("boolean", "true or false", "bool", {"type": "boolean"}, _read_boolean)
