"""The `native` kernel of every op."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from opserve_kernels._native import arithmetic, elementwise, filling, gather, image_files, images, moving, scatter, sets
from opserve_kernels._native.bags import embedding_bag
from opserve_kernels._native.cumsum import cumsum
from opserve_kernels._native.maps import map_binary, map_unary
from opserve_kernels._native.matmul import matmul
from opserve_kernels._native.nearest import search_together
from opserve_kernels._native.nms import nms
from opserve_kernels._native.reduce import reduce
from opserve_kernels._native.search import search
from opserve_kernels._native.segment import segment
from opserve_kernels._native.softmax import along_axis, segment_softmax
from opserve_kernels._native.top_k import top_k
from opserve_kernels._search import search_alone


def _binary(make_step: Callable[..., Any], operation: Callable[[Any, Any], Any]) -> Callable[..., None]:
    return partial(map_binary, partial(make_step, operation))


_CONNECTIVES = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_less_than = _binary(elementwise.comparison, operator.lt)
_less_equal = _binary(elementwise.comparison, operator.le)

KERNELS: dict[str, Callable[..., Any]] = {
    **{name: partial(reduce, name) for name in ("max", "min", "sum", "mean", "prod", "all", "any")},
    "argmax": partial(search, True),
    "argmin": partial(search, False),
    **{f"segment_{name}": partial(segment, name) for name in ("sum", "mean", "min", "max")},
    "equal": _binary(elementwise.comparison, operator.eq),
    "not_equal": _binary(elementwise.comparison, operator.ne),
    "less_than": _less_than,
    "less_equal": _less_equal,
    "greater_than": lambda out, x, y: _less_than(out, y, x),
    "greater_equal": lambda out, x, y: _less_equal(out, y, x),
    "equal_all": partial(_binary(elementwise.comparison, operator.eq), conjunction=True),
    "isclose": partial(elementwise.closeness, False),
    "allclose": partial(elementwise.closeness, True),
    **{f"logical_{name}": _binary(elementwise.logical, combine) for name, combine in _CONNECTIVES.items()},
    "logical_not": partial(map_unary, elementwise.logical_not),
    **{f"bitwise_{name}": _binary(elementwise.bitwise, combine) for name, combine in _CONNECTIVES.items()},
    "bitwise_not": partial(map_unary, elementwise.bitwise_not),
    "is_empty": elementwise.is_empty,
    "gather": gather.gather,
    "gather_nd": gather.gather_nd,
    "scatter_nd": scatter.scatter_nd,
    "scatter_nd_add": scatter.scatter_nd_add,
    "embedding_bag": embedding_bag,
    "scatter_nd_update": scatter.scatter_nd_update,
    "nearest": partial(search_alone, search_together),
    "full": filling.full,
    "top_k": top_k,
    "take_along_axis": gather.take_along_axis,
    "cumsum": cumsum,
    **{name: partial(arithmetic.binary, name) for name in arithmetic.BINARY},
    **{name: partial(arithmetic.unary, name) for name in ("round", "sqrt", "exp", "log", "sigmoid")},
    "abs": arithmetic.absolute,
    "clip": arithmetic.clip,
    "where": arithmetic.where,
    "cast": arithmetic.cast,
    "matmul": matmul,
    **{name: partial(along_axis, name) for name in ("softmax", "log_softmax", "normalize")},
    "segment_softmax": segment_softmax,
    **dict.fromkeys(("reshape", "squeeze", "unsqueeze"), filling.copy),
    "concat": moving.concat,
    "transpose": moving.transpose,
    "slice": moving.slice_of,
    "pad": moving.pad,
    "shape_of": filling.shape_of,
    "arange": filling.arange,
    "nonzero": sets.nonzero,
    "isin": sets.isin,
    "searchsorted": sets.searchsorted,
    "unique": sets.unique,
    "decode_image": images.decode_image,
    "image_size": image_files.image_size,
    "resize": images.resize,
    "nms": nms,
}
