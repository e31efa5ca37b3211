"""Which shard has a key. The hash is part of the stored format, so it must never change."""

import hashlib
from collections.abc import Iterator

import numpy as np

from opserve_kernels._api import BYTES, UINT16, UINT64, Array, charge_memory

HASH = "splitmix64"
_STEPS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_LAST_SHIFT = np.uint64(31)
_BYTES_PER_KEY = 40


def shards_of(keys: Array, count: int) -> Array:
    """Return the shard of each key of a vector."""
    if keys.dtype == BYTES:  # A text goes where the integer does that its 8-byte BLAKE2b digest spells.
        keys = np.frombuffer(b"".join([hashlib.blake2b(key, digest_size=8).digest() for key in keys]), "<u8")
    mixed = keys.view(UINT64) + _INCREMENT
    for shift, factor in _STEPS:
        mixed ^= mixed >> shift
        mixed *= factor
    mixed ^= mixed >> _LAST_SHIFT
    return (mixed % np.uint64(count)).astype(UINT16)


def split(keys: Array, count: int) -> Iterator[tuple[int, Array]]:
    """Yield each shard that has some of the keys, with their positions in order. An empty vector goes to shard 0."""
    charge_memory(_BYTES_PER_KEY * keys.size)
    shards = shards_of(keys, count)
    order = shards.argsort(kind="stable")
    start = 0
    for number, size in enumerate(np.bincount(shards, minlength=count).tolist()):
        if size or (number == 0 and not keys.size):
            yield number, order[start : start + size]
            start += size
