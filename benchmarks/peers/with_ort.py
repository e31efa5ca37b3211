"""Runs each case as ONNX Runtime's own node with default options. opserve's graphs are exact, and so slower."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve_kernels._datatypes import BF16, BOOL
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.runtime import onnxruntime

_ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "max": "Max", "min": "Min", "all": "Min", "any": "Max"}
_ELEMENTWISE = {
    "less_than": "Less",
    "greater_than": "Greater",
    "equal": "Equal",
    "logical_and": "And",
    "logical_not": "Not",
    "bitwise_xor": "BitwiseXor",
    "bitwise_and": "BitwiseAnd",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "exp": "Exp",
    "log": "Log",
}
_ALONG_AXIS = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "normalize": "LpNormalization"}


def _result(g: Graph, op: str, arguments: dict[str, Any], inputs: dict[str, Value]) -> Value | None:
    """Add the op's nodes to the graph and return their result, or None if ONNX has no node for the op."""
    if op in _REDUCTIONS:
        axes = [] if arguments["dims"] is None else [g.constant([arguments["dims"]])]
        x = g.cast(inputs["x"], BOOL) if op in ("all", "any") else inputs["x"]
        return g(f"Reduce{_REDUCTIONS[op]}", x, *axes, keepdims=0)
    if op in _ELEMENTWISE:
        operands = [inputs.get(name, value) for name, value in arguments.items()]
        return g(_ELEMENTWISE[op], *operands)
    if op in _ALONG_AXIS:
        return g(_ALONG_AXIS[op], inputs["x"], axis=arguments["axis"])
    if op.startswith("segment"):
        identity = 0 if op == "segment_sum" else -np.inf
        reduction = "add" if op == "segment_sum" else op.removeprefix("segment_")
        start = np.full((arguments["num_segments"], *arguments["data"].shape[1:]), identity)
        index = g("Unsqueeze", inputs["segment_ids"], g.constant([1]))
        return g("ScatterND", g.constant(start, arguments["data"].dtype), index, inputs["data"], reduction=reduction)
    match op:
        case "argmax" | "argmin":
            node_type = "ArgMax" if op == "argmax" else "ArgMin"
            return g(node_type, inputs["x"], axis=arguments["axis"] or 0, keepdims=0)
        case "top_k":
            rows = g("Reshape", inputs["x"], g.constant([-1, arguments["x"].shape[-1]]))
            positions = g.top_positions(rows, g.constant([arguments["k"]]), True)
            return g("GatherElements", rows, positions, axis=1)
        case "sigmoid":
            return g("Sigmoid", inputs["x"])
        case "where":
            return g.where(*inputs.values())
        case "cast":
            return g.cast(inputs["x"], arguments["datatype"])
        case "transpose":
            return g("Transpose", inputs["x"], perm=arguments["perm"])
        case "gather":
            return g("Gather", inputs["x"], inputs["indices"], axis=arguments["axis"])
        case "gather_nd":
            return g("GatherND", inputs["x"], inputs["index"])
        case "scatter_nd_add" | "scatter_nd_update":
            reduction = "add" if "add" in op else "none"
            return g("ScatterND", inputs["x"], inputs["index"], inputs["updates"], reduction=reduction)
    return None


def calls(op: str, arguments: dict[str, Any]) -> list[Callable[[], Any]]:
    feeds = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    g = Graph()
    inputs = {name: Value(name, value.dtype) for name, value in feeds.items()}
    result = _result(g, op, arguments, inputs)
    if result is None or any(value.dtype == BF16 for value in feeds.values()):
        return []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = 4
    model = g.serialise({name: value.dtype for name, value in feeds.items()}, result)
    try:
        session = onnxruntime.InferenceSession(model, options)
    except (_ERRORS.NotImplemented, _ERRORS.InvalidGraph):  # It has no kernel for this datatype.
        return []
    return [lambda: session.run(None, feeds)[0]]
