"""A pipeline's JSON, checked for its form. What its names refer to is left to `linking`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opserve._models.signature import Port
from opserve_client._wire.messages import datatype_named, named_entries
from opserve_client._wire.tensors import WireError
from opserve_kernels._catalogue.parameters import INTEGER_LIST, Parameter
from opserve_kernels._errors import InvalidArgumentError, TooLargeError, show, suggest

MAX_STEPS = 256
_FORMAT = 1
_STEP_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_SHAPE = Parameter("shape", INTEGER_LIST, None, "")


class StepDefinition(NamedTuple):
    name: str
    op: str | None
    model: str | None
    version: str | None
    args: Mapping[str, Any]


class Definition(NamedTuple):
    inputs: Sequence[Port] | None
    steps: Sequence[StepDefinition]
    outputs: Mapping[str, Any]


def _object(what: str, value: Any, members: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{what} must be an object, not {show(value)}")
    for member in value:
        if members and member not in members:
            raise InvalidArgumentError(f"{what} has no member {show(member)}{suggest(member, members)}")
    return value


def _port(entry: dict[str, Any]) -> Port:
    try:
        _object("it", entry, ("name", "datatype", "shape"))
        shape = _SHAPE.read(entry.get("shape"))
        if any(size < -1 for size in shape):
            raise InvalidArgumentError(f"shape must hold sizes, or -1 for any, not {list(shape)}")
        return Port(entry["name"], datatype_named(entry.get("datatype")), tuple(None if n < 0 else n for n in shape))
    except (InvalidArgumentError, WireError) as error:
        raise InvalidArgumentError(f"input {show(entry['name'])}: {error}") from None


def _step(position: int, entry: Any) -> StepDefinition:
    name = entry.get("name") if isinstance(entry, dict) else None
    if not isinstance(name, str) or not _STEP_NAME.fullmatch(name):
        raise InvalidArgumentError(f"steps[{position}] needs a name that matches {_STEP_NAME.pattern}: {show(entry)}")
    what = f"step {name!r}"
    _object(what, entry, ("name", "op", "model", "version", "args"))
    op, model, version = entry.get("op"), entry.get("model"), entry.get("version")
    if {type(op), type(model)} != {str, type(None)} or (op is not None and version is not None):
        raise InvalidArgumentError(f"{what} needs either an op, or a model and perhaps its version")
    args = _object(f"args of {what}", entry.get("args", {}))
    return StepDefinition(name, op, model, None if version is None else str(version), args)


def read_definition(document: Any) -> Definition:
    version = _object("a pipeline", document).get("format", _FORMAT)
    if version != _FORMAT or isinstance(version, bool):
        raise InvalidArgumentError(f"this release reads pipelines of format {_FORMAT}, not {show(version)}")
    steps = _object("a pipeline", document, ("format", "inputs", "steps", "outputs")).get("steps")
    if not isinstance(steps, list):
        raise InvalidArgumentError(f"a pipeline's steps must be a list, not {show(steps)}")
    if len(steps) > MAX_STEPS:
        raise TooLargeError(f"the pipeline has {len(steps)} steps; the limit is {MAX_STEPS}")
    return Definition(
        [_port(entry) for entry in named_entries(document, "inputs").values()] if "inputs" in document else None,
        [_step(position, entry) for position, entry in enumerate(steps)],
        _object("a pipeline's outputs", document.get("outputs", {})),
    )
