"""An index on disk. Its entries are tied to rows by fingerprints of their vectors, so no write need touch the file."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._api import UINT8, UINT64, Array

SUFFIX = ".npz"
_FORMAT = 1
_SEED = 0
_ROWS_AT_ONCE = 256
_log = logging.getLogger("opserve")


class SavedIndex(NamedTuple):
    facts: dict[str, Any]
    data: Array
    labels: Array
    fingerprints: Array  # Each label has one.


def path_of(folder: Path, table: str, column: str) -> Path:
    return folder / (hashlib.sha256(f"{table},{column}".encode()).hexdigest()[:32] + SUFFIX)


def fingerprints_of(vectors: Array) -> Array:
    """Hash each row to 64 bits: the sum of its words, each times a fixed random number."""
    row_bytes = vectors.shape[1] * vectors.itemsize
    word_bytes = next(size for size in (4, 2, 1) if row_bytes % size == 0)
    words = vectors.view(UINT8).view(f"u{word_bytes}")
    factors = np.random.PCG64(_SEED).random_raw(words.shape[1])
    fingerprints = np.empty(len(words), UINT64)
    for at in range(0, len(words), _ROWS_AT_ONCE):
        fingerprints[at : at + _ROWS_AT_ONCE] = words[at : at + _ROWS_AT_ONCE].astype(UINT64) @ factors
    return fingerprints


def matching_pairs(first: Array, second: Array) -> tuple[Array, Array]:
    """Pair off the equal fingerprints of two vectors, one to one. Return their positions in each."""
    first_order = first.argsort()
    second_order = second.argsort()
    first = first[first_order]
    second = second[second_order]
    repeats = np.arange(first.size) - first.searchsorted(first)
    partners = second.searchsorted(first) + repeats
    has_partner = partners < second.searchsorted(first, "right")
    return first_order[has_partner], second_order[partners[has_partner]]


def save(path: Path, saved: SavedIndex) -> None:
    """Write the file without waiting for the disk. One that a crash cuts short fails its checksums."""
    facts = np.frombuffer(json.dumps({"format": _FORMAT, **saved.facts}).encode(), UINT8)
    try:
        path.parent.mkdir(exist_ok=True)
        np.savez(path, facts=facts, data=saved.data, labels=saved.labels, fingerprints=saved.fingerprints)
    except OSError as error:  # A full disk is no reason to do without the index.
        _log.warning("an index could not be saved, so it will be built again at the next start: %r", error)
        with suppress(OSError):
            path.unlink()


def load(path: Path) -> SavedIndex:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        facts = json.loads(arrays["facts"].tobytes())
        if facts["format"] != _FORMAT:
            raise ValueError(f"it has format {facts['format']}")
        return SavedIndex(facts, arrays["data"], arrays["labels"], arrays["fingerprints"])
