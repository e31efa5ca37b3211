"""What the server says about its ops and models."""

from collections.abc import Sequence
from typing import Any

from opserve._models.signature import Port
from opserve._runtime.names import OP_MODEL_PREFIX
from opserve_client._wire.tensors import NAMES
from opserve_kernels._api import VARIANTS, OpVariant, bind, names_of


def describe_op(variant: OpVariant) -> dict[str, Any]:
    op = variant.op
    return {
        "name": variant.name,
        "doc": variant.doc,
        "in_place": variant.mutates is not None,
        "aliases": [
            other.name
            for other in VARIANTS.values()
            if other.op is op and other.mutates == variant.mutates and other != variant
        ],
        "tensors": [
            {"name": tensor.name, "datatypes": names_of(tensor.datatypes), "optional": tensor.optional}
            for tensor in op.tensors
        ],
        "parameters": [
            {
                "name": parameter.name,
                "type": parameter.kind.name,
                "default": parameter.shown_default,
                "required": parameter.required,
                "doc": parameter.doc,
            }
            for parameter in op.parameters
        ],
        "outputs": list(op.outputs),
        "example": dict(op.example),
    }


def _port(port: Port | str) -> dict[str, Any]:
    if isinstance(port, str):
        return {"name": port, "datatype": "UNKNOWN", "shape": [-1]}
    described = {"name": port.name, "datatype": NAMES[port.dtype], "shape": port.shown_shape}
    return described | {"parameters": {"optional": True}} if port.optional else described


def describe_model(
    name: str, versions: Sequence[int], platform: str, inputs: Sequence[Port | str], outputs: Sequence[Port | str]
) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [str(version) for version in versions],
        "platform": platform,
        "inputs": [_port(port) for port in inputs],
        "outputs": [_port(port) for port in outputs],
    }


def describe_op_as_model(variant: OpVariant) -> dict[str, Any]:
    """Describe an op by its example, since the protocol has room for only one datatype and rank."""
    op = variant.op
    if op.function is not None:
        return describe_model(OP_MODEL_PREFIX + variant.name, [1], "opserve_op", op.tensor_names, op.outputs)
    bound = bind(variant, op.example)
    inputs = [Port(name, tensor.dtype, (None,) * tensor.ndim) for name, tensor in bound.tensors.items()]
    results = zip(variant.op.outputs, (bound.plan.out, *bound.plan.extra_outputs), strict=True)
    outputs = [Port(name, spec.dtype, (None,) * len(spec.shape)) for name, spec in results]
    return describe_model(OP_MODEL_PREFIX + variant.name, [1], "opserve_op", inputs, outputs)
