"""A resident tensor's copy on a device, and the rows that have been written since it was last brought up to date."""

import numpy as np

from opserve_kernels._api import Array, ProgrammableDevice

_MAX_NOTED_BYTES = 1 << 23  # If the list of a copy's stale rows outgrows this, the whole tensor is sent again.
_NOTE_BYTES = 256  # An entry of that list takes about this much, even for one row.
_PIECE_BYTES = 1 << 24


class DeviceCopy:
    """A write only marks its rows as stale, so the device cannot delay it or fail it. The next read sends them."""

    def __init__(self, tensor: Array, array: Array) -> None:
        self.tensor = tensor
        self.capacity = array.nbytes
        self.last_used = 0
        self._array = array  # A column gets a new array object whenever its table grows or shrinks.
        self._stale: dict[int, list[Array]] = {}  # The key is the row length, which may differ from write to write.
        self._noted_bytes = 0

    def is_current(self, array: Array) -> bool:
        return self._array is array and not self._stale

    def note(self, rows: Array, row_length: int) -> bool:
        """Mark rows that are about to change as stale. Return whether the copy is still worth keeping."""
        self._noted_bytes += _NOTE_BYTES + rows.nbytes
        if self._noted_bytes > _MAX_NOTED_BYTES:
            return False
        if rows.size and row_length:
            self._stale.setdefault(row_length, []).append(rows.astype(np.int64))
        return True

    def update(self, device: ProgrammableDevice, array: Array, capacity: int) -> int:
        """Send the rows that have changed, and return their size. The copy first grows to `capacity` bytes."""
        if capacity > self.capacity:
            self.tensor = device.moved(self.tensor, capacity)
            self.capacity = capacity
        tensor = device.mirroring(self.tensor, array)
        sent = 0
        for row_length, notes in self._stale.items():
            matrix = array.reshape(-1, row_length)
            rows = np.unique(np.concatenate(notes))
            rows = rows[rows < len(matrix)]  # The others have been deleted since.
            step = max(_PIECE_BYTES // (row_length * array.itemsize), 1)
            for at in range(0, rows.size, step):
                piece = rows[at : at + step]
                device.put_rows(tensor, piece, matrix[piece])
            sent += rows.size * row_length * array.itemsize
        self.tensor = tensor  # This comes before the rest, since a reader that finds the copy current takes no lock.
        self._array = array
        self._stale = {}
        self._noted_bytes = 0
        return sent
