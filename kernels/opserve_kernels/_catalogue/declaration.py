"""What an op's declaration holds, and what its shape rule returns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from opserve_kernels._catalogue.parameters import Parameter
from opserve_kernels._datatypes import EVERY, INDICES, Array, DType, Shape

UNKNOWN = -1  # A size that only the values can tell. A rule gives it when it has a `TensorSpec` in their place.


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


TensorOrSpec: TypeAlias = TensorSpec | Array


class ScalarRule(Enum):
    """What a bare number becomes when it is given for a tensor."""

    ALONE = auto()  # INT64, FP64 or BOOL
    COMPARED = auto()  # rounded to a float partner's type; otherwise it keeps its value
    FITTED = auto()  # takes its partner's type, and must fit


@dataclass(frozen=True)
class Tensor:
    """One tensor argument of an op."""

    name: str
    datatypes: frozenset[DType] = EVERY
    scalar_rule: ScalarRule = ScalarRule.ALONE
    partner: str | None = None  # the argument whose type a bare number goes by
    typed_like: str | None = None  # the argument whose type a list takes
    optional: bool = False

    @property
    def is_index(self) -> bool:
        return self.datatypes == INDICES


class Bounds(NamedTuple):
    """The ranges that an index tensor must keep to: one size for each coordinate along its last axis."""

    tensor: str
    sizes: Shape
    wraps: bool = True  # whether [-size, -1] counts from the end


class Offsets(NamedTuple):
    """A tensor of where the parts of some `length` items begin: from 0, and never falling."""

    tensor: str
    length: int


class Plan(NamedTuple):
    """A shape rule's verdict on a valid call."""

    out: TensorSpec
    settings: Mapping[str, Any] = {}  # the parameters in their normal form, for the kernel
    bounds: tuple[Bounds | Offsets, ...] = ()
    constant: float | None = None  # every element of the result, when there are no values to read
    intermediate: TensorSpec | None = (
        None  # a larger tensor that the work spans; it must fit too, which bounds the time
    )
    check_values: Callable[[Mapping[str, Array]], None] | None = None  # any other check that needs the tensors' values
    extra_outputs: tuple[TensorSpec, ...] = ()  # the outputs after the first


class RowUpdate(NamedTuple):
    """Says that an op changes only some rows of the tensor that it mutates, and names the arguments that say how.

    Its native kernel must accept that tensor itself as the output. A write to a large table then costs only those rows.
    """

    coordinates: str
    values: str


@dataclass(frozen=True, eq=False)
class Op:
    """An op, declared once. Its rule takes the arguments by name; its kernels take outputs, tensors and settings."""

    name: str
    doc: str
    tensors: tuple[Tensor, ...]
    parameters: tuple[Parameter, ...]
    rule: Callable[..., Plan]
    example: Mapping[str, Any] = field(kw_only=True)  # for the docs and the warm-up
    aliases: tuple[str, ...] = ()
    outputs: tuple[str, ...] = field(default=("out",), kw_only=True)
    mutates: str | None = None  # Naming a tensor gives the op a variant, ending in "_", whose result replaces it.
    row_update: RowUpdate | None = None

    @property
    def datatypes(self) -> frozenset[DType]:
        """The types that the op takes for its data."""
        return next((tensor.datatypes for tensor in self.tensors if not tensor.is_index), EVERY)

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors)

    @cached_property
    def index_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors if tensor.is_index)

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        return (*self.tensor_names, *(parameter.name for parameter in self.parameters))


class OpVariant(NamedTuple):
    """A name that an op answers to: its own, an alias, or an in-place form of either."""

    name: str
    op: Op
    mutates: str | None  # This is set only for an in-place variant.

    @property
    def doc(self) -> str:
        if self.mutates:
            return f"`{self.op.name}` in place: `{self.mutates}` becomes the result."
        return self.op.doc if self.name == self.op.name else f"An alias of `{self.op.name}`."
