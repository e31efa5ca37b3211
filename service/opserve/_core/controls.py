"""Parameters that steer a request, as opposed to the arguments of its op or model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opserve_kernels._engine import backend_named
from opserve_kernels._errors import InvalidArgumentError, show

# The protocol reserves these, and Triton's prefix. They are accepted.
_PROTOCOL = frozenset(
    {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers", "binary_data_output"}
)


class Controls(NamedTuple):
    backend: str | None = None


def split_controls(parameters: Mapping[str, Any]) -> tuple[Controls, dict[str, Any]]:
    """The controls, and the parameters that are left."""
    rest = {
        name: value
        for name, value in parameters.items()
        if name not in _PROTOCOL and not name.startswith("triton_") and value is not None
    }
    for name in rest:
        if name.startswith("opserve_"):
            raise InvalidArgumentError(f"this release has no control {show(name)}")
    return Controls(backend_named(rest.pop("backend")) if "backend" in rest else None), rest
