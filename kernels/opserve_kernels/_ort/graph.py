"""A small builder for ONNX graphs whose inputs may have any shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from opserve_kernels._datatypes import BOOL, FP32, HALVES, INT64, UINT8, DType

OUTPUT = "out"
# Pinned: ONNX Runtime refuses the newest versions that the onnx package writes.
_OPSET = 21
_IR_VERSION = 10
_GIVE_BOOL = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"})
_GIVE_INT64 = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero"})


class Value(NamedTuple):
    name: str
    dtype: DType


def onnx_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Graph:
    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []

    def _add(self, op: str, inputs: tuple[Value, ...], dtype: DType, **attributes: Any) -> Value:
        name = f"_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, [value.name for value in inputs], [name], **attributes))
        return Value(name, dtype)

    def __call__(self, op: str, first: Value, *others: Value | float, **attributes: Any) -> Value:
        """Add a node. A plain number among the inputs takes the type of the first one."""
        inputs = (first, *(item if isinstance(item, Value) else self.constant(item, first.dtype) for item in others))
        dtype = BOOL if op in _GIVE_BOOL else INT64 if op in _GIVE_INT64 else first.dtype
        return self._add(op, inputs, dtype, **attributes)

    def constant(self, value: Any, dtype: DType = INT64) -> Value:
        return self._add("Constant", (), dtype, value=numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self._add("Cast", (value,), dtype, to=onnx_type(dtype))

    def where(self, condition: Value, if_true: Value | float, if_false: Value) -> Value:
        if not isinstance(if_true, Value):
            if_true = self.constant(if_true, if_false.dtype)
        return self._add("Where", (condition, if_true, if_false), if_false.dtype)

    def top_positions(self, value: Value, k: Value, largest: bool) -> Value:
        """The second output of TopK along axis 1."""
        positions = self._add("TopK", (value, k), INT64, axis=1, largest=int(largest))
        self._nodes[-1].output.insert(0, f"{positions.name}_values")
        return positions

    def computable(self, value: Value) -> Value:
        """`value` in a type that has arithmetic kernels."""
        return self.cast(value, FP32 if value.dtype in HALVES else UINT8 if value.dtype == BOOL else value.dtype)

    def is_nonzero(self, value: Value) -> Value:
        return value if value.dtype == BOOL else self("Not", self("Equal", self.computable(value), 0))

    def is_finite(self, value: Value) -> Value:
        return self("Less", self("Abs", value), np.inf)

    def serialise(self, inputs: Mapping[str, DType], result: Value) -> bytes:
        graph = helper.make_graph(
            [*self._nodes, helper.make_node("Identity", [result.name], [OUTPUT])],
            "op",
            [helper.make_tensor_value_info(name, onnx_type(dtype), None) for name, dtype in inputs.items()],
            [helper.make_tensor_value_info(OUTPUT, onnx_type(result.dtype), None)],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())
