"""Launches the `Map` kernel, which runs all the elementwise ops and the strided copies."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.geometry import capacity_for, ceil_div, layout_fields, merged_axes, strides_of
from opserve_kernels._cuda.programs import C_TYPES, PACK_BYTES
from opserve_kernels._datatypes import DType, Shape, unsigned_like
from opserve_kernels._placement import DeviceTensor

_SLOTS = 4  # A `Map` has an output and three operands.


class Step(NamedTuple):
    """The struct that a `Map` applies to each element."""

    name: str
    fields: tuple[Any, ...] = ()
    file: str = "elementwise.cu"
    is_verdict: bool = False  # The output is one BOOL that starts true, and that any false result clears.


class View(NamedTuple):
    """Some of a tensor's elements. The strides and the offset count elements."""

    tensor: DeviceTensor
    strides: Shape
    offset: int = 0


class _Walk(NamedTuple):
    pack_length: int
    capacity: int
    layout: tuple[Any, ...]


def _is_packable(axes: list[list[int]], offsets: Shape, length: int) -> bool:
    (size, *inner_strides), *outer_axes = axes
    if outer_axes and size % length:
        return False
    for slot, offset in enumerate(offsets):
        starts = [offset, *(strides[slot] for _, *strides in outer_axes)]
        if inner_strides[slot] and (inner_strides[slot] != 1 or any(start % length for start in starts)):
            return False
    return True


@lru_cache(maxsize=4096)
def _walk(shape: Shape, strides: tuple[Shape, ...], offsets: Shape, itemsize: int) -> _Walk:
    absent = [(0,) * len(shape)] * (_SLOTS - len(strides))
    axes = merged_axes(shape, *strides, *absent)
    length = PACK_BYTES // itemsize
    capacity = capacity_for(len(axes))
    pack_length = length if _is_packable(axes, offsets, length) else 1
    return _Walk(pack_length, capacity, layout_fields(axes, capacity))


def map_views(step: Step, shape: Shape, *views: View) -> None:
    """Fill the first view from the others. They all have this shape."""
    tensors, strides, offsets = zip(*views, strict=True)
    walk = _walk(shape, strides, offsets, max([tensor.itemsize for tensor in tensors]))
    types = [C_TYPES[tensor.dtype] for tensor in tensors]
    if step.is_verdict:
        types[0] = "Verdict"
    addresses = [view.tensor.allocation.address + view.offset * view.tensor.itemsize for view in views]
    count = math.prod(shape)
    per_thread = 2 * walk.pack_length if walk.pack_length > 1 else 4
    card_of(tensors[0]).launch(
        step.file,
        f"Map<{step.name}, {walk.pack_length}, {walk.capacity}, {', '.join(types)}>",
        ceil_div(count, per_thread),
        *(step.fields, addresses, [None] * (_SLOTS - len(views)), count, walk.layout),
    )


@lru_cache(maxsize=4096)
def _broadcast_strides(shape: Shape, rank: int) -> Shape:
    return strides_of(shape, rank)


def whole(tensor: DeviceTensor, rank: int) -> View:
    return View(tensor, _broadcast_strides(tensor.shape, rank))


def map_elements(step: Step, out: DeviceTensor, *operands: DeviceTensor) -> None:
    """Fill `out` from operands that broadcast to its shape."""
    map_views(step, out.shape, *[whole(tensor, out.ndim) for tensor in (out, *operands)])


def mapped(step: Step, dtype: DType, x: DeviceTensor, *others: DeviceTensor) -> DeviceTensor:
    """Return a new tensor with the shape of x."""
    out = card_of(x).empty(dtype, x.shape)
    map_elements(step, out, x, *others)
    return out


def bits(tensor: DeviceTensor) -> DeviceTensor:
    """Return a tensor as unsigned integers, so that one kernel moves all the types of a size."""
    return tensor.view(unsigned_like(tensor.dtype))


def cast(out: DeviceTensor, x: DeviceTensor) -> None:
    """Copy x into `out`, which has the same size in any shape."""
    if out.dtype == x.dtype:
        card_of(out).copy(out, x)
    else:
        map_elements(Step("Cast"), out.ravel(), x.ravel())


def converted(x: DeviceTensor, dtype: DType) -> DeviceTensor:
    return x if x.dtype == dtype else mapped(Step("Cast"), dtype, x)
