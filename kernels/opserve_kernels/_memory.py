"""Memory for results and scratch. Large blocks are reused: fresh pages can cost more than filling them."""

import ctypes
import math
import mmap
import sys

import numpy as np

from opserve_kernels._caller import this_thread
from opserve_kernels._datatypes import UINT8, Array, DType, Shape

_POOLED_BYTES = 1 << 18  # Below this, malloc reuses memory by itself.
_ALIGNMENT = 64
_MAX_BLOCKS = 32
DEFAULT_LIMIT = 1 << 28
# This is the reference count that `_Pool.lend` sees for a block that nothing else uses.
# Every view of a result refers to the result's block, so a higher count means that the block is in use.
_UNUSED = next(sys.getrefcount(block) for block in (np.empty(0),))


class _Pool:
    """Large blocks that are kept for reuse.

    It needs no lock: a thread that looks at a block holds a reference to it, so other threads see it as in use.
    """

    def __init__(self) -> None:
        self.limit = DEFAULT_LIMIT
        self._blocks: tuple[Array, ...] = ()  # The newest comes first.

    def lend(self, shape: Shape, dtype: DType, nbytes: int) -> Array:
        for block in self._blocks:
            if nbytes <= len(block) <= nbytes + nbytes // 4 and sys.getrefcount(block) == _UNUSED:
                return np.ndarray(shape, dtype, block)
        memory = np.empty(nbytes + _ALIGNMENT, UINT8)
        block = np.frombuffer(memory.data, UINT8, nbytes, -memory.ctypes.data % _ALIGNMENT)
        if nbytes <= self.limit:
            self.keep((block, *self._blocks[: _MAX_BLOCKS - 1]))
        return np.ndarray(shape, dtype, block)

    def keep(self, blocks: tuple[Array, ...] | None = None) -> None:
        """Keep as many of the newest blocks as fit the limit. By default, this trims the current blocks."""
        blocks = blocks or self._blocks
        while sum(map(len, blocks)) > self.limit:
            blocks = blocks[:-1]
        self._blocks = blocks


_pool = _Pool()


def charge_memory(nbytes: int) -> None:
    """Call before making temporaries that grow with the input. A server counts them, and may refuse the work."""
    this_thread.caller.charge(nbytes)


def empty(shape: Shape, dtype: DType) -> Array:
    """Return an array as `np.empty` does, and charge its memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    charge_memory(nbytes)
    if nbytes < _POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return _pool.lend(shape, dtype, nbytes)


def unmapped(tensor: Array) -> Array:
    """Return a tensor that only this process can change. One that lies in a mapped file is copied.

    A kernel trusts indices once they are checked, so a file that changed afterwards could lead it out of bounds.
    """
    owner: object = tensor
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return tensor
    copy = empty(tensor.shape, tensor.dtype)
    copy[...] = tensor
    return copy


def release_pages(unused: Array) -> None:
    """Give the system back the whole pages of a contiguous array. Its values are undefined afterwards."""
    start = -(-unused.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (unused.ctypes.data + unused.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def set_pool_limit(nbytes: int) -> None:
    """Bound the memory that is kept for reuse."""
    _pool.limit = nbytes
    _pool.keep()
