"""ONNX Runtime's own node for each job, with its default options: not opserve's slower, exact graphs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve_kernels._datatypes import BF16, BOOL
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.runtime import onnxruntime

_ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "max": "Max", "min": "Min", "all": "Min", "any": "Max"}
_ELEMENTWISE = {"less_than": "Less", "greater_than": "Greater", "equal": "Equal", "logical_and": "And"}
_ELEMENTWISE |= {"logical_not": "Not", "bitwise_xor": "BitwiseXor", "bitwise_and": "BitwiseAnd"}
_ELEMENTWISE |= {op: op[:3].title() for op in ("add", "subtract", "multiply", "divide", "exp", "log")}
_ALONG_AXIS = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "normalize": "LpNormalization"}


def _result(g: Graph, op: str, a: dict[str, Any], v: dict[str, Value]) -> Value | None:
    if op in _REDUCTIONS:
        axes = [] if a["dims"] is None else [g.constant([a["dims"]])]
        return g(
            f"Reduce{_REDUCTIONS[op]}", g.cast(v["x"], BOOL) if op in ("all", "any") else v["x"], *axes, keepdims=0
        )
    if op in _ELEMENTWISE:
        return g(_ELEMENTWISE[op], *(v.get(name, value) for name, value in a.items()))
    if op in _ALONG_AXIS:
        return g(_ALONG_AXIS[op], v["x"], axis=a["axis"])
    if op.startswith("segment"):
        start = np.full((a["num_segments"], *a["data"].shape[1:]), 0 if op == "segment_sum" else -np.inf)
        index = g("Unsqueeze", v["segment_ids"], g.constant([1]))
        return g(
            "ScatterND", g.constant(start, a["data"].dtype), index, v["data"], reduction=op[-3:].replace("sum", "add")
        )
    match op:
        case "argmax" | "argmin":
            return g(f"Arg{op[3:].title()}", v["x"], axis=a["axis"] or 0, keepdims=0)
        case "top_k":
            rows = g("Reshape", v["x"], g.constant([-1, a["x"].shape[-1]]))
            return g("GatherElements", rows, g.top_positions(rows, g.constant([a["k"]]), True), axis=1)
        case "sigmoid":
            return g("Sigmoid", v["x"])
        case "where":
            return g.where(*v.values())
        case "cast":
            return g.cast(v["x"], a["datatype"])
        case "transpose":
            return g("Transpose", v["x"], perm=a["perm"])
        case "gather":
            return g("Gather", v["x"], v["indices"], axis=a["axis"])
        case "gather_nd":
            return g("GatherND", v["x"], v["index"])
        case "scatter_nd_add" | "scatter_nd_update":
            return g("ScatterND", v["x"], v["index"], v["updates"], reduction="add" if "add" in op else "none")
    return None


def calls(op: str, arguments: dict[str, Any]) -> list[Callable[[], Any]]:
    feeds = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    g = Graph()
    result = _result(g, op, arguments, {name: Value(name, value.dtype) for name, value in feeds.items()})
    if result is None or any(value.dtype == BF16 for value in feeds.values()):
        return []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), 4
    model = g.serialise({name: value.dtype for name, value in feeds.items()}, result)
    try:
        session = onnxruntime.InferenceSession(model, options)
    except (_ERRORS.NotImplemented, _ERRORS.InvalidGraph):  # It has no kernel for this datatype.
        return []
    return [lambda: session.run(None, feeds)[0]]
