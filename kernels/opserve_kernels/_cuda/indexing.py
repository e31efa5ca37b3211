"""Gathers, and scatters that replace. They move rows in the widest units that divide a row."""

import math
from typing import Any

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import (
    as_indices,
    capacity_for,
    ceil_div,
    layout_fields,
    merged_axes,
    padded,
    strides_of,
)
from opserve_kernels._cuda.programs import C_TYPES, PACK_BYTES
from opserve_kernels._datatypes import INT32, INT64, DType, Shape
from opserve_kernels._placement import DeviceTensor

_FILE = "move.cu"
_UNITS_PER_THREAD = 4


def position_type(count: int) -> DType:
    """Return the narrowest type of index that can number so many things."""
    return INT32 if count < 2**31 else INT64


def _gather_rows(out: DeviceTensor, row_length: int, source: str, *fields: Any) -> None:
    row_bytes = row_length * out.itemsize
    unit = math.gcd(row_bytes, PACK_BYTES)
    count = out.nbytes // unit
    threads = ceil_div(count, _UNITS_PER_THREAD)
    card_of(out).launch(_FILE, f"Gather<{source}, {unit}>", threads, out, count, row_bytes // unit, fields)


def gather(out: DeviceTensor, x: DeviceTensor, indices: DeviceTensor, layout: Shape) -> None:
    batches, outer, length, inner = layout
    if batches * outer == 1:
        _gather_rows(out, inner, "ByIndex", x, as_indices(indices), length)
        return
    count = indices.size // batches
    axes = merged_axes((batches, outer, count), (outer * length, length, 0), (count, 0, 1))
    capacity = capacity_for(len(axes))
    _gather_rows(out, inner, f"AlongAxis<{capacity}>", x, as_indices(indices), length, 1, layout_fields(axes, capacity))


def gathered(x: DeviceTensor, indices: DeviceTensor) -> DeviceTensor:
    """Return the rows of x at a vector of indices."""
    out = card_of(x).empty(x.dtype, (indices.size, *x.shape[1:]))
    gather(out, x, indices, (1, 1, len(x), x.size // len(x)))
    return out


def take_along_axis(out: DeviceTensor, x: DeviceTensor, indices: DeviceTensor, axis: int) -> None:
    strides = strides_of(x.shape)
    axes = merged_axes(out.shape, (*strides[:axis], 0, *strides[axis + 1 :]), strides_of(indices.shape))
    capacity = capacity_for(len(axes))
    fields = x, as_indices(indices), x.shape[axis], strides[axis], layout_fields(axes, capacity)
    _gather_rows(out, 1, f"AlongAxis<{capacity}>", *fields)


class Coordinates:
    """An index whose last axis holds coordinates, and the rows of a tensor that those address."""

    def __init__(self, index: DeviceTensor, shape: Shape) -> None:
        depth = index.shape[-1]
        self._card = card_of(index)
        self.count = math.prod(index.shape[:-1])
        self.rows = math.prod(shape[:depth])
        self.row_length = math.prod(shape[depth:])
        self.capacity = capacity_for(depth)
        self.fields = as_indices(index), depth, padded(shape[:depth])

    def row_numbers(self) -> DeviceTensor:
        numbers = self._card.empty(position_type(self.rows), (self.count,))
        kernel = f"WriteRowNumbers<{C_TYPES[numbers.dtype]}, {self.capacity}>"
        self._card.launch(_FILE, kernel, self.count, numbers, self.count, self.fields)
        return numbers

    def last_updates(self) -> DeviceTensor:
        """Return the last position that addresses each row, or -1."""
        last = self._card.filled(position_type(self.count), (self.rows,), 0xFF)
        kernel = f"FindLastUpdates<{C_TYPES[last.dtype]}, {self.capacity}>"
        self._card.launch(_FILE, kernel, self.count, last, self.count, self.fields)
        return last


def gather_nd(out: DeviceTensor, x: DeviceTensor, index: DeviceTensor) -> None:
    coordinates = Coordinates(index, x.shape)
    _gather_rows(out, coordinates.row_length, f"ByCoordinates<{coordinates.capacity}>", x, coordinates.fields)


def scatter_nd_update(out: DeviceTensor, x: DeviceTensor, index: DeviceTensor, updates: DeviceTensor) -> None:
    coordinates = Coordinates(index, x.shape)
    _gather_rows(out, coordinates.row_length, "Updated", x, updates, as_indices(coordinates.last_updates()))


def put_rows(out: DeviceTensor, rows: DeviceTensor, values: DeviceTensor) -> None:
    """Replace distinct rows in place. Their INT64 numbers are not checked."""
    row_bytes = values.nbytes // len(values)
    unit = math.gcd(row_bytes, PACK_BYTES)
    count = values.nbytes // unit
    card_of(out).launch(_FILE, f"PutRows<{unit}>", count, out, values, rows, count, row_bytes // unit)
