"""Parameters that steer a request, as opposed to the arguments of its op or model."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Request
from opserve._runtime.unknown_fields import check_content_type
from opserve_kernels._api import (
    BACKENDS,
    BOOLEAN,
    FLOAT,
    INTEGER,
    TEXT_COST,
    Backend,
    Cost,
    InvalidArgumentError,
    Parameter,
    backend_named,
    show,
)

# The protocol reserves these names. Those that start with "triton_" are ignored too.
_IGNORED = frozenset({"sequence_id", "sequence_start", "sequence_end", "priority", "headers", "binary_data_output"})
_NEVER = 1e15  # A timeout of this many microseconds is decades, and a longer one would overflow a timer.
_IF_VERSION = Parameter("if_version", INTEGER, None, "")
_TIMEOUT = Parameter("timeout", FLOAT, None, "")
_CONVERSION_PASSES = 16  # Hashing or converting a tensor takes about as long as this many passes over it.
TIMINGS = Parameter("timings", BOOLEAN, False, "Say in the header Server-Timing where the time went.")
_UNTYPED = "opserve_untyped"
_FUSE = Parameter("opserve_fuse", BOOLEAN, True, "")


CONTROL_NAMES = _IGNORED | {"backend", "out", "if_version", "timeout", "content_type", "pipeline", "output", "timings"}


class Controls(NamedTuple):
    backend: Backend | None = None
    out: str | None = None  # The result is to be stored as this resident tensor.
    if_version: int | None = None
    fuse: bool = True
    untyped: tuple[str, ...] = ()  # These inputs were plain lists, so they take a model's datatypes.


_NO_CONTROLS = Controls()


def resident_name(value: object) -> str | None:
    """Return the name in "@name", or None for any other value."""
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


def _input_names(value: object) -> tuple[str, ...]:
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise InvalidArgumentError(f"{_UNTYPED} must be a list of inputs' names, not {show(value)}")
    return tuple(value)


def split_controls(request: Request, context: RequestContext) -> tuple[Controls, dict[str, Any]]:
    """Return the controls and the parameters that are left, and give the context its deadline."""
    controls = _NO_CONTROLS
    rest = {}
    for name, value in request.parameters.items():
        if value is None or name in _IGNORED or name.startswith("triton_"):
            continue
        if name == "backend":
            controls = controls._replace(backend=backend_named(value))
        elif name == "out":
            controls = controls._replace(out=out_name(value))
        elif name == "if_version":
            controls = controls._replace(if_version=expected_version(value))
        elif name == _FUSE.name:
            controls = controls._replace(fuse=_FUSE.read(value))
        elif name == _UNTYPED:
            controls = controls._replace(untyped=_input_names(value))
        elif name == "timeout":
            _set_deadline(context, _TIMEOUT.read(value or 0))
        elif name == TIMINGS.name and resident_name(value) is None:
            context.record.wants_timings |= TIMINGS.read(value)
        elif name.startswith("opserve_"):
            raise InvalidArgumentError(f"this release has no control {show(name)}")
        elif name == "content_type" and resident_name(value) is None:  # MLServer's clients name a codec with it.
            check_content_type(value)
        else:
            rest[name] = value
    context.check_active()
    return controls, rest


def _set_deadline(context: RequestContext, microseconds: float) -> None:
    if microseconds < 0:
        raise InvalidArgumentError(f"timeout must not be negative, but is {microseconds}")
    if 0 < microseconds < _NEVER:
        own = context.record.started + microseconds / 1e6
        context.deadline = min(own, context.deadline or own)


def resident_arguments(request: Request, parameters: Mapping[str, Any], tensor_names: Iterable[str]) -> dict[str, str]:
    """Return the tensor arguments that are given as "@name", with those names."""
    for name in parameters:
        if name in request.inputs:
            raise InvalidArgumentError(f"{show(name)} is given both as an input and as a parameter")
    residents = {}
    for name in tensor_names:
        resident = resident_name(parameters.get(name))
        if resident is not None:
            residents[name] = resident
    return residents


def opens_a_device(backend: object) -> bool:
    """Return whether naming this back end would open its device, which takes seconds."""
    named = BACKENDS.get(backend.strip().lower()) if isinstance(backend, str) else None
    return named is not None and named.device_module is not None and named.opened is None


def argument_cost(request: Request, target: Hashable = None) -> Cost:
    """Estimate the reading of a request's arguments. `target` names the model whose datatypes they may take."""
    nbytes = TEXT_COST * request.text_bytes
    signature = None
    if request.raw is not None:
        nbytes += len(request.raw)
    is_untyped = _UNTYPED in request.parameters
    if is_untyped or request.idempotency_key is not None:
        tensors = list(request.inputs.values())
        if request.unnamed is not None:
            tensors.append(request.unnamed)
        nbytes += _CONVERSION_PASSES * sum(tensor.nbytes for tensor in tensors)
        if is_untyped:
            signature = hash((target, *[(tensor.dtype, tensor.shape) for tensor in tensors]))
    return Cost(nbytes, may_wait=opens_a_device(request.parameters.get("backend")), signature=signature)
