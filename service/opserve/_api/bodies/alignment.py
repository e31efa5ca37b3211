"""Aligns an upload's tensor within the body's own memory, so that the body can become the resident tensor."""

from collections.abc import Mapping

import numpy as np

from opserve._api.bodies.decode import header_length_of
from opserve._storage.formats.npy import MAGIC
from opserve_client._wire.tensors import ALIGNMENT

_SEARCHED_BYTES = 1 << 16
_PIECE = 1 << 22


def with_tensor_aligned(body: memoryview, headers: Mapping[str, str]) -> memoryview:
    """Return the same body, moved by a few bytes if it needs to be. That uses `body` up."""
    # A .npy header is a multiple of the alignment long, so its start stands for the tensor's.
    tensor_at = header_length_of(headers) or max(bytes(body[:_SEARCHED_BYTES]).find(MAGIC), 0)
    size = len(body)
    owner = body.obj
    if not size or (_address(body) + tensor_at) % ALIGNMENT == 0:
        return body
    if isinstance(owner, bytearray):
        body.release()
        owner += bytes(ALIGNMENT)
        memory = memoryview(owner)
        start = 0
    else:  # It is a view from `aligned_buffer`, which has that much room around it.
        memory = memoryview(owner)
        start = _address(body) - _address(memory)
    target = -(_address(memory) + tensor_at) % ALIGNMENT
    offsets = range(0, size, _PIECE)
    for at in reversed(offsets) if target > start else offsets:
        count = min(_PIECE, size - at)
        memory[target + at : target + at + count] = memory[start + at : start + at + count]
    return memory[target : target + size]


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])
