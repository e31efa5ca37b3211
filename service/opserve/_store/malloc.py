"""Makes the C library give freed memory back, so that what the budget counts is what the process holds."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # These are from glibc's malloc.h.


def tune_malloc() -> None:
    """Stop glibc keeping freed blocks of up to 32 MiB for each thread, which can add up to several budgets."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 2), (_MMAP_THRESHOLD, 4 << 20), (_TRIM_THRESHOLD, 8 << 20)):
            ctypes.CDLL(None).mallopt(option, value)
