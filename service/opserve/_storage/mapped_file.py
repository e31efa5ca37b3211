"""A table file that is mapped into memory, and that someone may overwrite in place at any time."""

import ctypes
import mmap
import os
import signal
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opserve._runtime.errors import ConflictError

_MAP_FIXED = 0x10  # Linux and macOS agree on it, and Python's mmap module lacks it.
_libc = ctypes.CDLL(None)
_libc.signal.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


class MappedFile:
    def __init__(self, path: Path, reload: Callable[[], object]) -> None:
        """`reload` maps the file again, and points its tensors' names at the new contents."""
        _install_handler()
        self.path = path
        self.reload = reload
        # The descriptor keeps referring to this file, even if another one is renamed over it.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.data = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        # The version comes from the file's modification time, so it is the same on every replica and after a restart.
        self.version = max(self._stamp[1] // 1000, 1)
        self._is_blanked = False
        _open_files[id(self)] = self

    def _current_stamp(self) -> tuple[int, int]:
        try:
            status = os.fstat(self._descriptor)
        except OSError:  # On a network file system, a replaced file goes stale.
            return -1, -1
        return status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        return self._is_blanked or self._current_stamp() != self._stamp

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise ConflictError(
                f"the table file {self.path.name} was overwritten in place, and is not whole or was being read;"
                " try again, and replace such a file by a rename"
            )

    def blank(self) -> None:
        """Put zeros in the mapping's place, so that a kernel which is reading it can finish."""
        self._is_blanked = True
        address = np.frombuffer(self.data, np.uint8).ctypes.data
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        _libc.mmap(address, len(self.data), mmap.PROT_READ, flags | _MAP_FIXED, -1, 0)


_open_files: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()


def _on_bus_error(number: int) -> None:
    """Run on a thread that has read past the end of a shrunken file. When this returns, the read is tried again."""
    files = [reference() for reference in _open_files.valuerefs()]
    changed = [file for file in files if file and file.has_changed()]
    for file in changed:
        file.blank()
    if not changed:  # The fault has another cause, so the second try goes to the handler that was there before.
        _libc.signal(number, _install_handler().replaced)


class _Handlers(NamedTuple):
    own: object  # This reference keeps the callback from being garbage-collected.
    replaced: ctypes.c_void_p


@cache
def _install_handler() -> _Handlers:
    """Install the handler in the C library, since Python's own signal handlers run too late for a fault."""
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)
    return _Handlers(handler, ctypes.c_void_p(_libc.signal(signal.SIGBUS, handler)))
