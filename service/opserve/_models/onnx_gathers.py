"""Finds the nodes of a model's graph that gather or scatter by indices which could be out of range."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx
from onnx import TensorProto, helper, inliner

from opserve._models.index_guards import ComputedGuard, IndexGuards, InputGuard
from opserve._models.onnx_graph import graphs_in

_AXIS_ATTRIBUTES = {
    **dict.fromkeys(["Gather", "GatherElements", "Scatter", "ScatterElements"], "axis"),
    **dict.fromkeys(["GatherND", "ScatterND"], "batch_dims"),  # Their coordinates start at this axis.
    "GatherBlockQuantized": "gather_axis",
}
# For an EmbedLayerNormalization node, this maps the position of each input of indices to that of its table.
_EMBEDDING_INPUTS = {0: 2, 1: 4, 8: 3}
_KEEP_VALUES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"})
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


class _Gather(NamedTuple):
    node: onnx.NodeProto
    table: str
    indices: str
    axis: int = 0
    wraps: bool = True

    @property
    def takes_coordinates(self) -> bool:
        return bool(self.node.op_type.endswith("ND"))

    @property
    def label(self) -> str:
        return f"{self.node.op_type} {self.node.name or self.node.output[0]!r}"


def _attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto:
    return next((each for each in node.attribute if each.name == name), onnx.AttributeProto())


def _gathers_of(node: onnx.NodeProto) -> Iterator[_Gather]:
    if node.op_type in _AXIS_ATTRIBUTES:
        yield _Gather(node, node.input[0], node.input[1], _attribute(node, _AXIS_ATTRIBUTES[node.op_type]).i)
    elif node.op_type in ("EmbedLayerNormalization", "QEmbedLayerNormalization"):
        for indices, table in _EMBEDDING_INPUTS.items():
            is_position = indices == max(_EMBEDDING_INPUTS)
            if indices < len(node.input) and node.input[indices] and not (is_position and node.op_type[0] == "Q"):
                yield _Gather(node, node.input[table], node.input[indices], wraps=False)


def _constant_names(graph: onnx.GraphProto) -> set[str]:
    """Return the values that no input can change. A graph lists its nodes in the order in which they can run."""
    graphs = list(graphs_in(graph))
    names = {"", *(tensor.name for each in graphs for tensor in each.initializer)}
    names -= {value.name for value in graph.input}
    for node in (node for each in graphs for node in each.node):
        if names.issuperset(node.input) and not any(attribute.HasField("g") for attribute in node.attribute):
            names.update(node.output)
    return names


def _fixed_shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    shapes = {tensor.name: list(tensor.dims) for each in graphs_in(graph) for tensor in each.initializer}
    for node in (node for each in graphs_in(graph) for node in each.node):
        if node.op_type == "Constant":
            shapes[node.output[0]] = list(_attribute(node, "value").t.dims)
        elif node.op_type in ("Identity", "Cast", "DequantizeLinear") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
    for value in graph.input:  # A caller may replace such a weight, with any shape that its type allows.
        sizes = value.type.tensor_type.shape.dim
        if not (sizes and all(size.HasField("dim_value") for size in sizes)):
            shapes.pop(value.name, None)
    return shapes


def _origin(name: str, producers: Mapping[str, onnx.NodeProto]) -> str:
    """Return the value whose elements this one has, through nodes that only rearrange them."""
    while name in producers and producers[name].op_type in _KEEP_VALUES:
        if producers[name].op_type == "Cast" and _attribute(producers[name], "to").i not in _INDEX_TYPES:
            break
        name = producers[name].input[0]
    return name


def _exposed(graph: onnx.GraphProto, gather: _Gather, number: int) -> ComputedGuard:
    """Add a gather's indices, and the shape of its table, to the graph's outputs."""
    indices = f"opserve.guard.{number}.indices"
    shape = f"opserve.guard.{number}.shape"
    graph.node.append(helper.make_node("Cast", [gather.indices], [indices], to=TensorProto.INT64))
    graph.node.append(helper.make_node("Shape", [gather.table], [shape]))
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in (indices, shape))
    return ComputedGuard(gather.label, indices, shape, gather.axis, gather.takes_coordinates)


def add_index_guards(model: onnx.ModelProto) -> IndexGuards:
    """Return how to check a model's indices. If some are computed, the model gets the outputs that this needs."""
    if model.functions:
        model.CopyFrom(inliner.inline_local_functions(model))
    graph = model.graph
    constants = _constant_names(graph)
    shapes = _fixed_shapes(graph)
    producers = {name: node for each in graphs_in(graph) for node in each.node for name in node.output}
    index_inputs = {value.name for value in graph.input if value.type.tensor_type.elem_type in _INDEX_TYPES}
    inputs: list[InputGuard] = []
    computed: list[_Gather] = []
    unchecked: list[str] = []
    for depth, each in enumerate(graphs_in(graph)):
        for gather in (gather for node in each.node for gather in _gathers_of(node)):
            origin = _origin(gather.indices, producers)
            is_a_shape = gather.table in producers and producers[gather.table].op_type == "Shape"
            if gather.indices in constants and (is_a_shape or gather.table in shapes):
                continue  # No input can put these out of range.
            if origin in index_inputs and shapes.get(gather.table) and not gather.takes_coordinates:
                inputs.append(InputGuard(origin, shapes[gather.table][gather.axis], gather.wraps))
            elif depth:  # A branch or a body cannot give extra outputs.
                unchecked.append(gather.label)
            else:
                computed.append(gather)
    exposed = [_exposed(graph, each, at) for at, each in enumerate(computed)]
    return IndexGuards(list(dict.fromkeys(inputs)), exposed, unchecked)
