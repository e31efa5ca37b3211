"""What Python models and plug-in ops share: the tensors that they are given, and the errors that they raise."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import opserve_client
from opserve._runtime.errors import DeadlineError, ForbiddenError
from opserve_kernels._api import Array, InvalidArgumentError, OpError, TooLargeError, UnsupportedError

# If a call through `client` is refused in one of these ways, the request that led to it is refused alike.
_PASSED_ON: dict[type[Exception], type[OpError]] = {
    InvalidArgumentError: InvalidArgumentError,
    opserve_client.InvalidArgumentError: InvalidArgumentError,
    opserve_client.UnsupportedError: UnsupportedError,
    opserve_client.ForbiddenError: ForbiddenError,
    opserve_client.TooLargeError: TooLargeError,
    opserve_client.DeadlineError: DeadlineError,
}


class CodeError(Exception):
    """Users' code has failed. The message is for the caller, and the `__cause__` is for the log."""


def read_only(tensor: Array) -> Array:
    """Return a view that cannot be written, since the tensor may be resident, or be read by a later step."""
    view = tensor.view()
    view.flags.writeable = False
    return view


def line_within(frames: Iterable[tuple[FrameType, int]], folder: Path) -> str:
    """Name the last of some frames that is in one of a folder's files."""
    found = "an unknown line"
    for frame, number in frames:
        file = Path(frame.f_code.co_filename)
        if file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts:
            found = f"{file.relative_to(folder)}, line {number}"
    return found


def line_of(error: BaseException, folder: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}, line {error.lineno}"
    return line_within(traceback.walk_tb(error.__traceback__), folder)


def import_failure(error: BaseException, folder: Path) -> str:
    """Describe an error of an import. No caller's values are in it, so it may be shown whole."""
    return f"{type(error).__name__} at {line_of(error, folder)}: {error}"


def error_for_caller(what: str, error: BaseException, folder: Path) -> Exception:
    """Return what a request is to get for an error that users' code has raised."""
    for raised, ours in _PASSED_ON.items():
        if isinstance(error, raised):
            return ours(str(error))
    failure = CodeError(f"{what} raised {type(error).__name__} at {line_of(error, folder)}; the log has the traceback")
    failure.__cause__ = error
    return failure
