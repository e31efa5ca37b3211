"""The ONNX Runtime kernel of every op that a graph can express."""

from collections.abc import Callable
from functools import partial

from opserve_kernels._ort import along_axis, arithmetic, casting, elementwise, indexing, moving, tables
from opserve_kernels._ort.elementwise import plain
from opserve_kernels._ort.reduce import reduce, search, top_k
from opserve_kernels._ort.segment import segment

_CONNECTIVES = ("and", "or", "xor", "not")

KERNELS: dict[str, Callable[..., None]] = {
    **{name: partial(reduce, name) for name in ("max", "min", "sum", "mean", "prod", "all", "any")},
    "argmax": partial(search, "max"),
    "argmin": partial(search, "min"),
    **{f"segment_{name}": partial(segment, name) for name in ("sum", "mean", "min", "max")},
    "equal": plain(elementwise.compare, "Equal"),
    "not_equal": plain(elementwise.not_equal),
    "less_than": plain(elementwise.compare, "Less"),
    "less_equal": plain(elementwise.compare, "LessOrEqual"),
    "greater_than": plain(elementwise.compare, "Greater"),
    "greater_equal": plain(elementwise.compare, "GreaterOrEqual"),
    "equal_all": elementwise.equal_all,
    "isclose": partial(elementwise.closeness, False),
    "allclose": partial(elementwise.closeness, True),
    **{f"logical_{name}": plain(elementwise.logical, name.title()) for name in _CONNECTIVES},
    **{f"bitwise_{name}": plain(elementwise.bitwise, name.title()) for name in _CONNECTIVES},
    "is_empty": elementwise.is_empty,
    "gather": indexing.gather,
    "gather_nd": indexing.gather_nd,
    "scatter_nd": indexing.scatter_nd,
    "scatter_nd_add": indexing.scatter_nd_add,
    "embedding_bag": tables.embedding_bag,
    "scatter_nd_update": indexing.scatter_nd_update,
    "full": tables.full,
    "top_k": top_k,
    "take_along_axis": indexing.take_along_axis,
    "cumsum": partial(along_axis.along_axis, along_axis.cumsum_graph),
    "add": partial(arithmetic.arithmetic, "Add"),
    "subtract": partial(arithmetic.arithmetic, "Sub"),
    "multiply": partial(arithmetic.arithmetic, "Mul"),
    "divide": partial(arithmetic.arithmetic, "Div"),
    "floor_divide": partial(arithmetic.in_working_type, partial(arithmetic.division_graph, False)),
    "remainder": partial(arithmetic.in_working_type, partial(arithmetic.division_graph, True)),
    "pow": partial(arithmetic.in_working_type, arithmetic.power_graph),
    "maximum": partial(arithmetic.extreme, "Greater"),
    "minimum": partial(arithmetic.extreme, "Less"),
    "clip": arithmetic.clip,
    **{name: plain(arithmetic.unary_graph, name.title()) for name in ("abs", "round", "sqrt", "exp", "log")},
    "sigmoid": plain(arithmetic.sigmoid_graph),
    "where": casting.where,
    "cast": casting.cast,
    "matmul": casting.matmul,
    "softmax": partial(along_axis.along_axis, along_axis.softmax_graph),
    "log_softmax": partial(along_axis.along_axis, along_axis.log_softmax_graph),
    "normalize": partial(along_axis.along_axis, along_axis.normalize_graph),
    "segment_softmax": along_axis.segment_softmax,
    **dict.fromkeys(("reshape", "squeeze", "unsqueeze"), moving.reshape),
    "concat": moving.concat,
    "transpose": moving.transpose,
    "slice": moving.slice_of,
    "pad": moving.pad,
    "shape_of": moving.shape_of,
    "arange": moving.arange,
    "nonzero": plain(casting.nonzero_graph),
}
