"""Resident tensors on the device. Each version is copied over once, and the least recently used give way."""

import itertools
import threading
import weakref
from dataclasses import dataclass

from opserve._store.resident import Resident
from opserve_kernels._api import Array, UnsupportedError, cuda_device, may_block


@dataclass(slots=True)
class _Copy:
    version: int
    tensor: Array
    last_used: int = 0


class DeviceCopies:
    def __init__(self, limit: int | None) -> None:
        """With no `limit`, they may take half of the device's memory."""
        self._limit = limit
        self._copies: weakref.WeakKeyDictionary[Resident, _Copy] = weakref.WeakKeyDictionary()
        self._clock = itertools.count(1)
        self._copying = threading.Lock()
        self.copied_bytes = 0

    def _all(self) -> list[tuple[Resident, _Copy]]:
        residents = (reference() for reference in self._copies.keyrefs())
        return [(each, copy) for each in residents if each and (copy := self._copies.get(each))]

    @property
    def nbytes(self) -> int:
        return sum(copy.tensor.nbytes for _, copy in self._all())

    def _current(self, resident: Resident) -> _Copy | None:
        copy = self._copies.get(resident)
        return copy if copy is not None and copy.version == resident.version else None

    def _copy(self, resident: Resident) -> _Copy:
        device, nbytes = cuda_device(), resident.array.nbytes
        limit = device.total_bytes // 2 if self._limit is None else self._limit
        if nbytes > limit:
            raise UnsupportedError(
                f"a resident tensor has {nbytes} bytes, and --max-device-bytes lets CUDA hold {limit}"
            )
        self._copies.pop(resident, None)
        while self.nbytes + nbytes > limit:
            self._copies.pop(min(self._all(), key=lambda entry: entry[1].last_used)[0], None)
        self._copies[resident] = copy = _Copy(resident.version, device.upload(resident.array))
        self.copied_bytes += nbytes
        return copy

    def of(self, resident: Resident) -> Array:
        """Return a tensor's copy on the device. It is valid only under the tensor's lock."""
        if not resident.array.size:
            return resident.array
        if (copy := self._current(resident)) is None:
            may_block()
            with self._copying:
                copy = self._current(resident) or self._copy(resident)
        copy.last_used = next(self._clock)
        return copy.tensor
