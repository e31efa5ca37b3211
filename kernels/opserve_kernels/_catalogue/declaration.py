"""The types that declare an op, and the plan that its shape rule returns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.parameters import Parameter
from opserve_kernels._cost import FREE, Cost
from opserve_kernels._datatypes import EVERY, FP32, FP64, INTEGERS, Array, DType, Shape

UNKNOWN = -1  # A shape rule gives this for a size that depends on values, when it has only a `TensorSpec`.
# NumPy and PyTorch have these other names for an argument.
_SPELLINGS = {
    "dims": ("axis", "dim"),
    "axis": ("dim",),
    "keep_dim": ("keepdim", "keepdims"),
    "index": ("indices",),
    "indices": ("index",),
}


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


TensorOrSpec: TypeAlias = TensorSpec | Array


class ScalarRule(Enum):
    """The rule for the datatype of a bare number that is given in place of a tensor."""

    ALONE = auto()  # The number becomes INT64, FP64 or BOOL.
    COMPARED = auto()  # The number is rounded to its partner's type if that is a float, and otherwise keeps its value.
    FITTED = auto()  # The number takes its partner's type, and must fit it.


@dataclass(frozen=True)
class Tensor:
    """One tensor argument of an op."""

    name: str
    datatypes: frozenset[DType] = EVERY
    scalar_rule: ScalarRule = ScalarRule.ALONE
    partner: str | None = None  # A bare number's type depends on the argument with this name.
    typed_like: str | None = None  # A list takes the type of the argument with this name.
    optional: bool = False
    list_type: DType | None = None  # A list takes this type, since the op would refuse its own.
    decides_shape: bool = False  # Its values may decide a size of the result.

    @property
    def is_index(self) -> bool:
        return self.datatypes == INTEGERS


class Bounds(NamedTuple):
    """The valid ranges of an index tensor, as one size for each coordinate along its last axis."""

    tensor: str
    sizes: Shape
    wraps: bool = True  # If this is true, indices in [-size, -1] count from the end.
    padding: int | None = None  # This index marks padding, so it may be out of range.


class Offsets(NamedTuple):
    """A rule for a tensor of offsets that divide `length` items into parts. They start at 0 and never decrease."""

    tensor: str
    length: int


class Fits(NamedTuple):
    """A rule for a tensor of floats: once truncated, each value must lie in the range of an integer type."""

    tensor: str
    dtype: DType


class Nonzero(NamedTuple):
    """A rule for a tensor of integer divisors: none may be zero."""

    tensor: str


class NotNegative(NamedTuple):
    """A rule for a tensor of integers, such as exponents: none may be negative."""

    tensor: str


ValueRule: TypeAlias = Bounds | Offsets | Fits | Nonzero | NotNegative


class Plan(NamedTuple):
    """What a shape rule returns for a valid call: the result's type and shape, and how to check and compute it."""

    out: TensorSpec
    settings: Mapping[str, Any] = {}  # The kernel gets these normalised parameters.
    bounds: tuple[ValueRule, ...] = ()
    constant: float | None = None  # If the op has no values to read, this fills the result and no kernel runs.
    # If the op works through a tensor larger than its result, that must fit in memory too, which limits the run time.
    intermediate: TensorSpec | None = None
    extra_outputs: tuple[TensorSpec, ...] = ()  # These follow `out` in an op with several outputs.
    # `bind` fills in the rest.
    cost: Cost = FREE
    from_values: Callable[[Mapping[str, Any]], "Plan"] | None = None  # This plans again, to learn an unknown size.


class RowUpdate(NamedTuple):
    """A declaration that an op changes only some rows of the tensor that it mutates. The fields are argument names.

    The op's native kernel must accept that tensor as its output, so a write to a large table costs only those rows.
    """

    coordinates: str
    values: str


@dataclass(frozen=True, eq=False)
class Op:
    """An op's declaration. Its rule takes the arguments by name, and its kernels take outputs, tensors and settings.

    If only the work itself can tell a size, the rule leaves it `UNKNOWN`. The kernel then returns the outputs.
    """

    name: str
    doc: str
    tensors: tuple[Tensor, ...]
    parameters: tuple[Parameter, ...]
    rule: Callable[..., Plan]
    example: Mapping[str, Any] = field(kw_only=True)  # The docs and the warm-up use these arguments.
    aliases: tuple[str, ...] = ()
    outputs: tuple[str, ...] = field(default=("out",), kw_only=True)
    cost: Callable[[Mapping[str, TensorSpec], Plan], Cost] = field(default=costs.one_pass, kw_only=True)
    mutates: str | None = None  # Naming a tensor gives the op a variant, ending in "_", whose result replaces it.
    row_update: RowUpdate | None = None
    # These argument names mean something else in another library, so each is refused with its advice.
    false_friends: Mapping[str, str] = field(default_factory=dict)
    # A plug-in has this in place of kernels, and runs on `native`. Only its run tells its outputs' types and shapes.
    function: Callable[..., list[Array]] | None = field(default=None, kw_only=True)

    @property
    def datatypes(self) -> frozenset[DType]:
        """Return the datatypes of the op's data, not of its indices. An op without data gives those it can make."""
        for tensor in self.tensors:
            if not tensor.is_index:
                return tensor.datatypes
        for parameter in self.parameters:
            if parameter.kind.datatypes:
                return parameter.kind.datatypes
        return EVERY

    def example_in_fp32(self) -> dict[str, Any]:
        """Return the example with its float tensors as FP32, which callers usually send."""
        example = dict(self.example)
        for name in self.tensor_names:
            if name in example:
                tensor = np.asarray(example[name])
                if tensor.dtype == FP64:
                    example[name] = tensor.astype(FP32)
        return example

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors)

    @cached_property
    def index_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors if tensor.is_index)

    @cached_property
    def shape_deciders(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.tensors if tensor.decides_shape)

    @cached_property
    def argument_names(self) -> tuple[str, ...]:
        return (*self.tensor_names, *(parameter.name for parameter in self.parameters))

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Map each alternative name of an argument to its declared name."""
        others = {other: name for name in self.argument_names for other in _SPELLINGS.get(name, ())}
        return {
            other: name for other, name in others.items() if other not in (*self.false_friends, *self.argument_names)
        }


class OpVariant(NamedTuple):
    """One name of an op: its own name, an alias, or the in-place variant of either."""

    name: str
    op: Op
    mutates: str | None  # This is set only for an in-place variant.

    @property
    def doc(self) -> str:
        if self.mutates:
            return f"`{self.op.name}` in place: `{self.mutates}` becomes the result."
        return self.op.doc if self.name == self.op.name else f"An alias of `{self.op.name}`."
