"""What the server asks of an index of vectors, and the vectors that it may be given."""

import importlib
from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np

from opserve_kernels._api import FP32, Array, UnsupportedError

_LARGEST = 1e15  # The squares of larger values could overflow in FP32.


class VectorIndex(Protocol):
    """Holds vectors under labels. Once it is searched it never changes, so it needs no lock: additions go to a copy."""

    size: int
    list_count: int  # The vectors lie in so many lists, and a search probes some of them.

    def __init__(self, metric: str, width: int, rows: int) -> None:
        """Make an untrained index for about so many rows."""

    @property
    def training_rows(self) -> int: ...

    def nbytes_for(self, rows: int) -> int: ...

    def train(self, vectors: Array) -> Iterator[None]:
        """Train on vectors in a random order. It goes in steps, after each of which the caller may stop."""

    def add(self, vectors: Array, labels: Array) -> None: ...

    def copy(self) -> Self: ...

    def propose(self, queries: Array, probes: int, count: int) -> Array:
        """Return the labels of each query's best guesses, best first. Where there are too few, the rest are -1."""

    def to_bytes(self) -> Array: ...

    def load(self, data: Array) -> None:
        """Become the index that `to_bytes` gave."""

    @staticmethod
    def use_threads(count: int) -> None:
        """Set how many threads the present thread's training and additions use."""


def index_class() -> type[VectorIndex]:
    try:
        found: type[VectorIndex] = importlib.import_module("opserve._tables.index.faiss_index").FaissIndex
    except ImportError:
        raise UnsupportedError("an index needs FAISS: pip install faiss-cpu, or opserve's extra [index]") from None
    return found


def as_indexed(vectors: Array) -> tuple[Array, Array]:
    """Return vectors as FP32, and which of them an index can take. The others hold NaN, or huge values."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = vectors.astype(FP32)
        return converted, (converted.max(1) < _LARGEST) & (converted.min(1) > -_LARGEST)
