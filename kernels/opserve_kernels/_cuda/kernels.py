"""The `cuda` kernel of every op that has one."""

from collections.abc import Callable
from functools import partial

from opserve_kernels._cuda import elementwise, indexing, maps, moving, runs
from opserve_kernels._cuda.matmul import matmul
from opserve_kernels._cuda.nearest import search_together
from opserve_kernels._cuda.reduce import reduce, reduce_middle
from opserve_kernels._cuda.scan import cumsum
from opserve_kernels._cuda.softmax import scale_lines
from opserve_kernels._cuda.sorting import isin
from opserve_kernels._cuda.top_k import top_k
from opserve_kernels._search import search_alone


def _by_struct(launcher: Callable[..., None], *ops: str, prefix: str = "") -> dict[str, Callable[..., None]]:
    """Return the kernels of ops whose C++ struct is the op's name in CamelCase: `FloorDivide` for `floor_divide`."""
    return {prefix + op: partial(launcher, op.title().replace("_", "")) for op in ops}


KERNELS: dict[str, Callable[..., None]] = {
    **_by_struct(reduce, "max", "min", "sum", "mean", "prod", "all", "any"),
    "argmax": partial(reduce_middle, "ArgMax"),
    "argmin": partial(reduce_middle, "ArgMin"),
    "top_k": top_k,
    "cumsum": cumsum,
    **{f"segment_{mode}": partial(runs.segment, mode) for mode in ("sum", "mean", "min", "max")},
    "segment_softmax": runs.segment_softmax,
    **_by_struct(elementwise.compare, "equal", "not_equal", "less_equal"),
    "less_than": partial(elementwise.compare, "Less"),
    "greater_than": partial(elementwise.compare_swapped, "Less"),
    "greater_equal": partial(elementwise.compare_swapped, "LessEqual"),
    "equal_all": partial(elementwise.compare, "Equal", is_verdict=True),
    "isclose": partial(elementwise.closeness, False),
    "allclose": partial(elementwise.closeness, True),
    **_by_struct(elementwise.logical, "and", "or", "xor", prefix="logical_"),
    "logical_not": elementwise.logical_not,
    **_by_struct(elementwise.bitwise, "and", "or", "xor", prefix="bitwise_"),
    "bitwise_not": elementwise.bitwise_not,
    "is_empty": elementwise.is_empty,
    "gather": indexing.gather,
    "take_along_axis": indexing.take_along_axis,
    "gather_nd": indexing.gather_nd,
    "scatter_nd": runs.scatter_nd,
    "scatter_nd_add": runs.scatter_nd_add,
    "scatter_nd_update": indexing.scatter_nd_update,
    "embedding_bag": runs.embedding_bag,
    "nearest": partial(search_alone, search_together),
    **_by_struct(elementwise.binary, "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"),
    **_by_struct(elementwise.binary, "maximum", "minimum"),
    **_by_struct(elementwise.unary, "abs", "sqrt", "exp", "log", "sigmoid"),
    "round": elementwise.round_to_whole,
    "clip": elementwise.clip,
    "where": elementwise.where,
    "matmul": matmul,
    **_by_struct(scale_lines, "softmax", "log_softmax", "normalize"),
    **dict.fromkeys(("cast", "reshape", "squeeze", "unsqueeze"), maps.cast),
    "concat": moving.concat,
    "transpose": moving.transpose,
    "slice": moving.slice_of,
    "pad": moving.pad,
    "shape_of": moving.shape_of,
    "nonzero": moving.nonzero,
    "full": moving.full,
    "arange": moving.arange,
    "isin": isin,
}
