"""Memory that stands in for a GPU's. It starts out filled with a poison value, and overrunning it crashes."""

import ctypes
import mmap

import numpy as np

from opserve_kernels._cuda.programs import PACK_BYTES
from opserve_kernels._datatypes import UINT8, Array

_POISON = 0xFB  # As a float this is huge, and as an index it is far out of range.
_NO_ACCESS = 0
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


class Block:
    """An allocation that ends at a guard page. It is aligned only to PACK_BYTES, the most that a kernel may assume."""

    def __init__(self, nbytes: int) -> None:
        used = _round_up(nbytes, PACK_BYTES)
        accessible = _round_up(used, mmap.PAGESIZE)
        self._pages = np.frombuffer(mmap.mmap(-1, accessible + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), UINT8)
        self._pages[mmap.PAGESIZE : -mmap.PAGESIZE] = _POISON
        start = self._pages.ctypes.data
        end = start + mmap.PAGESIZE + accessible
        for guard in (start, end):
            if _libc.mprotect(guard, mmap.PAGESIZE, _NO_ACCESS):
                raise OSError(ctypes.get_errno(), "a guard page cannot be made")
        self.address: int = end - used


def bytes_at(address: int, nbytes: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), UINT8)
