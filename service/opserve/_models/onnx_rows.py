"""Follows a batch's axis through a model's graph, to find the nodes that would let one row reach another."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper, inliner, numpy_helper

from opserve._models.onnx_graph import graphs_in

BATCH = "opserve.batch"
_OTHER = "opserve.axis."  # The name of any other variable axis of an input starts with this.
Sizes: TypeAlias = tuple[int | str | None, ...]  # Where shape inference has lost track of a size, it is None.
_MAX_CONSTANT_SIZE = 64
_TO_THE_END = 2**31 - 1

# These ops work along one axis of their first input. Each has the name of its attribute, and that one's default.
_ONE_AXIS = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"], ("axis", -1)),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], ("axis", -1)),
    **dict.fromkeys(["ArgMax", "ArgMin", "Concat", "Split", "SplitToSequence"], ("axis", 0)),
    **dict.fromkeys(["Gather", "GatherElements", "ScatterElements", "ScatterND"], ("axis", 0)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], ("layout", 0)),
    "GatherND": ("batch_dims", 0),
    "ReverseSequence": ("time_axis", 0),
}
_INDEXING = {"Gather", "GatherND", "ScatterND"}
_ALL_AXES = {"NonZero", "Unique", "Compress", "NonMaxSuppression"}
_KEEP_VALUES = {"Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape"}
_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "PRelu", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
}


def _attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _with_named_axes(skeleton: bytes, stacked: Collection[str]) -> onnx.ModelProto:
    """Return the graph with its shapes inferred, if axis 0 of the `stacked` inputs is the batch and no other is."""
    model = onnx.load_from_string(skeleton)
    if model.functions:
        model = inliner.inline_local_functions(model)
    for value in model.graph.input:
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if axis == 0 and value.name in stacked:
                size.dim_param = BATCH
            elif size.dim_value <= 0:
                size.dim_param = _OTHER + (size.dim_param or f"{value.name}.{axis}")
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _size(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return int(size.dim_value)
    return str(size.dim_param) if size.dim_param.startswith((BATCH, _OTHER)) else None


class RowTrace:
    """What becomes of the rows of the `stacked` inputs."""

    def __init__(self, skeleton: bytes, stacked: Collection[str]) -> None:
        graph = _with_named_axes(skeleton, stacked).graph
        self.shapes: dict[str, Sizes] = {}
        self.from_rows = set(stacked)  # These values depend on what the rows hold.
        self.mixed: dict[str, str] = {}  # A row of these may depend on another row. Each has the node to blame.
        self._from_range: set[str] = set()
        self._constants: dict[str, list[int]] = {}
        for each in graphs_in(graph):
            for value in (*each.input, *each.value_info, *each.output):
                if value.type.tensor_type.HasField("shape"):
                    self.shapes[value.name] = tuple(map(_size, value.type.tensor_type.shape.dim))
            for tensor in each.initializer:
                self._note_constant(tensor.name, tensor)
        self._follow(graph)

    def _note_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self.shapes[name] = tuple(tensor.dims)
        is_integer = tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        if is_integer and not tensor.external_data and sum(tensor.dims) <= _MAX_CONSTANT_SIZE:
            self._constants[name] = numpy_helper.to_array(tensor).ravel().tolist()

    def batch_axis(self, name: str) -> int | None:
        """Return where a value has its rows. If inference has lost track, the first unknown axis is taken for them."""
        shape = self.shapes.get(name, (None,))
        for size in (BATCH, None):
            if size in shape:
                return shape.index(size)
        return None

    def _follow(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            tensor = _attribute(node, "value") if node.op_type == "Constant" else None
            if tensor is not None:
                self._note_constant(node.output[0], tensor)
            elif node.op_type == "Constant" and node.attribute[0].name in ("value_int", "value_ints"):
                self._constants[node.output[0]] = list(node.attribute[0].ints) or [node.attribute[0].i]
            elif node.op_type in _KEEP_VALUES and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
            self._follow_node(node, [*node.input, *self._follow_bodies(node)])

    def _follow_bodies(self, node: onnx.NodeProto) -> Iterator[str]:
        """Follow a node's branches or its body, and yield their outputs."""
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            pairs = zip(node.input, body.input, strict=False)
            self.from_rows.update(inner.name for outer, inner in pairs if outer in self.from_rows)
            self._follow(body)
            yield from (value.name for value in body.output)

    def _follow_node(self, node: onnx.NodeProto, sources: Sequence[str]) -> None:
        outputs = [name for name in node.output if name]
        if node.op_type == "Range" or not self._from_range.isdisjoint(sources):
            self._from_range.update(outputs)
        blamed = next((self.mixed[name] for name in sources if name in self.mixed), None)
        if blamed:
            self.mixed |= dict.fromkeys(outputs, blamed)
        elif node.op_type not in ("Shape", "Size") and not self.from_rows.isdisjoint(sources):
            self.from_rows.update(outputs)
            mixes = self._works_along_rows(node) or self._pairs_rows_with_others(node) or self._reshapes_rows(node)
            for name in outputs:
                has_rows_twice = self.shapes.get(name, ()).count(BATCH) > 1
                if mixes or has_rows_twice or self.batch_axis(name) is None:
                    self.mixed[name] = f"{node.op_type} {node.name or name!r}"

    def _works_along_rows(self, node: onnx.NodeProto) -> bool:
        for name, axes in self._axes_worked_along(node):
            if name in self.from_rows:
                rank = len(self.shapes.get(name, ()))
                if axes is None or self.batch_axis(name) in [axis + rank if axis < 0 else axis for axis in axes]:
                    return True
        return False

    def _integers(self, node: onnx.NodeProto, name: str, position: int) -> list[int] | None:
        """Return what an op takes as an attribute or, in later opsets, as an input. It is empty if it is computed."""
        if position < len(node.input) and node.input[position]:
            return self._constants.get(node.input[position], [])
        given: list[int] | None = _attribute(node, name)
        return given

    def _axes_worked_along(self, node: onnx.NodeProto) -> Iterator[tuple[str, Sequence[int] | None]]:
        """Yield inputs, each with the axes along which the op combines or moves its values. None stands for all."""
        op = node.op_type
        if op in _INDEXING and node.input[1] in self._from_range:
            return  # This is how exporters write `x[arange(len(x)), i]`, where each row picks from itself.
        if op in _ONE_AXIS:
            for name in node.input if op == "Concat" else node.input[:1]:
                yield name, [_attribute(node, *_ONE_AXIS[op])]
        elif op in _ALL_AXES or _attribute(node, "training_mode"):
            yield from ((name, None) for name in node.input)
        elif op.startswith("Reduce") and not _attribute(node, "noop_with_empty_axes"):
            yield node.input[0], self._integers(node, "axes", 1)
        elif op in ("CumSum", "CumProd"):
            yield node.input[0], self._integers(node, "axis", 1)
        elif op == "Slice":
            yield node.input[0], self._sliced_axes(node)
        elif op == "MeanVarianceNormalization":
            yield node.input[0], _attribute(node, "axes", [0, 2, 3])
        elif op in ("Trilu", "Det"):
            yield node.input[0], [-2, -1]
        elif op in ("MatMul", "MatMulInteger"):
            yield node.input[0], [-1]
            yield node.input[1], [0 if len(self.shapes.get(node.input[1], ())) == 1 else -2]
        elif op == "Gemm":
            yield node.input[0], [0 if _attribute(node, "transA") else 1]
            yield node.input[1], [1 if _attribute(node, "transB") else 0]
        elif op == "Scan":
            count = _attribute(node, "num_scan_inputs")
            axes = _attribute(node, "scan_input_axes", [0] * count)
            yield from ((name, [axis]) for name, axis in zip(node.input[-count:], axes, strict=True))

    def _sliced_axes(self, node: onnx.NodeProto) -> list[int]:
        """Return the axes of a Slice, apart from those that it keeps whole."""
        starts = self._integers(node, "starts", 1) or []
        ends = self._integers(node, "ends", 2) or []
        axes = self._integers(node, "axes", 3)
        if axes is None:
            axes = list(range(len(starts) or 1))
        steps = self._integers(node, "steps", 4) or [1] * len(axes)
        ranges = zip(axes, starts, ends, steps, strict=False)
        whole = {axis for axis, start, end, step in ranges if (start, step) == (0, 1) and end >= _TO_THE_END}
        return [axis for axis in axes if axis not in whole]

    def _pairs_rows_with_others(self, node: onnx.NodeProto) -> bool:
        """Return whether a node sets the batch's axis against another axis, or against itself in another place."""
        if node.op_type in ("MatMul", "Gemm"):
            return self._multiplies_rows_by_rows(node)
        if node.op_type not in _BROADCASTING:
            return False
        if len({self._batch_axis_from_the_end(name) for name in node.input} - {None}) > 1:
            return True
        shapes = [self.shapes.get(name, ())[::-1] for name in node.input]
        for at in range(max(map(len, shapes))):
            sizes = {shape[at] for shape in shapes if at < len(shape)}
            if BATCH in sizes and sizes - {BATCH, 1, None}:
                return True
        return False

    def _batch_axis_from_the_end(self, name: str) -> int | None:
        axis = self.batch_axis(name)
        if axis is None or name not in self.from_rows or name not in self.shapes:
            return None
        return axis - len(self.shapes[name])

    def _multiplies_rows_by_rows(self, node: onnx.NodeProto) -> bool:
        """Two batches may meet in a product only as stacks of matrices, along the same axis."""
        first, second = map(self._batch_axis_from_the_end, node.input[:2])
        if first is None or second is None:
            return False
        return first != second or first >= -2

    def _reshapes_rows(self, node: onnx.NodeProto) -> bool:
        """Return whether a Reshape spreads the rows over an axis of another size."""
        if node.op_type != "Reshape" or self.batch_axis(node.input[0]) != 0:
            return False
        first = next((size for size in self.shapes.get(node.output[0], ()) if size != 1), None)
        if BATCH in self.shapes.get(node.input[0], ()):
            return first not in (BATCH, None)
        return isinstance(first, int)
