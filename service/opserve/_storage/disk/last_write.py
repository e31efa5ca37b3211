"""A note of the last acknowledged write. It is kept outside SQLite, which silently drops the tail of a damaged WAL.

The note is written only after its commit, and never synced. So it may lag behind the catalogue, but is never ahead.
"""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from opserve._storage.disk.layout import CATALOGUE, damaged

_LENGTH = 160


def check_not_lost(path: Path, versions: Mapping[str, int], version_floor: int) -> None:
    """Raise an error if the catalogue, which has these versions, lacks the write that the note names."""
    try:
        checksum, _, text = path.read_bytes().strip().partition(b" ")
    except FileNotFoundError:
        return
    if text and checksum == b"%08x" % zlib.crc32(text):
        name, version = text.decode().split()
        if versions.get(name, version_floor) < int(version):
            problem = f"version {version} of {name!r} was acknowledged, as {path.name} says, but is not in it"
            raise damaged(path.with_name(f"{CATALOGUE}-wal"), problem)


class LastWrite:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)

    def note(self, name: str, version: int) -> None:
        text = f"{name} {version}".encode()
        with suppress(OSError):
            os.pwrite(self._descriptor, (b"%08x %s" % (zlib.crc32(text), text)).ljust(_LENGTH), 0)

    def close(self) -> None:
        os.close(self._descriptor)
