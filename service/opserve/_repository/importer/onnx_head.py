"""Adds pooling and Dense layers to an ONNX graph, so that only one vector for each row leaves it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opserve._repository.importer.graph import EMBEDDING
from opserve._repository.importer.source import CannotImportError, Module, Source
from opserve._storage.formats.safetensors import read_entries, span_of
from opserve_kernels._api import FP32, Array

_ACTIVATIONS = {"Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "Identity": "Identity"}
_DENSE_SETTINGS = {"in_features", "out_features", "bias", "activation_function"}
_MIN_OPSET = 11
_AXES_AS_INPUT = 13  # From this opset on, the axes of Unsqueeze and ReduceSum are inputs.


def _read_weights(source: Source, name: str) -> dict[str, Array]:
    data = memoryview(source.file(name).read_bytes())
    entries, data_start = read_entries(data)
    spans = {key: span_of(entry, data_start) for key, entry in entries.items()}
    return {
        key: np.frombuffer(data[s.start : s.end], s.dtype).reshape(s.shape).astype(FP32) for key, s in spans.items()
    }


class Head:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        if self._opset < _MIN_OPSET:
            raise CannotImportError(f"its ONNX file has opset {self._opset}, and pooling needs {_MIN_OPSET} or later")

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"opserve.{op}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _constant(self, value: Array) -> str:
        name = f"opserve.constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _along(self, op: str, x: str, axis: int, **attributes: Any) -> str:
        if self._opset < _AXES_AS_INPUT:
            return self._node(op, x, axes=[axis], **attributes)
        return self._node(op, x, self._constant(np.array([axis], np.int64)), **attributes)

    def as_fp32(self, x: str) -> str:
        return self._node("Cast", x, to=TensorProto.FLOAT)

    def pooled(self, hidden: str, mask: str | None, mode: str) -> str:
        """Pool in FP32. Without a `mask`, every position counts."""
        if mode == "cls":
            return self.as_fp32(self._node("Gather", hidden, self._constant(np.array(0, np.int64)), axis=1))
        hidden = self.as_fp32(hidden)
        if mask is None:
            return self._node("GlobalAveragePool", self._node("Transpose", hidden, perm=[0, 2, 1]))
        weights = self._along("Unsqueeze", self.as_fp32(mask), 2)
        count = self._along("ReduceSum", weights, 1, keepdims=0)
        if mode == "last":
            ordinals = self._node("CumSum", weights, self._constant(np.array(1, np.int64)))
            is_before_last = self._node("Less", ordinals, self._along("Unsqueeze", count, 2))
            weights = self._node("Mul", weights, self.as_fp32(self._node("Not", is_before_last)))
        total = self._along("ReduceSum", self._node("Mul", hidden, weights), 1, keepdims=0)
        if mode == "last":
            return total
        return self._node("Div", total, self._node("Max", count, self._constant(np.array(1, FP32))))

    def dense(self, x: str, source: Source, module: Module) -> tuple[str, int]:
        """Also return the width of the result."""
        config = source.json(module.file("config.json"))
        for name, value in config.items():
            if name not in _DENSE_SETTINGS and value not in (None, False, "sentence_embedding"):
                raise CannotImportError(f"its module {module.folder} sets {name}, which is not known here")
        activation = config.get("activation_function", "torch.nn.Tanh")
        op = _ACTIVATIONS.get(activation.rpartition(".")[2]) if activation.startswith("torch.") else None
        if op is None:
            raise CannotImportError(
                f"its module {module.folder} has the activation {activation}, which is not known here"
            )
        weights = _read_weights(source, module.file("model.safetensors"))
        x = self._node("MatMul", x, self._constant(np.ascontiguousarray(weights["linear.weight"].T)))
        if config.get("bias", True):
            x = self._node("Add", x, self._constant(weights["linear.bias"]))
        return self._node(op, x), len(weights["linear.weight"])

    def give(self, x: str, width: int | str | None) -> None:
        """Make a value the output `EMBEDDING`."""
        rows = self._graph.input[0].type.tensor_type.shape.dim[0].dim_param or None
        self._graph.node.append(helper.make_node("Flatten", [x], [EMBEDDING], axis=1))
        self._graph.output.append(helper.make_tensor_value_info(EMBEDDING, TensorProto.FLOAT, [rows, width]))


def ops_between(model: onnx.ModelProto, starts: Sequence[str], end: str) -> set[str]:
    """Return the kinds of node that lead to the value `end` from any of `starts`."""
    reached = set(starts)
    following = []
    for node in model.graph.node:
        if not reached.isdisjoint(node.input):
            reached.update(node.output)
            following.append(node)
    needed = {end}
    kinds = set()
    for node in reversed(following):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            kinds.add(node.op_type)
    return kinds
