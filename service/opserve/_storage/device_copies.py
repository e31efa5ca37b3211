"""Caches resident tensors and columns on a device. Each is copied on first use, and eviction is LRU."""

import itertools
import threading
import weakref

from opserve._storage.device_copy import DeviceCopy
from opserve._storage.resident import Resident
from opserve_kernels._api import Array, Device, ProgrammableDevice, TooLargeError, UnsupportedError

_HEADROOM = 1.25  # A column that outgrows its copy gets this much room, so that it is seldom moved.


class DeviceCopies:
    def __init__(self, limit: int | None) -> None:
        """With no `limit`, the copies may take half of the device's memory."""
        self._limit = limit
        self._residents: weakref.WeakKeyDictionary[Resident, None] = weakref.WeakKeyDictionary()
        self._clock = itertools.count(1)
        self._copying = threading.Lock()
        self.copied_bytes = 0

    def _all(self) -> list[tuple[Resident, Device, DeviceCopy]]:
        residents = filter(None, (reference() for reference in self._residents.keyrefs()))
        return [(each, device, copy) for each in residents for device, copy in each.copies.copy().items()]

    @property
    def nbytes(self) -> int:
        return sum(copy.capacity for _, _, copy in self._all())

    def _make_room(self, nbytes: int, limit: int) -> None:
        while self.nbytes + nbytes > limit:
            resident, device, _ = min(self._all(), key=lambda entry: entry[2].last_used)
            resident.copies.pop(device, None)

    def _updated(self, copy: DeviceCopy, array: Array, device: ProgrammableDevice, limit: int) -> DeviceCopy | None:
        """Return the copy with its stale rows replaced, or None if the device has no memory for that."""
        capacity = copy.capacity if array.nbytes <= copy.capacity else min(int(array.nbytes * _HEADROOM), limit)
        self._make_room(capacity, limit)
        try:
            self.copied_bytes += copy.update(device, array, capacity)
        except TooLargeError:
            return None
        return copy

    def _current(self, resident: Resident, device: Device) -> DeviceCopy:
        array = resident.array
        copy = resident.copies.get(device)
        if copy and copy.is_current(array):
            return copy
        resident.copies.pop(device, None)  # If anything below fails, no half-updated copy is left in the cache.
        limit = device.total_bytes // 2 if self._limit is None else self._limit
        if array.nbytes > limit:
            raise UnsupportedError(
                f"a resident tensor has {array.nbytes} bytes, and --max-device-bytes lets CUDA hold {limit}"
            )
        if not isinstance(device, ProgrammableDevice):  # Such a device can only take a whole tensor.
            copy = None
        elif copy is not None:
            copy = self._updated(copy, array, device, limit)
        if copy is None:
            self._make_room(array.nbytes, limit)
            copy = DeviceCopy(device.upload(array), array)
            self.copied_bytes += array.nbytes
        resident.copies[device] = copy
        self._residents[resident] = None
        return copy

    def of(self, resident: Resident, device: Device) -> Array:
        """Return a tensor's copy on a device. It is valid only under the tensor's lock."""
        if not resident.array.size:
            return resident.array
        copy = resident.copies.get(device)
        if copy is None or not copy.is_current(resident.array):
            with self._copying:
                copy = self._current(resident, device)
        copy.last_used = next(self._clock)
        return copy.tensor
