"""A stable sort, and the ops that search its result."""

from typing import NamedTuple

import numpy as np

from opserve_kernels._cuda import elementwise
from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import Indices, as_indices, ceil_div
from opserve_kernels._cuda.indexing import gathered, position_type
from opserve_kernels._cuda.maps import Step, converted, mapped
from opserve_kernels._cuda.programs import BLOCK, C_TYPES
from opserve_kernels._cuda.scan import running_counts
from opserve_kernels._datatypes import BOOL, INT32, INT64, UINT32, UINT64
from opserve_kernels._placement import DeviceTensor

_FILE = "sort.cu"
_DIGIT_BITS = 8
_TILE = 8 * BLOCK


class Sorted(NamedTuple):
    """The fields of `Sorted`. The default stands for items that are in order already."""

    was_unsorted: DeviceTensor | None = None
    given_keys: Indices = Indices()
    moved_keys: Indices = Indices()
    moved_order: Indices = Indices()


def sort_keys(x: DeviceTensor, is_descending: bool = False) -> DeviceTensor:
    """Return unsigned integers that sort as the elements do. NaN is the largest value."""
    flipped_bits = -1 if is_descending else 0
    return mapped(Step("SortKey", (flipped_bits,)), UINT64 if x.itemsize == 8 else UINT32, x)


def sort(keys: DeviceTensor, limit: int | None = None) -> Sorted:
    """Sort a non-empty tensor of 32- or 64-bit keys as unsigned numbers. Knowing a `limit` above all saves passes."""
    card = card_of(keys)
    count = keys.size
    key_bits = 8 * keys.itemsize
    if limit is not None:
        key_bits = min(max(limit - 1, 1).bit_length(), key_bits)
    key_type = INT32 if keys.itemsize == 4 or key_bits < 32 else INT64
    order_type = position_type(count)
    tiles = ceil_div(count, _TILE)
    threads = tiles * BLOCK
    is_unsorted = card.filled(INT32, (), 0)
    card.launch(_FILE, "FindDescent", threads, is_unsorted, as_indices(keys), count)
    moved = keys
    order = None
    for shift in range(0, key_bits, _DIGIT_BITS):
        counts = card.empty(INT32, (1 << _DIGIT_BITS, tiles))
        card.launch(_FILE, "CountDigits", threads, is_unsorted, counts, as_indices(moved), count, shift)
        ends = running_counts(counts)
        sources = as_indices(moved), as_indices(order)
        moved = card.empty(key_type, (count,))
        order = card.empty(order_type, (count,))
        kernel = f"MoveByDigit<{C_TYPES[key_type]}, {C_TYPES[order_type]}>"
        card.launch(_FILE, kernel, threads, is_unsorted, ends, moved, order, sources, count, shift)
    return Sorted(is_unsorted, as_indices(keys), as_indices(moved), as_indices(order))


def sorting_order(keys: DeviceTensor, limit: int | None = None) -> DeviceTensor:
    """Return the INT64 positions of the keys, from the lowest key on."""
    card = card_of(keys)
    order = card.empty(INT64, (keys.size,))
    card.launch(_FILE, "WriteOrder", keys.size, order, sort(keys, limit), keys.size)
    return order


def order_within_rows(keys: DeviceTensor) -> DeviceTensor:
    """Return the flat positions of a matrix's keys, row after row, and from the lowest key on in each."""
    rows, length = keys.shape
    order = sorting_order(keys)
    if rows == 1:
        return order
    card = card_of(keys)
    row_numbers = card.empty(INT64, order.shape)
    elementwise.binary("FloorDivide", row_numbers, order, card.operand(np.array(length, INT64)))
    return gathered(order, sorting_order(row_numbers, rows))


def first_positions(keys: DeviceTensor, in_order: Sorted, wanted: DeviceTensor | int) -> DeviceTensor:
    """Return where each wanted key begins among the sorted ones. A number stands for all the keys below it."""
    card = card_of(keys)
    count, listed = (wanted, None) if isinstance(wanted, int) else (wanted.size, wanted)
    positions = card.empty(INT64, (count,))
    card.launch(_FILE, "FindKeys", count, positions, None, as_indices(listed), in_order, count, keys.size)
    return positions


def isin(out: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    """An element is in y if it keeps its value in y's type, and that value's key is among y's keys."""
    card = card_of(out)
    if not y.size:
        card.driver.fill(out.allocation.address, 0, out.nbytes)
        return
    nearest = converted(x, y.dtype)
    keeps_value = card.empty(BOOL, x.shape)
    elementwise.compare("Equal", keeps_value, x, nearest)
    is_found = card.empty(BOOL, x.shape)
    wanted = as_indices(sort_keys(nearest))
    card.launch(_FILE, "FindKeys", x.size, None, is_found, wanted, sort(sort_keys(y)), x.size, y.size)
    elementwise.logical("And", out, keeps_value, is_found)
