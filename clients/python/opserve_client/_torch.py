"""Reads and writes PyTorch tensors. A caller who has one has already imported torch, so the SDK never imports it."""

import sys
from typing import Any

import numpy as np

from opserve_client._wire.tensors import DATATYPES, Array


def is_torch(value: object) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(value, tensor_type)


def from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # Torch does not know NumPy's bfloat16, so the raw bits are passed.
        bits = tensor.detach().resolve_neg().view(torch.int16)
        return from_torch(bits).view(DATATYPES["BF16"])
    array: Array = tensor.numpy(force=True)
    return array


def copy_to_torch(tensor: Any, values: Array) -> None:
    """Copy `values` into `tensor` through torch, so that any view or device works and autograd sees the change."""
    torch = sys.modules["torch"]
    bits = values.view(np.int16) if tensor.dtype == torch.bfloat16 else values
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(torch.from_numpy(bits).view(tensor.dtype))
