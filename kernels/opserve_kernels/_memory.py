"""Reuses the memory of large results once nothing refers to them: fresh pages can cost more than filling them."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from opserve_kernels._datatypes import UINT8, Array, DType, Shape

_POOLED_BYTES = 1 << 18  # Below this, malloc reuses memory by itself.
_ALIGNMENT = 64
_MAX_BLOCKS = 32
DEFAULT_LIMIT = 1 << 28


@dataclass(eq=False, slots=True)
class _Block:
    memory: memoryview
    loan: Callable[[], Array | None]  # A weak reference. Every view of a result has the lent array as its base.


class _Pool:
    def __init__(self) -> None:
        self.limit = DEFAULT_LIMIT
        self._blocks: list[_Block] = []  # newest first
        self._guard = threading.Lock()

    def _block_for(self, nbytes: int) -> _Block:
        for block in self._blocks:
            if nbytes <= len(block.memory) <= nbytes + nbytes // 4 and block.loan() is None:
                return block
        while len(self._blocks) >= _MAX_BLOCKS or sum(len(each.memory) for each in self._blocks) + nbytes > self.limit:
            self._blocks.pop()
        memory = np.empty(nbytes + _ALIGNMENT, UINT8)
        skip = -memory.ctypes.data % _ALIGNMENT
        self._blocks.insert(0, _Block(memory.data[skip : skip + nbytes], lambda: None))
        return self._blocks[0]

    def lend(self, nbytes: int) -> Array | None:
        # Never waiting keeps this safe after a fork, and on an event loop.
        if nbytes > self.limit or not self._guard.acquire(blocking=False):
            return None
        try:
            block = self._block_for(nbytes)
            lent = np.frombuffer(block.memory, UINT8, nbytes)
            block.loan = weakref.ref(lent)
            return lent
        finally:
            self._guard.release()


_pool = _Pool()


def empty(shape: Shape, dtype: DType) -> Array:
    """Like `np.empty`."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _POOLED_BYTES or (lent := _pool.lend(nbytes)) is None:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, lent)


def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """`empty` for one shape and type, with its choice made ahead."""
    return partial(np.empty if math.prod(shape) * dtype.itemsize < _POOLED_BYTES else empty, shape, dtype)


def keep_at_most(nbytes: int) -> None:
    """Bound the memory that is kept for reuse."""
    _pool.limit = nbytes
