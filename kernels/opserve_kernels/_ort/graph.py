"""A small builder for ONNX graphs whose inputs may have any shape."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from opserve_kernels._datatypes import BOOL, INT32, INT64, UINT16, DType, computable_type

OUTPUT = "out"
# The versions are pinned, because ONNX Runtime refuses the newest ones that the onnx package writes.
_OPSET = 21
_IR_VERSION = 10
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_GIVE_BOOL = COMPARISONS | {"IsNaN"}
_READ_SHAPES = ("Shape", "Size")
_GROW = ("Expand", "Range")
_ONLY_RESHAPE = ("Reshape", "Flatten", "Unsqueeze")
_GIVE_INT64 = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero"})


class Value(NamedTuple):
    name: str
    dtype: DType


# A fold reduces each group of values by "add", "mul", "max" or "min", with the provider's own node.
Fold: TypeAlias = Callable[[str, Value], Value]


def onnx_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Graph:
    copy_options: Mapping[str, str] = {}  # The provider gets these options for a session that only copies.

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._itemsizes: dict[str, int] = {}
        self.shape_nodes: set[str] = set()  # These nodes read only shapes and constants.

    def _add(self, op: str, inputs: tuple[Value, ...], dtype: DType, **attributes: Any) -> Value:
        name = f"_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, [value.name for value in inputs], [name], name, **attributes))
        self._itemsizes[name] = dtype.itemsize
        if op in _READ_SHAPES or (op not in _GROW and all(value.name in self.shape_nodes for value in inputs)):
            self.shape_nodes.add(name)
        return Value(name, dtype)

    def __call__(self, op: str, first: Value, *others: Value | float, **attributes: Any) -> Value:
        """Add a node. A plain number among the inputs takes the type of the first one."""
        inputs = (first, *(item if isinstance(item, Value) else self.constant(item, first.dtype) for item in others))
        if op in _GIVE_BOOL:
            dtype = BOOL
        elif op in _GIVE_INT64:
            dtype = INT64
        else:
            dtype = first.dtype
        return self._add(op, inputs, dtype, **attributes)

    def constant(self, value: Any, dtype: DType = INT64) -> Value:
        return self._add("Constant", (), dtype, value=numpy_helper.from_array(np.array(value, dtype)))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self._add("Cast", (value,), dtype, to=onnx_type(dtype))

    def where(self, condition: Value, if_true: Value | float, if_false: Value) -> Value:
        """Add a Where node. The CPU provider turns a -0.0 from `if_true`, or from a broadcast `if_false`, into 0.0."""
        if not isinstance(if_true, Value):
            if_true = self.constant(if_true, if_false.dtype)
        return self._add("Where", (condition, if_true, if_false), if_false.dtype)

    def top_positions(self, value: Value, k: Value, largest: bool) -> Value:
        """Add a TopK node along axis 1, and return its second output, the positions."""
        positions = self._add("TopK", (value, k), INT64, axis=1, largest=int(largest))
        self._nodes[-1].output.insert(0, f"{positions.name}_values")
        return positions

    def first_extreme(self, how: str, values: Value, fold: Fold) -> Value:
        """Return the first position of the "max" or "min" along axis 1, which `fold` reduces. NaN may be mishandled."""
        return self(f"Arg{how.title()}", values, axis=1)

    def exact_fold(self, how: str, values: Value, fold: Fold, spread: Callable[[Value], Value]) -> Value:
        """Compute `fold(how, values)`, exactly for integers. `spread` broadcasts each group's value to its members."""
        return fold(how, values)

    def added_onto(self, table: Value, updates: Value, scatter: Callable[[Value, Value], Value]) -> Value:
        """Add `updates` to `table` with `scatter(table, updates)`, in a type at least as wide as theirs."""
        return scatter(table, updates)

    def running_sums(self, values: Value, exclusive: int = 0) -> Value:
        """Add up along axis 1, in order."""
        return self("CumSum", values, self.constant(1), exclusive=exclusive)

    def padded(self, values: Value, counts: Value, element: Value) -> Value:
        dtype = INT32 if values.dtype == UINT16 else values.dtype  # Pad takes no 16-bit integers.
        return self("Pad", self.cast(values, dtype), counts, self.cast(element, dtype))

    def computable(self, value: Value) -> Value:
        """Cast `value` to a type that has arithmetic kernels."""
        return self.cast(value, computable_type(value.dtype))

    def is_nonzero(self, value: Value) -> Value:
        return value if value.dtype == BOOL else self("Not", self("Equal", self.computable(value), 0))

    def is_finite(self, value: Value) -> Value:
        return self("Less", self("Abs", value), np.inf)

    def provider_options(self) -> Mapping[str, str]:
        """Return the provider's options for this graph's session, which has one run at a time."""
        return {}

    def read_in_full(self) -> set[str]:
        """Return the names of the values that some node reads in full, rather than only gathering or taking a shape."""
        names: set[str] = set()
        for node in self._nodes:
            if node.op_type == "Gather" or node.op_type in _READ_SHAPES:
                names.update(node.input[1:])
            else:
                names.update(node.input)
        return names

    def temporary_bytes_per_element(self) -> int:
        """Estimate a run's temporary memory per element, as if every value were as large as the largest one."""
        last_reader = {name: node.name for node in self._nodes for name in node.input}
        alive: dict[str, int] = {}
        most = 0
        for node in self._nodes:
            if node.name not in self.shape_nodes and node.output[-1] != OUTPUT:
                is_a_view = node.op_type in _ONLY_RESHAPE and node.input[0] not in alive
                alive[node.name] = 0 if is_a_view else self._itemsizes[node.name]
            most = max(most, sum(alive.values()))
            alive = {name: size for name, size in alive.items() if last_reader.get(name) != node.name}
        return most

    def serialise(self, inputs: Mapping[str, DType], result: Value) -> bytes:
        if not self._nodes or self._nodes[-1].name != result.name:
            self("Identity", result)
        self._nodes[-1].output[-1] = OUTPUT  # Renaming the output avoids the copy that another node would make.
        graph = helper.make_graph(
            self._nodes,
            "op",
            [helper.make_tensor_value_info(name, onnx_type(dtype), None) for name, dtype in inputs.items()],
            [helper.make_tensor_value_info(OUTPUT, onnx_type(result.dtype), None)],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())
