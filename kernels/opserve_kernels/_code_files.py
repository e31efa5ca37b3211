"""Keeps compiled code on disk, in files that several processes may write and read at once."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_folders() -> list[Path]:
    """Return the folders that may hold compiled code. The first writable one is used."""
    configured = os.environ.get("NUMBA_CACHE_DIR")
    if configured:
        return [Path(configured, "opserve")]
    # Unlike `Path.home`, `expanduser` does not raise for a user who has no home folder.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return [Path(__file__).parent / "_native/__pycache__", Path(user_cache, "opserve")]


def read_code(file_name: str, folders: Iterable[Path]) -> bytes | None:
    """Return the code in the first folder that has it. A file that is cut short or damaged counts as missing."""
    for folder in folders:
        with contextlib.suppress(OSError):
            data = (folder / file_name).read_bytes()
            checksum = data[:_CHECKSUM_BYTES]
            code = data[_CHECKSUM_BYTES:]
            if hashlib.sha256(code).digest() == checksum:
                return code
    return None


def write_code(file_name: str, folders: Iterable[Path], code: bytes) -> bool:
    """Save the code in the first writable folder, and return whether there was one.

    A failure is not an error, since it only means that the next start compiles the code again.
    """
    for folder in folders:
        staged = folder / f"{file_name}.{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                staged.write_bytes(hashlib.sha256(code).digest() + code)
                staged.replace(folder / file_name)
                return True
            finally:
                staged.unlink(missing_ok=True)
    return False
