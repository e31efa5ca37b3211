"""A model's graph in the staging folder, with what the pipeline around it must know."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx

from opserve._models.signature import Port
from opserve._repository.importer.image_processors import Preparation
from opserve_client._wire.tensors import BYTES

EMBEDDING = "sentence_embedding"  # Optimum has this name for pooled vectors. "embedding" clashes within an export.


class Graph(NamedTuple):
    path: Path
    tokenizer: Any = None  # A model has either this, from the library `tokenizers`, or a `preparation` for images.
    preparation: Preparation | None = None
    needs_normalizing: bool = False
    first_position: int = 0  # The input `position_ids`, if there is one, counts from this.


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else BYTES
    sizes = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    return Port(value.name, dtype, sizes if tensor.HasField("shape") else None)


def ports_of(model: onnx.ModelProto) -> tuple[list[Port], list[Port]]:
    """Return the required inputs, and the outputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [_port(value) for value in model.graph.input if value.name not in weights]
    return inputs, [_port(value) for value in model.graph.output]


def precision_of(model: onnx.ModelProto) -> str:
    """Return "fp32", "fp16" or "quantised"."""
    if any("Quantize" in node.op_type or node.op_type.startswith("MatMulNBits") for node in model.graph.node):
        return "quantised"
    return "fp16" if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer) else "fp32"
