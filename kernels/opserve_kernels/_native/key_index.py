"""A hash table from 64-bit keys to rows, with linear probing.

The hash is seeded with a random secret, so that a client cannot choose keys that collide.
"""

import secrets
from typing import Any

import numpy as np

from opserve_kernels._datatypes import INT64, UINT64, Array
from opserve_kernels._memory import empty
from opserve_kernels._native.intrinsics import prefetch, use_widest_vectors
from opserve_kernels._native.jit import INT, Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.pool import parallel_for

# A slot holds a key and its row plus one, so that zeroed memory is an empty table.
_KEY = 0
_ROW = 1
_SLOT_BYTES = 16
_CACHE_LINE = 64
_AHEAD = 32
_PROBE_COST = 256  # Finding a key takes about as long as a pass over this many bytes.
_ASSIGN, _NUMBER, _REMOVE = range(3)


@inline_jit
def _home(key: int, secret: Array, capacity: int) -> Any:
    """Return the slot where the search for a key begins. The secret's words are odd, so multiplying loses nothing."""
    mixed = np.uint64(key) ^ secret[0]
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * secret[1]
    mixed = (mixed ^ (mixed >> np.uint64(32))) * secret[2]
    return np.int64(np.int64(mixed >> np.uint64(12)) * (capacity * 2.0**-52))


@inline_jit
def _next(slot: int, capacity: int) -> Any:
    return np.uint64(0 if np.int64(slot) + 1 == capacity else np.int64(slot) + 1)


@inline_jit
def _probe(slots: Array, key: int, home: int) -> Any:
    """Return the key's slot, or the empty one that it would take."""
    slot = np.uint64(home)
    while (slots[slot, _KEY] != key) & (slots[slot, _ROW] != 0):
        slot = _next(slot, len(slots))
    return slot


@specialised
def _find_loop() -> Loop:
    def find(slots: Array, secret: Array, all_keys: Array, all_rows: Array, start: int, stop: int) -> None:
        use_widest_vectors()
        keys = all_keys[start:stop]
        rows = all_rows[start:stop]
        for i in range(keys.size):
            rows[i] = _home(keys[i], secret, len(slots))
        coming = rows[_AHEAD:]
        for i in range(keys.size):
            if i < coming.size:
                prefetch(slots, coming[i] * _SLOT_BYTES)
                prefetch(slots, coming[i] * _SLOT_BYTES + _CACHE_LINE)  # A search often runs on into the next line.
            rows[i] = slots[_probe(slots, keys[i], rows[i]), _ROW] - 1

    return Loop(find, (reads(INT64, 2), reads(UINT64), reads(INT64), writes(INT64)))


@specialised
def _change_loop() -> Loop:
    def change(slots: Array, secret: Array, keys: Array, rows: Array, action: int) -> None:
        capacity = len(slots)
        for i in range(keys.size):
            prefetch(slots, _home(keys[min(i + _AHEAD, keys.size - 1)], secret, capacity) * _SLOT_BYTES)
            hole = slot = _probe(slots, keys[i], _home(keys[i], secret, capacity))
            if action != _REMOVE:
                row = rows[i] if action == _ASSIGN else i
                slots[slot, _KEY] = keys[i]
                slots[slot, _ROW] = 1 + row
                continue
            # Later keys move up into the hole, so removals leave no tombstones that would slow a search.
            while slots[slot, _ROW]:
                slot = _next(slot, capacity)
                if not slots[slot, _ROW]:
                    break
                home = _home(slots[slot, _KEY], secret, capacity)
                if (np.int64(slot) - home) % capacity >= (np.int64(slot) - np.int64(hole)) % capacity:
                    slots[hole, _KEY] = slots[slot, _KEY]
                    slots[hole, _ROW] = slots[slot, _ROW]
                    hole = slot
            slots[hole, _ROW] = 0

    return Loop(change, (writes(INT64, 2), reads(UINT64), reads(INT64), reads(INT64), INT), takes_range=False)


def _capacity_for(count: int) -> int:
    """Return the number of slots for `count` keys. It depends only on `count`, so a restart needs no extra memory."""
    capacity = 16
    while 2 * capacity < 3 * count:
        capacity += capacity // 2
    return capacity


class KeyIndex:
    """Maps keys, given as INT64 or UINT64 vectors, to rows. After `make_room`, no change can fail or block."""

    def __init__(self) -> None:
        self._slots: Array = np.zeros((_capacity_for(0), 2), INT64)
        self._secret = np.array([secrets.randbits(64) | 1 for _ in range(3)], UINT64)

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    @staticmethod
    def nbytes_for(count: int) -> int:
        return _capacity_for(count) * _SLOT_BYTES

    @staticmethod
    def load_loops() -> None:
        _change_loop()
        _find_loop()

    def make_room(self, count: int, keys: Array) -> None:
        """Get ready to hold `count` keys. `keys` are those that it has now, by row."""
        _change_loop()
        if _capacity_for(count) > len(self._slots):
            self.rebuild(count, keys)

    def rebuild(self, count: int, keys: Array) -> None:
        """Start again with just the room for `count` keys, and with these keys, by row."""
        self._slots = np.zeros((_capacity_for(count), 2), INT64)  # The old slots are freed before these use any memory.
        _change_loop()(self._slots, self._secret, keys.view(INT64), keys.view(INT64), _NUMBER)

    def find(self, keys: Array) -> Array:
        """Return the row of each key, or -1."""
        rows = empty(keys.shape, INT64)
        arguments = self._slots, self._secret, keys.view(INT64).ravel(), rows.ravel()
        parallel_for(_find_loop(), keys.size, _PROBE_COST * keys.size, *arguments, per_thread=4)
        return rows

    def assign(self, keys: Array, rows: Array) -> None:
        _change_loop()(self._slots, self._secret, keys.view(INT64), rows, _ASSIGN)

    def remove(self, keys: Array) -> None:
        _change_loop()(self._slots, self._secret, keys.view(INT64), keys.view(INT64), _REMOVE)
