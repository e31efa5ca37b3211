"""Ops for embedding tables."""

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.axes import require_one_datatype
from opserve_kernels._catalogue.declaration import (
    UNKNOWN,
    Bounds,
    Offsets,
    Op,
    Plan,
    RowUpdate,
    ScalarRule,
    Tensor,
    TensorOrSpec,
    TensorSpec,
)
from opserve_kernels._catalogue.indexing import INDEX, TABLE, scatter_onto_rule
from opserve_kernels._catalogue.parameters import INTEGER, Parameter, word_among
from opserve_kernels._catalogue.segments import OUTPUT_DTYPE, segment_rule, widened_type
from opserve_kernels._datatypes import (
    BOOL,
    COMPLEX,
    EVERY,
    FLOATS,
    FP32,
    FP64,
    INT8,
    INT64,
    INTEGERS,
    NAMES,
    UINT8,
    DType,
)
from opserve_kernels._errors import DatatypeError, InvalidArgumentError
from opserve_kernels._placement import count_nonzero


def _bag_count(bags: int, num_segments: int | None, source: str) -> int:
    if num_segments is not None and num_segments < bags:
        raise InvalidArgumentError(f"num_segments is {num_segments}, but {source} {bags} bags")
    return num_segments or bags


def _bags_by_offsets(rows: TensorSpec, offsets: TensorOrSpec, num_segments: int | None) -> Plan:
    if len(offsets.shape) != 1:
        raise InvalidArgumentError(f"offsets must have rank 1, not shape {list(offsets.shape)}")
    bags = _bag_count(offsets.shape[0], num_segments, "offsets starts")
    out = TensorSpec(rows.dtype, (bags, *rows.shape[1:]))
    count = rows.shape[0]
    return Plan(out, bounds=(Offsets("offsets", count),), constant=None if count else 0)


def _embedding_bag_rule(
    x: TensorOrSpec,
    indices: TensorOrSpec,
    mode: str,
    num_segments: int | None,
    padding_idx: int | None,
    output_dtype: DType | None,
    segment_ids: TensorOrSpec | None = None,
    offsets: TensorOrSpec | None = None,
    weights: TensorOrSpec | None = None,
) -> Plan:
    if not x.shape or not indices.shape:
        raise InvalidArgumentError("x and indices must have rank 1 or more, not 0")
    if mode in ("min", "max") and x.dtype in COMPLEX:
        raise DatatypeError(f"mode {mode} does not take {NAMES[x.dtype]}")
    if weights is not None:
        require_one_datatype(x=x, weights=weights)
        if mode != "sum":
            raise InvalidArgumentError(f"weights needs mode sum, not {mode}")
        if weights.shape != indices.shape:
            raise InvalidArgumentError(f"weights must have shape {list(indices.shape)}, not {list(weights.shape)}")
    rows = TensorSpec(x.dtype, indices.shape + x.shape[1:])
    if segment_ids is not None and offsets is None:
        plan = segment_rule(mode, rows, segment_ids, num_segments)
    elif offsets is not None and segment_ids is None:
        plan = _bags_by_offsets(rows, offsets, num_segments)
    elif offsets is None and len(indices.shape) == 2:
        bags = _bag_count(indices.shape[0], num_segments, "indices has")
        plan = Plan(TensorSpec(x.dtype, (bags, *x.shape[1:])), constant=0 if 0 in indices.shape else None)
    else:
        raise InvalidArgumentError("embedding_bag needs either segment_ids or offsets, unless indices has rank 2")
    # People pad with -1, so a negative index must not quietly pick the last row.
    return plan._replace(
        out=plan.out._replace(dtype=widened_type(x.dtype, output_dtype)),
        settings={"mode": mode, "padding_idx": padding_idx},
        bounds=(Bounds("indices", x.shape[:1], wraps=False, padding=padding_idx), *plan.bounds),
    )


def _nearest_rule(
    x: TensorOrSpec, queries: TensorOrSpec, k: int, metric: str, mask: TensorOrSpec | None = None
) -> Plan:
    if queries.dtype not in FLOATS and queries.dtype != x.dtype:
        raise DatatypeError(f"queries must be floats or {NAMES[x.dtype]}, as the rows are, not {NAMES[queries.dtype]}")
    if len(x.shape) != 2:
        raise InvalidArgumentError(f"x must have shape [rows, width], not {list(x.shape)}")
    rows, width = x.shape
    if len(queries.shape) not in (1, 2) or queries.shape[-1] != width:
        raise InvalidArgumentError(f"queries must have shape [count, {width}] or [{width}], not {list(queries.shape)}")
    if mask is not None and mask.shape != (rows,):
        raise InvalidArgumentError(f"mask must have shape [{rows}], one for each row, not {list(mask.shape)}")
    if k < 0:
        raise InvalidArgumentError(f"k must not be negative, but is {k}")
    if mask is None:
        passing = rows
    elif isinstance(mask, TensorSpec):
        passing = UNKNOWN
    else:
        passing = count_nonzero(mask)
    shape = (*queries.shape[:-1], min(k, passing))
    return Plan(TensorSpec(FP32, shape), {"metric": metric}, extra_outputs=(TensorSpec(INT64, shape),))


_SEARCHED = FLOATS | {INT8, UINT8}
OPS = (
    Op(
        "embedding_bag",
        "The rows of x at the indices, reduced bag by bag, without the gathered rows in between.",
        (
            Tensor("x", EVERY - {BOOL}),
            Tensor("indices", INTEGERS),
            Tensor("segment_ids", INTEGERS, optional=True, decides_shape=True),
            Tensor("offsets", INTEGERS, optional=True),
            Tensor("weights", FLOATS, optional=True, typed_like="x"),
        ),
        (
            Parameter("mode", word_among("sum", "mean", "min", "max"), "sum", "How a bag's rows are reduced."),
            Parameter("num_segments", INTEGER, None, "The number of rows in the result. Absent: one for each bag."),
            Parameter("padding_idx", INTEGER, None, "An index that is left out of every bag, such as 0 or -1."),
            OUTPUT_DTYPE,
        ),
        _embedding_bag_rule,
        cost=costs.bags,
        example={"x": TABLE, "indices": [2, 0, 1], "segment_ids": [0, 0, 1]},
    ),
    Op(
        "scatter_nd_update",
        "x with the slices at the coordinates in index replaced by updates. The last duplicate wins.",
        (Tensor("x"), INDEX, Tensor("updates", EVERY, ScalarRule.FITTED, "x", typed_like="x")),
        (),
        scatter_onto_rule,
        mutates="x",
        row_update=RowUpdate("index", "updates"),
        cost=costs.scattering,
        example={"x": TABLE, "index": [[0]], "updates": [[8.0, 9.0]]},
    ),
    Op(
        "nearest",
        "The k rows of x that score best for each query, of those that the mask lets through, best first.",
        (
            Tensor("x", _SEARCHED, list_type=FP32),
            Tensor("queries", _SEARCHED, list_type=FP64),
            Tensor("mask", frozenset({BOOL}), optional=True, decides_shape=True),
        ),
        (
            Parameter("k", INTEGER, 10, "The number of rows to find. There are fewer if fewer pass the mask."),
            Parameter("metric", word_among("dot", "cosine", "l2"), "dot", "The score. `l2` is the squared distance."),
        ),
        _nearest_rule,
        outputs=("scores", "indices"),
        cost=costs.search,
        example={"x": TABLE, "queries": [1.0, -1.0], "k": 2},
    ),
)
