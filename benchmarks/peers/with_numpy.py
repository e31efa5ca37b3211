from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, HALVES, Array

_RENAMED = {"less_than": "less", "greater_than": "greater", "equal_all": "array_equal"}


def _top_values(x: Array, k: int) -> Array:
    return np.sort(np.partition(x, -k)[..., -k:])[..., ::-1]


def _reduce_sorted(ufunc: np.ufunc, data: Array, ids: Array, count: int) -> Array:
    return np.asarray(ufunc.reduceat(data, ids.searchsorted(np.arange(count))))


def _reduce_unsorted(ufunc: np.ufunc, data: Array, ids: Array, count: int) -> Array:
    identity = 0 if ufunc is np.add else -np.inf
    out = np.full((count, *data.shape[1:]), identity, data.dtype)
    ufunc.at(out, ids, data)
    return out


def _scatter(op: str, x: Array, rows: Array, updates: Array) -> Array:
    out = x if op.endswith("_") else x.copy()
    if "add" in op:
        np.add.at(out, rows, updates)
    else:
        out[rows] = updates
    return out


def _along_axis(op: str, x: Array, axis: int) -> Array:
    wide = x.astype(FP32, copy=False)
    if op == "normalize":
        return np.asarray(wide / np.linalg.norm(wide, axis=axis, keepdims=True), x.dtype)
    shifted = wide - wide.max(axis, keepdims=True)
    powers = np.exp(shifted)
    totals = powers.sum(axis, keepdims=True)
    if op == "softmax":
        return np.asarray(powers / totals, x.dtype)
    return np.asarray(shifted - np.log(totals), x.dtype)


def calls(op: str, arguments: dict[str, Any]) -> list[Callable[[], Any]]:
    x: Any = arguments.get("x")
    if "dims" in arguments or op.startswith("arg"):
        # Summing 16-bit floats in their own type gives a wrong answer.
        wide = {"dtype": FP32} if op in ("sum", "mean") and x.dtype in HALVES else {}
        axis = arguments.get("dims", arguments.get("axis"))
        return [partial(getattr(x, op), axis, **wide)]
    if op.startswith("segment"):
        ufunc = np.add if op == "segment_sum" else np.maximum
        ids = arguments["segment_ids"]
        is_sorted = (np.diff(ids) >= 0).all()
        reduce = _reduce_sorted if is_sorted else _reduce_unsorted
        return [partial(reduce, ufunc, arguments["data"], ids, arguments["num_segments"])]
    if op.startswith("scatter"):
        return [partial(_scatter, op, x, arguments["index"][:, 0], arguments["updates"])]
    match op:
        case "top_k":
            return [partial(_top_values, x, arguments["k"])]
        case "softmax" | "log_softmax" | "normalize":
            return [partial(_along_axis, op, x, arguments["axis"])]
        case "sigmoid":
            return [lambda: 1 / (1 + np.exp(-x))]
        case "cast":
            return [partial(x.astype, arguments["datatype"])]
        case "transpose":
            return [x.transpose(arguments["perm"]).copy]
        case "gather":
            return [partial(x.take, arguments["indices"], arguments["axis"])]
        case "gather_nd":
            return [lambda: x[arguments["index"][:, 0], arguments["index"][:, 1]]]
        case "embedding_bag":
            return [lambda: x.take(arguments["indices"].reshape(len(arguments["offsets"]), -1), 0).sum(1, dtype=FP32)]
    return [partial(getattr(np, _RENAMED.get(op, op)), *arguments.values())]
