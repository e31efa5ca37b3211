"""Parameters that steer a request, as opposed to the arguments of its op or model."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from opserve._core.messages import Request
from opserve._errors import DeadlineError, RequestCancelledError
from opserve_kernels._backends import backend_named
from opserve_kernels._catalogue.parameters import BOOLEAN, FLOAT, INTEGER, Parameter
from opserve_kernels._errors import InvalidArgumentError, show

# The protocol reserves these, and Triton's prefix. They are accepted.
_PROTOCOL = frozenset(
    {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers", "binary_data_output"}
)


_IF_VERSION = Parameter("if_version", INTEGER, None, "")
_TIMEOUT = Parameter("timeout", FLOAT, None, "")
_FUSE = Parameter("opserve_fuse", BOOLEAN, True, "")


class Controls(NamedTuple):
    backend: str | None
    out: str | None  # the resident tensor to store the result as
    if_version: int | None
    fuse: bool
    deadline: float | None  # on the monotonic clock
    is_cancelled: Callable[[], bool]

    def check_active(self) -> None:
        """Call after any wait, before work begins."""
        if self.is_cancelled():
            raise RequestCancelledError
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise DeadlineError("the request's timeout passed before this work began")


def resident_name(value: object) -> str | None:
    """The name in "@name"."""
    return value[1:] if isinstance(value, str) and value.startswith("@") else None


def out_name(value: object) -> str | None:
    if value is not None and resident_name(value) is None:
        raise InvalidArgumentError(f'out must name a resident tensor, as "@name", not {show(value)}')
    return resident_name(value)


def expected_version(value: object) -> int | None:
    version: int | None = None if value is None else _IF_VERSION.read(value)
    if version is not None and version < 0:
        raise InvalidArgumentError(f"if_version must not be negative, but is {version}")
    return version


def split_controls(request: Request) -> tuple[Controls, dict[str, Any]]:
    """The controls, and the parameters that are left."""
    parameters = request.parameters
    rest = {
        name: value
        for name, value in parameters.items()
        if name not in _PROTOCOL and not name.startswith("triton_") and value is not None
    }
    if resident_name(rest.get("content_type")) is None:  # MLServer's clients send it, to name a codec.
        rest.pop("content_type", None)
    fuse = _FUSE.read(rest.pop(_FUSE.name)) if _FUSE.name in rest else True
    for name in rest:
        if name.startswith("opserve_"):
            raise InvalidArgumentError(f"this release has no control {show(name)}")
    backend = backend_named(rest.pop("backend")) if "backend" in rest else None
    out, if_version = out_name(rest.pop("out", None)), expected_version(rest.pop("if_version", None))
    microseconds = _TIMEOUT.read(parameters["timeout"]) if parameters.get("timeout") else 0
    if microseconds < 0:
        raise InvalidArgumentError(f"timeout must not be negative, but is {microseconds}")
    deadline = request.received_at + microseconds / 1e6 if microseconds else None
    controls = Controls(backend, out, if_version, fuse, deadline, request.is_cancelled)
    controls.check_active()
    return controls, rest
