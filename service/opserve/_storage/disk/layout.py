"""Opens the data folder: takes its lock, and checks its format or lays it out."""

import fcntl
import os
import sqlite3
from pathlib import Path
from typing import BinaryIO

from opserve._runtime.errors import StartupError
from opserve._storage.disk import catalogue
from opserve._storage.disk.snapshots import sync_folder

FORMAT_VERSION = 4
FORMAT = "FORMAT"
LOCK = "lock"
CATALOGUE = "catalogue.sqlite"
SNAPSHOTS = "snapshots"
INDEXES = "indexes"
RESERVE = "reserve"
LAST_WRITE = "last-write"


class FolderInUseError(StartupError):
    pass


def damaged(path: Path, problem: object) -> StartupError:
    return StartupError(f"{path} is damaged or missing: {problem}. Restore the data folder from a backup")


def _lay_out(root: Path) -> None:
    """Set up a new folder. FORMAT is written last, so an interrupted first start is simply repeated."""
    (root / SNAPSHOTS).mkdir(exist_ok=True)
    if any((root / SNAPSHOTS).iterdir()):
        raise damaged(root / FORMAT, "there are snapshots, but nothing says what format they have")
    for leftover in (CATALOGUE, f"{CATALOGUE}-journal", f"{CATALOGUE}-wal", LAST_WRITE):
        (root / leftover).unlink(missing_ok=True)
    catalogue.create(root / CATALOGUE)
    _write_format(root)
    sync_folder(root.absolute().parent)


def replace_durably(path: Path, text: str) -> None:
    staged = path.with_name(f"{path.name}.new")
    with staged.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)
    staged.replace(path)
    sync_folder(path.parent)


def _write_format(root: Path) -> None:
    replace_durably(root / FORMAT, f"{FORMAT_VERSION}\n")


def mark_as_current(root: Path) -> None:
    """Record the current format, which keeps older releases out. Do this before migrating, which is safe to repeat."""
    if int((root / FORMAT).read_bytes()) < FORMAT_VERSION:
        _write_format(root)


def _check_format(path: Path) -> None:
    text = path.read_bytes().strip()
    if not text.isdigit() or len(text) > 9 or not int(text):
        raise damaged(path, "it holds no format version")
    if int(text) > FORMAT_VERSION:
        raise StartupError(
            f"{path} says format {int(text)}, but this release reads up to {FORMAT_VERSION}; upgrade opserve"
        )


def claim(root: Path) -> BinaryIO:
    """Make the folder ready for use. It is this process's until the returned file closes, or the process dies."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = (root / LOCK).open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUseError(f"another server is using the data folder {root}") from None
        if not (root / FORMAT).exists():
            _lay_out(root)
        _check_format(root / FORMAT)
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"the data folder {root} cannot be used: {error}") from None
    return lock
