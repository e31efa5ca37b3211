"""Ops that reduce the rows that share an id."""

from functools import partial

from opserve_kernels._catalogue.declaration import UNKNOWN, Bounds, Op, Plan, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import INTEGER, Parameter
from opserve_kernels._catalogue.reductions import ORDERED, require_exact_mean
from opserve_kernels._datatypes import BOOL, EVERY, INDICES, DType
from opserve_kernels._errors import InvalidArgumentError


def segment_rule(mode: str, data: TensorOrSpec, segment_ids: TensorOrSpec, num_segments: int | None) -> Plan:
    if not data.shape:
        raise InvalidArgumentError("data must have rank 1 or more, not 0")
    if segment_ids.shape != data.shape[:1]:
        raise InvalidArgumentError(
            f"segment_ids must have shape [{data.shape[0]}], one id for each row, not {list(segment_ids.shape)}"
        )
    if num_segments is None:
        num_segments = UNKNOWN if isinstance(segment_ids, TensorSpec) else int(segment_ids.max(initial=-1)) + 1
    elif num_segments < 0:
        raise InvalidArgumentError(f"num_segments must not be negative, but is {num_segments}")
    if mode == "mean":
        require_exact_mean(data.dtype, data.shape[0])
    return Plan(
        TensorSpec(data.dtype, (num_segments, *data.shape[1:])),
        bounds=(Bounds("segment_ids", (num_segments,), wraps=False),),
        constant=None if data.shape[0] else 0,
    )


def _segment(mode: str, what: str, datatypes: frozenset[DType]) -> Op:
    return Op(
        f"segment_{mode}",
        f"The {what} of the rows that share an id. An empty segment is 0.",
        (Tensor("data", datatypes - {BOOL}), Tensor("segment_ids", INDICES)),
        (Parameter("num_segments", INTEGER, None, "The number of rows in the result. Absent: the largest id + 1."),),
        partial(segment_rule, mode),
        example={"data": [[1.0, 2.0], [3.0, 4.0], [5.0, 0.0]], "segment_ids": [0, 0, 1]},
    )


OPS = (
    _segment("sum", "sum", EVERY),
    _segment("mean", "mean", EVERY),
    _segment("min", "minimum", ORDERED),
    _segment("max", "maximum", ORDERED),
)
