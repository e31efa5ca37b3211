"""Texts in a file or a log, as the protocol sends BYTES: each comes after its length, in four bytes."""

from collections.abc import Callable

import numpy as np

from opserve_kernels._api import BYTES, INT64, Array

LENGTH_BYTES = 4


def as_texts(texts: list[bytes]) -> Array:
    return np.fromiter(texts, BYTES, len(texts))


def text_lengths(texts: Array) -> Array:
    return np.array([len(text) for text in texts.flat], INT64)


def packed_bytes(tensor: Array) -> int:
    """Return the size of a tensor of any datatype, as it is sent or stored."""
    if tensor.dtype != BYTES:
        return tensor.nbytes
    return LENGTH_BYTES * tensor.size + int(text_lengths(tensor).sum())


def read_texts(read: Callable[[int], bytes], count: int) -> Array:
    """Read the next texts of a stream that is known to be whole."""
    return as_texts([read(int.from_bytes(read(LENGTH_BYTES), "little")) for _ in range(count)])


def pieces_within(sizes: Array, nbytes: int) -> list[slice]:
    """Cut items of these sizes into runs. A run has under `nbytes`, not counting its first item."""
    ends = sizes.cumsum() // nbytes
    starts = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist()]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], sizes.size], strict=True)]
