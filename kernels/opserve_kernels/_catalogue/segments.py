"""Ops that reduce the rows that share an id."""

from functools import partial

import numpy as np

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.declaration import UNKNOWN, Bounds, Op, Plan, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import INTEGER, Parameter, datatype_among
from opserve_kernels._catalogue.reductions import require_exact_mean
from opserve_kernels._datatypes import BOOL, COMPLEX, EVERY, FLOATS, INTEGERS, NAMES, ORDERED, DType, exact_common_type
from opserve_kernels._errors import DatatypeError, InvalidArgumentError
from opserve_kernels._placement import largest

_ANY_ID = 2**63 - 1


def widened_type(dtype: DType, wanted: DType | None) -> DType:
    """Return the type of a result. One that `output_dtype` names must hold every value of the rows' own type."""
    if wanted is None or wanted == dtype:
        return dtype
    holds_all = exact_common_type(dtype, wanted) == wanted or (dtype in COMPLEX and np.can_cast(dtype, wanted))
    if not holds_all:
        raise DatatypeError(f"output_dtype must be wider than {NAMES[dtype]}, and {NAMES[wanted]} is not")
    return wanted


def _check_ids(data: TensorOrSpec, segment_ids: TensorOrSpec, num_segments: int | None) -> None:
    if not data.shape:
        raise InvalidArgumentError("data must have rank 1 or more, not 0")
    if segment_ids.shape != data.shape[:1]:
        raise InvalidArgumentError(
            f"segment_ids must have shape [{data.shape[0]}], one id for each row, not {list(segment_ids.shape)}"
        )
    if num_segments is not None and num_segments < 0:
        raise InvalidArgumentError(f"num_segments must not be negative, but is {num_segments}")


def segment_rule(
    mode: str,
    data: TensorOrSpec,
    segment_ids: TensorOrSpec,
    num_segments: int | None,
    output_dtype: DType | None = None,
) -> Plan:
    _check_ids(data, segment_ids, num_segments)
    if num_segments is None:
        if isinstance(segment_ids, TensorSpec):
            num_segments = UNKNOWN
        else:
            num_segments = max(largest(segment_ids) + 1, 0) if data.shape[0] else 0
    if mode == "mean":
        require_exact_mean(data.dtype, data.shape[0])
    return Plan(
        TensorSpec(widened_type(data.dtype, output_dtype), (num_segments, *data.shape[1:])),
        bounds=(Bounds("segment_ids", (num_segments,), wraps=False),),
        constant=None if data.shape[0] else 0,
    )


def _softmax_rule(data: TensorOrSpec, segment_ids: TensorOrSpec, num_segments: int | None) -> Plan:
    _check_ids(data, segment_ids, num_segments)
    ids = Bounds("segment_ids", (_ANY_ID if num_segments is None else num_segments,), wraps=False)
    return Plan(TensorSpec(data.dtype, data.shape), bounds=(ids,))


OUTPUT_DTYPE = Parameter("output_dtype", datatype_among(EVERY - {BOOL}), None, "A wider datatype for the result.")
_IDS = Tensor("segment_ids", INTEGERS, decides_shape=True)
_COUNT = Parameter("num_segments", INTEGER, None, "The number of segments. Absent: the largest id + 1.")
_EXAMPLE = {"data": [[1.0, 2.0], [3.0, 4.0], [5.0, 0.0]], "segment_ids": [0, 0, 1]}


def _segment(mode: str, what: str, datatypes: frozenset[DType], *parameters: Parameter) -> Op:
    return Op(
        f"segment_{mode}",
        f"The {what} of the rows that share an id. An empty segment is 0.",
        (Tensor("data", datatypes - {BOOL}), _IDS),
        (_COUNT, *parameters),
        partial(segment_rule, mode),
        cost=costs.segments,
        example=_EXAMPLE,
    )


OPS = (
    _segment("sum", "sum", EVERY, OUTPUT_DTYPE),
    _segment("mean", "mean", EVERY),
    _segment("min", "minimum", ORDERED),
    _segment("max", "maximum", ORDERED),
    Op(
        "segment_softmax",
        "`softmax` over the rows that share an id. It has the shape of data.",
        (Tensor("data", FLOATS), _IDS),
        (_COUNT,),
        _softmax_rule,
        cost=costs.segments,
        example=_EXAMPLE,
    ),
)
