"""Tells a reference from a user's text, which may begin with $ or @ too.

{"ref": ...} is always a reference, and {"text": ...} never. A bare string is one only where no text could stand, which
only the table's schema can tell. But locks are taken before the table is read. So a bare string that names a tensor is
first guessed to be a reference, and the guess is dropped if its column turns out to hold text.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from opserve._runtime.errors import NotFoundError
from opserve._runtime.names import check_tensor_name
from opserve_kernels._api import InvalidArgumentError, OpError, show

SIGILS = ("$", "@")
Guesses: TypeAlias = Mapping[str, str]  # This has the bare string behind each argument that holds a guessed tensor.


class Reference(NamedTuple):
    target: str  # This is "$name" or "@name".
    is_explicit: bool


def _is_wrapped(value: Any, member: str) -> bool:
    return isinstance(value, dict) and value.keys() == {member}


def reference_in(value: Any) -> Reference | None:
    if isinstance(value, str):
        return Reference(value, False) if value.startswith(SIGILS) else None
    if not _is_wrapped(value, "ref"):
        return None
    target = value["ref"]
    if not (isinstance(target, str) and target.startswith(SIGILS)):
        raise InvalidArgumentError(f'ref must be "$name" or "@name", not {show(target)}')
    return Reference(target, True)


def unwrapped(value: Any) -> Any:
    """Return the string in {"text": ...}, and any other value as it is."""
    return value["text"] if _is_wrapped(value, "text") and isinstance(value["text"], str) else value


def unresolved_error(target: str) -> OpError:
    if target.startswith("$"):
        return InvalidArgumentError(f"{show(target)} is no input and no earlier step")
    check_tensor_name(target[1:])
    return NotFoundError(f"there is no resident tensor {target[1:]!r}")


def check_unambiguous(guess: str | None) -> None:
    """Refuse a bare string that stands where text can, if it also names an input or a step."""
    if guess is not None and guess.startswith("$"):
        raise InvalidArgumentError(
            f"{show(guess)} is ambiguous, since it could be text or name a tensor;"
            ' write it as {"ref": ...} or as {"text": ...}'
        )


def settled(value: Any, guess: str | None, is_text: bool) -> Any:
    """Return what an argument means, now that it is known whether text can stand there."""
    if is_text:
        check_unambiguous(guess)
        return unwrapped(value) if guess is None else guess
    if isinstance(value, str) and value.startswith(SIGILS):
        raise unresolved_error(value)
    return unwrapped(value)
