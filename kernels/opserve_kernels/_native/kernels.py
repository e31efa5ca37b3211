"""The `native` kernel of every op."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opserve_kernels._native import elementwise, filling, gather, glue, scatter
from opserve_kernels._native.bags import embedding_bag
from opserve_kernels._native.reduce import reduce
from opserve_kernels._native.search import search
from opserve_kernels._native.segment import segment
from opserve_kernels._native.top_k import top_k

_CONNECTIVES = ("and", "or", "xor")

KERNELS: dict[str, Callable[..., None]] = {
    **{name: partial(reduce, name) for name in ("max", "min", "sum", "mean", "prod", "all", "any")},
    "argmax": partial(search, True),
    "argmin": partial(search, False),
    **{f"segment_{name}": partial(segment, name) for name in ("sum", "mean", "min", "max")},
    **{name: partial(elementwise.map_pairs, name) for name in ("equal", "not_equal", "less_than", "less_equal")},
    "greater_than": partial(elementwise.map_swapped, "less_than"),
    "greater_equal": partial(elementwise.map_swapped, "less_equal"),
    "equal_all": partial(elementwise.every_pair, "equal"),
    "isclose": partial(elementwise.map_pairs, "isclose"),
    "allclose": partial(elementwise.every_pair, "isclose"),
    **{f"logical_{name}": partial(elementwise.map_pairs, f"logical_{name}") for name in _CONNECTIVES},
    "logical_not": elementwise.logical_not,
    **{f"bitwise_{name}": partial(elementwise.bitwise, name) for name in _CONNECTIVES},
    "bitwise_not": elementwise.bitwise_not,
    "is_empty": elementwise.is_empty,
    "gather": gather.gather,
    "gather_nd": gather.gather_nd,
    "scatter_nd": scatter.scatter_nd,
    "scatter_nd_add": scatter.scatter_nd_add,
    "embedding_bag": embedding_bag,
    "scatter_nd_update": scatter.scatter_nd_update,
    "full": filling.full,
    "top_k": top_k,
    **{name: partial(glue.arithmetic, getattr(np, name)) for name in ("add", "subtract", "multiply", "divide")},
    "where": glue.where,
    "matmul": glue.matmul,
    "sigmoid": glue.sigmoid,
    "softmax": glue.softmax,
    "normalize": glue.normalize,
    "concat": glue.concat,
    "cast": glue.cast,
    "reshape": filling.copy,
    "transpose": glue.transpose,
    "unsqueeze": filling.copy,
    "nonzero": glue.nonzero,
}
