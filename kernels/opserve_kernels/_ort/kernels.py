"""The ONNX Runtime kernel of every op."""

from collections.abc import Callable
from functools import partial

from opserve_kernels._ort import elementwise, glue, indexing, tables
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
    "add": partial(glue.arithmetic, "Add"),
    "subtract": partial(glue.arithmetic, "Sub"),
    "multiply": partial(glue.arithmetic, "Mul"),
    "divide": partial(glue.arithmetic, "Div"),
    "where": glue.where,
    "matmul": glue.matmul,
    "sigmoid": plain(glue.sigmoid_graph),
    "softmax": partial(glue.along_axis, glue.softmax_graph),
    "normalize": partial(glue.along_axis, glue.normalize_graph),
    "concat": glue.concat,
    "cast": glue.cast,
    "reshape": glue.reshape,
    "transpose": glue.transpose,
    "unsqueeze": glue.reshape,
    "nonzero": plain(glue.nonzero_graph),
}
