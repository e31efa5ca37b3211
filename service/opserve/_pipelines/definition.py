"""A pipeline's JSON, checked for its form. What its names refer to is left to `linking`."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictBool, field_validator, model_validator

from opserve._models.signature import Port
from opserve._storage.formats.documents import Document, validate
from opserve_client._wire.messages import MAX_TENSORS, datatype_named
from opserve_kernels._api import INTEGER_LIST, InvalidArgumentError, Parameter, TooLargeError, show

MAX_STEPS = 256
_FORMAT = 1
_STEP_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_SHAPE = Parameter("shape", INTEGER_LIST, None, "")


class InputDefinition(Document):
    name: str
    datatype: Any
    shape: Any
    optional: StrictBool = False

    @cached_property
    def port(self) -> Port:
        shape = _SHAPE.read(self.shape)
        if any(size < -1 for size in shape):
            raise ValueError(f"shape must hold sizes, or -1 for any, not {list(shape)}")
        sizes = tuple(None if size < 0 else size for size in shape)
        return Port(self.name, datatype_named(self.datatype), sizes, self.optional)

    @model_validator(mode="after")
    def _check_port(self) -> Self:
        try:
            assert self.port
        except ValueError as error:
            raise ValueError(f"is not valid: {error}") from None
        return self


class StepDefinition(Document):
    name: Any = None
    op: str | None = None
    table: str | None = None  # With this, the op is one of the table's verbs.
    model: str | None = None
    version: Annotated[str | None, BeforeValidator(lambda given: None if given is None else str(given))] = None
    args: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (isinstance(self.name, str) and _STEP_NAME.fullmatch(self.name)):
            raise ValueError(f"needs a name that matches {_STEP_NAME.pattern}, not {show(self.name)}")
        if (self.op is None) == (self.model is None) or (self.op is not None and self.version is not None):
            raise ValueError("needs either an op, or a model and perhaps its version")
        if self.table is not None and self.op is None:
            raise ValueError("has a table, so it needs that table's verb as its op, and no model")
        return self


class Definition(Document):
    format: Any = _FORMAT
    inputs: list[InputDefinition] | None = Field(None, max_length=MAX_TENSORS)
    steps: list[StepDefinition]
    outputs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("inputs", mode="before")
    @classmethod
    def _null_is_empty(cls, given: Any) -> Any:
        return [] if given is None else given

    @field_validator("inputs")
    @classmethod
    def _refuse_duplicates(cls, inputs: list[InputDefinition]) -> list[InputDefinition]:
        for name, count in Counter(each.name for each in inputs).most_common(1):
            if count > 1:
                raise ValueError(f"has two that are named {show(name)}")
        return inputs

    @cached_property
    def ports(self) -> list[Port] | None:
        return None if self.inputs is None else [each.port for each in self.inputs]


def read_definition(document: Any) -> Definition:
    """Validate a pipeline. Its format comes first, since a later one may differ in any other way."""
    if isinstance(document, dict):
        version = document.get("format", _FORMAT)
        if version != _FORMAT or isinstance(version, bool):
            raise InvalidArgumentError(f"this release reads pipelines of format {_FORMAT}, not {show(version)}")
        steps = document.get("steps")
        if isinstance(steps, list) and len(steps) > MAX_STEPS:
            raise TooLargeError(f"the pipeline has {len(steps)} steps; the limit is {MAX_STEPS}")
    return validate(Definition, document, "a pipeline")


def unchecked_steps(document: Any) -> Iterator[dict[str, Any]]:
    """Yield what look like the steps of a pipeline that has not been validated. Each has a dict of `args`."""
    steps = document.get("steps") if isinstance(document, dict) else None
    if not isinstance(steps, list):
        return
    for step in steps[:MAX_STEPS]:
        if isinstance(step, dict):
            yield step if isinstance(step.get("args"), dict) else step | {"args": {}}
