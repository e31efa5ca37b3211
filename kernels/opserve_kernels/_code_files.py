"""Keeps compiled code on disk, in files that several processes may write and read at once."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_folders() -> list[Path]:
    """Return where this machine's code may be kept. The first one that can be written is used."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "opserve")]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  This needs no home.
    return [Path(__file__).parent / "_native/__pycache__", Path(users, "opserve")]


def read_code(file_name: str, folders: Iterable[Path]) -> bytes | None:
    """Return the code in the first folder that has it. A file that is cut short or damaged counts as missing."""
    for folder in folders:
        with contextlib.suppress(OSError):
            data = (folder / file_name).read_bytes()
            if hashlib.sha256(data[_CHECKSUM_BYTES:]).digest() == data[:_CHECKSUM_BYTES]:
                return data[_CHECKSUM_BYTES:]
    return None


def write_code(file_name: str, folders: Iterable[Path], code: bytes) -> bool:
    """Return whether some folder took the code. If none did, that costs the next start time, and fails no request."""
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
