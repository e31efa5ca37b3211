"""The errors that an op raises, and helpers for their messages."""

import difflib
import reprlib
from collections.abc import Iterable


class OpError(Exception):
    """An op was refused, and nothing changed. `code` is the error code that the server would send."""

    code: str


class InvalidArgumentError(OpError, ValueError):
    """The arguments break the op's rules."""

    code = "invalid_argument"


class DatatypeError(InvalidArgumentError):
    """The call is refused for its datatypes alone, so no other shapes or values would make it valid."""


class UnsupportedError(OpError):
    """The arguments are valid, but the chosen back end cannot give the right answer."""

    code = "unsupported"


class TooLargeError(OpError):
    """The result would not fit in memory."""

    code = "too_large"


class DeviceFailedError(OpError):
    """This process can never use its GPU again. The code tells a caller to try another server."""

    code = "overloaded"


_OUT_OF_MEMORY = (
    "failed to allocate",
    "bad_alloc",
    "out of memory",
    "alloc_failed",
    "allocation_failed",
    "allocation failed",
    "smaller than requested bytes",
)


def ran_out_of_memory(error: Exception) -> bool:
    """Return whether an error of ONNX Runtime or of one of NVIDIA's libraries means that memory ran out."""
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY)


_SHORT = reprlib.Repr()
_SHORT.maxstring = 140


def show(value: object) -> str:
    """Quote a caller's value, and shorten it to fit an error message."""
    return _SHORT.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the closest known name, or an empty string if none is close."""
    nearest = difflib.get_close_matches(name[:140].lower(), list(known), n=1, cutoff=0.4)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
