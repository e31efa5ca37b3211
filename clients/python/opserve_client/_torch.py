"""Reads and writes PyTorch's tensors. Whoever has one has imported torch, so the SDK never does."""

import sys
from typing import Any

import numpy as np

from opserve_client._wire.tensors import DATATYPES, Array


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:  # Torch does not know NumPy's type for it, so the bits are passed.
        return from_torch(tensor.detach().resolve_neg().view(torch.int16)).view(DATATYPES["BF16"])
    array: Array = tensor.numpy(force=True)
    return array


def copy_to_torch(tensor: Any, values: Array) -> None:
    """Torch does the copy, so that it reaches any view or device, and autograd sees the change."""
    torch = sys.modules["torch"]
    bits = values.view(np.int16) if tensor.dtype == torch.bfloat16 else values
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(torch.from_numpy(bits).view(tensor.dtype))
