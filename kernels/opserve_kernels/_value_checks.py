"""Checks a tensor's values, on its device if it can. On a GPU a check only sets a flag, so the host need not wait."""

from collections.abc import Callable
from typing import NamedTuple

from opserve_kernels._catalogue.declaration import Bounds, NotNegative, ValueRule
from opserve_kernels._datatypes import UINT64, Array
from opserve_kernels._device import ProgrammableDevice
from opserve_kernels._native.bounds import check_bounds, usual_indices
from opserve_kernels._placement import device_of, on_host


class PendingCheck(NamedTuple):
    """A check that a device has started. Until it is settled, only that device's kernels may use the values.

    Those kernels replace a bad value with a safe one, so the result is wrong but no other memory is touched.
    """

    flag: Array
    check_on_host: Callable[[], object]  # This finds the bad value and raises an error that names it.

    def settle(self) -> None:
        """Wait for the check, and raise its error if it has one."""
        if on_host(self.flag):
            self.check_on_host()


def start_check(tensor: Array, rule: ValueRule) -> tuple[PendingCheck, ...]:
    """Check a tensor now, or return the check that its device has started."""
    device = device_of(tensor)
    # An axis of size 0 has no safe index that a kernel could use in place of a bad one.
    if isinstance(device, ProgrammableDevice) and tensor.size and not (isinstance(rule, Bounds) and 0 in rule.sizes):
        return (PendingCheck(device.flag_breach(tensor, rule), lambda: check_bounds(on_host(tensor), rule)),)
    check_bounds(on_host(tensor), rule)
    return ()


def as_usual_indices(name: str, indices: Array) -> tuple[Array, tuple[PendingCheck, ...]]:
    """Return indices of another integer type as INT64, with any check that they fit which is still pending."""
    device = device_of(indices)
    if not isinstance(device, ProgrammableDevice):
        return usual_indices(name, on_host(indices)), ()
    widened = device.as_int64(indices)
    if indices.dtype != UINT64:
        return widened, ()
    flag = device.flag_breach(widened, NotNegative(name))
    return widened, (PendingCheck(flag, lambda: usual_indices(name, on_host(indices))),)


def check_indices(name: str, indices: Array, size: int, wraps: bool) -> None:
    """Check at once that INT32 or INT64 indices lie within an axis."""
    for check in start_check(indices, Bounds(name, (size,), wraps)):
        check.settle()
