"""Why an op was refused."""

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


_SHORT = reprlib.Repr()
_SHORT.maxstring = 140


def show(value: object) -> str:
    """A caller's value, quoted and cut to a length that suits a message."""
    return _SHORT.repr(value)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message that names the nearest known name; empty if none is near."""
    nearest = difflib.get_close_matches(name[:140].lower(), list(known), n=1, cutoff=0.4)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
