from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve_kernels._datatypes import FP32, HALVES, Array

_RENAMED = {"less_than": "less", "greater_than": "greater", "equal_all": "array_equal"}


def _top_values(x: Array, k: int) -> Array:
    return np.sort(np.partition(x, -k)[..., -k:])[..., ::-1]


def _by_runs(ufunc: np.ufunc, data: Array, ids: Array, count: int) -> Array:
    return np.asarray(ufunc.reduceat(data, ids.searchsorted(np.arange(count))))


def _by_scatter(ufunc: np.ufunc, data: Array, ids: Array, count: int) -> Array:
    out = np.full((count, *data.shape[1:]), 0 if ufunc is np.add else -np.inf, data.dtype)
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
    totals = (powers := np.exp(shifted)).sum(axis, keepdims=True)
    return np.asarray(powers / totals if op == "softmax" else shifted - np.log(totals), x.dtype)


def calls(op: str, a: dict[str, Any]) -> list[Callable[[], Any]]:
    x: Any = a.get("x")
    if "dims" in a or op.startswith("arg"):
        # Summed in their own type, halves give a wrong answer.
        wide = {"dtype": FP32} if op in ("sum", "mean") and x.dtype in HALVES else {}
        return [partial(getattr(x, op), a.get("dims", a.get("axis")), **wide)]
    if op.startswith("segment"):
        operands = np.add if op == "segment_sum" else np.maximum, a["data"], a["segment_ids"], a["num_segments"]
        is_sorted = (np.diff(a["segment_ids"]) >= 0).all()
        return [partial(_by_runs if is_sorted else _by_scatter, *operands)]
    if op.startswith("scatter"):
        return [partial(_scatter, op, x, a["index"][:, 0], a["updates"])]
    match op:
        case "top_k":
            return [partial(_top_values, x, a["k"])]
        case "softmax" | "log_softmax" | "normalize":
            return [partial(_along_axis, op, x, a["axis"])]
        case "sigmoid":
            return [lambda: 1 / (1 + np.exp(-x))]
        case "cast":
            return [partial(x.astype, a["datatype"])]
        case "transpose":
            return [x.transpose(a["perm"]).copy]
        case "gather":
            return [partial(x.take, a["indices"], a["axis"])]
        case "gather_nd":
            return [lambda: x[a["index"][:, 0], a["index"][:, 1]]]
        case "embedding_bag":
            return [lambda: x.take(a["indices"].reshape(len(a["offsets"]), -1), 0).sum(1, dtype=FP32)]
    return [partial(getattr(np, _RENAMED.get(op, op)), *a.values())]
