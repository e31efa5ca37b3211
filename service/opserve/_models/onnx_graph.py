"""Reads from a model's graph what ONNX Runtime does not report, and rewrites the nodes that could not be served."""

import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx import helper

from opserve_kernels._api import Shape

_SHAPE_CONSTANT_SIZE = 64  # Shape inference reads small constants, such as the target of a Reshape.


def read_graph(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and the branches and bodies within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def names_of_unknown_rank(model: onnx.ModelProto) -> set[str]:
    """Return the values that may have any rank. ONNX Runtime reports the shape [] for these, as it does for rank 0."""
    values = (*model.graph.input, *model.graph.output)
    return {value.name for value in values if not value.type.tensor_type.HasField("shape")}


def classes_of(model: onnx.ModelProto) -> list[int | str]:
    """Return a classifier's classes, in the order of its probabilities. There are none if its nodes disagree."""
    zip_maps = [node for node in model.graph.node if node.op_type == "ZipMap"]
    found: set[tuple[int | str, ...]] = set()
    for node in zip_maps or model.graph.node:
        for attribute in node.attribute:
            if node.domain == "ai.onnx.ml" and attribute.name.startswith("classlabels_"):
                found.add((*attribute.ints, *(text.decode(errors="replace") for text in attribute.strings)))
    found.discard(())
    return list(found.pop()) if len(found) == 1 else []


def replace_zip_maps(model: onnx.ModelProto) -> bool:
    """Make each output that is a ZipMap's list of dicts the matrix that it came from. Return whether there were any."""
    producers = {name: node for node in model.graph.node for name in node.output}
    replaced = False
    for output in model.graph.output:
        last = node = producers.get(output.name)
        while node is not None and node.op_type == "Identity":
            node = producers.get(node.input[0])
        if last is None or node is None or node.op_type != "ZipMap":
            continue
        classes = max(len(attribute.strings) + len(attribute.ints) for attribute in node.attribute)
        # A new node leaves the dicts as they are for whatever else reads them.
        for reader in model.graph.node:
            reader.input[:] = [f"{name}.dicts" if name == output.name else name for name in reader.input]
        last.output[0] = f"{output.name}.dicts"
        model.graph.node.append(helper.make_node("Identity", node.input, [output.name]))
        output.CopyFrom(helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [None, classes]))
        replaced = True
    return replaced


def replace_default_locales(model: onnx.ModelProto) -> bool:
    """Let text nodes change letter case without the locale en_US.UTF-8. Return whether there were any.

    Slim Linux systems lack it, but they have C.UTF-8, which maps the same letters in the same way.
    """
    if sys.platform != "linux":
        return False
    replaced = False
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        if node.op_type != "StringNormalizer":
            continue
        others = [attribute for attribute in node.attribute if attribute.name != "locale"]
        locale = next((attribute.s for attribute in node.attribute if attribute.name == "locale"), b"")
        if locale.partition(b".")[0] in (b"", b"en_US"):
            del node.attribute[:]
            node.attribute.extend([*others, helper.make_attribute("locale", "C.UTF-8")])
            replaced = True
    return replaced


def without_weights(model: onnx.ModelProto) -> bytes:
    """Return a small copy for shape inference, without the weights or any shape that is only declared."""
    graph = model.graph
    inputs = {value.name: value for value in graph.input}
    constants = []
    for tensor in graph.initializer:
        if tensor.name not in inputs and math.prod(tensor.dims) <= _SHAPE_CONSTANT_SIZE and not tensor.external_data:
            constants.append(tensor)
        else:
            inputs.setdefault(tensor.name, helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    outputs = [helper.make_empty_tensor_value_info(value.name) for value in graph.output]
    small = helper.make_graph(graph.node, graph.name, list(inputs.values()), outputs, constants)
    skeleton = helper.make_model(small, opset_imports=model.opset_import, functions=model.functions)
    return bytes(skeleton.SerializeToString())


def infer_output_shapes(skeleton: bytes, inputs: Iterable[tuple[str, Shape]]) -> dict[str, Shape]:
    """Return the shapes that the model's nodes must give for these inputs, where they follow from shapes alone."""
    model = onnx.load_from_string(skeleton)
    input_shapes = dict(inputs)
    for value in model.graph.input:
        if value.name in input_shapes:
            kind = value.type.tensor_type.elem_type
            value.CopyFrom(helper.make_tensor_value_info(value.name, kind, input_shapes[value.name]))
    try:
        outputs = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
    except Exception:  # The inputs are wrong, which the run will say.
        return {}
    shapes = {each.name: each.type.tensor_type.shape.dim for each in outputs if each.type.tensor_type.HasField("shape")}
    return {
        name: tuple(size.dim_value for size in sizes)
        for name, sizes in shapes.items()
        if all(size.HasField("dim_value") for size in sizes)
    }
