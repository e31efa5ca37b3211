"""One resident tensor, and readers that see one version of it while writes go on."""

import threading
from collections.abc import Iterator
from typing import Self

import numpy as np

from opserve._runtime.budget import Budget, Lease
from opserve._storage.device_copy import DeviceCopy
from opserve._storage.mapped_file import MappedFile
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._api import UINT8, Array, Device, RowWrite, TensorSpec

_BLOCK = 256  # Old contents are kept in blocks of this many bytes, whatever the rows of a write are.
PIECE_BYTES = 1 << 22


def allocate(spec: TensorSpec) -> Array:
    """Return memory that starts at a cache line, so that rows span as few of them as they can."""
    return np.ndarray(spec.shape, spec.dtype, aligned_buffer(spec.nbytes))


class SnapshotLostError(Exception):
    """A reader needed more memory than the budget had, or its file was overwritten."""


class Resident:
    """A named tensor. Row updates change its array in place, and any other write makes a new `Resident`."""

    def __init__(self, array: Array, version: int, lease: Lease, file: MappedFile | None = None) -> None:
        self.array = array
        self.version = version
        self.file = file
        self.key: str | None = None  # This is the tensor's key in its safetensors file, if the name differs from it.
        self.retired = False
        self.readers: list[SnapshotReader] = []
        self.copies: dict[Device, DeviceCopy] = {}
        self._lease = lease
        self._guard = threading.Lock()

    def retire(self) -> None:
        """Mark the tensor as deleted or replaced. Its memory stays in the budget until the last reader closes."""
        self.retired = True
        self.copies.clear()
        self.forget(None)

    @property
    def held_bytes(self) -> int:
        return self._lease.nbytes

    def absorb(self, lease: Lease) -> None:
        """Keep a further lease for as long as the tensor's own."""
        self._lease.absorb(lease)

    def update_rows(self, update: RowWrite) -> None:
        if self.readers or self.copies:
            self._before_change(update.rows(), update.table)
        update.apply()

    def set_rows(self, rows: Array, values: Array) -> None:
        self._before_change(rows, values)
        if values.size:
            self.array.reshape(-1, values.shape[1])[rows] = values

    def _before_change(self, rows: Array, matrix: Array) -> None:
        """Tell the readers and the device copies. Every write of rows, to a tensor or a column, calls this first."""
        for reader in self.readers:
            reader.preserve(rows, matrix.shape[1] * matrix.itemsize)
        for device, copy in self.copies.copy().items():
            if not copy.note(rows, matrix.shape[1]):
                self.copies.pop(device, None)

    def watch(self, reader: "SnapshotReader") -> None:
        with self._guard:
            self.readers = [*self.readers, reader]

    def forget(self, reader: "SnapshotReader | None") -> None:
        with self._guard:
            self.readers = [other for other in self.readers if other is not reader]
            if self.retired and not self.readers:
                self._lease.release()


class SnapshotReader:
    """A tensor's bytes as of one version, read once from front to back while writes go on.

    Open it under the tensor's lock. A writer calls `preserve` before it changes rows.
    """

    def __init__(self, resident: Resident, budget: Budget, open_readers: set["SnapshotReader"]) -> None:
        self.version = resident.version
        self.spec = TensorSpec(resident.array.dtype, resident.array.shape)
        flat = resident.array.reshape(-1).view(UINT8)
        whole = flat.size - flat.size % _BLOCK
        self._resident: Resident | None = resident
        self._blocks: Array = flat[:whole].reshape(-1, _BLOCK)
        self._tail = flat[whole:].tobytes()
        self._next_block = 0
        # If block b has a slot, its old bytes are _saved[_slots[b] - 1].
        self._saved = self._slots = np.empty(0, UINT8)
        self._lease = Lease(budget)
        self._guard = threading.RLock()
        self._open_readers = open_readers
        open_readers.add(self)
        resident.watch(self)

    @property
    def extra_bytes(self) -> int:
        """Return the memory that is held only for this reader."""
        resident = self._resident
        if resident and resident.retired:
            return self._lease.nbytes + resident.held_bytes
        return self._lease.nbytes

    def preserve(self, rows: Array, row_bytes: int) -> None:
        """Save the unread blocks that these rows touch. If the budget has no room for them, close the reader."""
        first_blocks = rows * row_bytes // _BLOCK
        last_blocks = ((rows + 1) * row_bytes - 1) // _BLOCK
        spanned = np.minimum(first_blocks[:, None] + np.arange(row_bytes // _BLOCK + 2), last_blocks[:, None])
        with self._guard:
            blocks = np.unique(spanned[(spanned >= self._next_block) & (spanned < len(self._blocks))])
            if not blocks.size:
                return
            if not self._slots.size:  # The system commits these pages only as they are written.
                self._slots = np.zeros(len(self._blocks), np.min_scalar_type(len(self._blocks)))
                self._saved = np.empty_like(self._blocks)
            blocks = blocks[self._slots[blocks] == 0]
            used = self._lease.nbytes // _BLOCK
            if not self._lease.try_resize((used + blocks.size) * _BLOCK):
                self.close()
                return
            self._saved[used : used + blocks.size] = self._blocks[blocks]
            self._slots[blocks] = np.arange(used + 1, used + 1 + blocks.size)

    def _next_piece(self) -> Array:
        with self._guard:
            if self._resident is None:
                raise SnapshotLostError("what was written meanwhile outgrew --max-memory-bytes")
            span = slice(self._next_block, self._next_block + PIECE_BYTES // _BLOCK)
            piece = self._blocks[span].copy()
            slots = self._slots[span]
            changed = np.flatnonzero(slots)
            if changed.size:
                piece[changed] = self._saved[slots[changed] - 1]
            self._next_block = span.stop
            if self._resident.file and self._resident.file.has_changed():
                raise SnapshotLostError("its file was overwritten in place")
        return piece.reshape(-1)

    def pieces(self) -> Iterator[bytes | memoryview]:
        for _ in range(0, self.spec.nbytes - len(self._tail), PIECE_BYTES):
            yield self._next_piece().data
        yield self._tail

    def close(self) -> None:
        with self._guard:
            resident = self._resident
            self._resident = None
            self._blocks = self._saved = self._slots = np.empty(0, UINT8)
            self._lease.release()
            self._open_readers.discard(self)
            if resident is not None:
                resident.forget(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
