"""Translates NumPy-style indexing of a handle into ops. An index that the ops cannot match exactly is an error."""

import operator
from typing import Any

import numpy as np

from opserve_client._conditions import is_bool
from opserve_client._reference import Reference
from opserve_client._values import as_dtype, as_indices, as_tensor

_INT64_MAX = 2**63 - 1
_WHOLE = slice(None)


def _is_handle(value: Any) -> bool:
    return isinstance(value, Reference)


def _shape(tensor: Any) -> tuple[int, ...] | None:
    """Return the shape, or None for an expression, whose shape only the server knows."""
    return getattr(tensor, "shape", None)


def _parse_item(given: Any) -> Any:
    """Convert one item of an index to None, `...`, a slice, an int, or a tensor of indices or booleans."""
    if given is None or given is Ellipsis or isinstance(given, slice) or _is_handle(given):
        return given
    array = as_indices("index", given) if isinstance(given, list | tuple | range) else as_tensor("index", given)
    is_single_bool = array.dtype.kind == "b" and array.ndim == 0
    if array.dtype.kind not in "iub" or is_single_bool:
        raise IndexError(f"an index must be an integer, a slice, None, ..., integers or a mask, not {given!r:.80}")
    return int(array) if array.ndim == 0 else array


def _as_handle(t: Any, value: Any) -> Any:
    return value if _is_handle(value) else t._client.lazy(value)


def _is_array(item: Any) -> bool:
    return _is_handle(item) or isinstance(item, np.ndarray)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item == _WHOLE


def _slice_field(value: Any, default: int) -> int:
    """Return a slice's start, stop or step as an integer that fits INT64."""
    if value is None:
        return default
    return max(min(operator.index(value), _INT64_MAX), -_INT64_MAX)


def _sliced(t: Any, item: slice, axis: int) -> Any:
    step = _slice_field(item.step, default=1)
    if step > 0:
        start = _slice_field(item.start, default=0)
        stop = _slice_field(item.stop, default=_INT64_MAX)
    else:
        start = _slice_field(item.start, default=-1)
        stop = _slice_field(item.stop, default=-_INT64_MAX)
    return t.slice(start, stop, axis, step)


def _coordinates(t: Any, mask: Any) -> Any:
    """Return the coordinates that a mask selects. It must have the shape of the leading axes."""
    shape = _shape(t)
    mask_shape = _shape(mask)
    if shape is not None and mask_shape is not None:
        if shape[: len(mask_shape)] != mask_shape:
            raise IndexError(f"a mask of shape {list(mask_shape)} does not fit shape {list(shape)}")
        return mask.nonzero() if _is_handle(mask) else np.argwhere(mask)
    # Only the server knows the shapes. There, the reshape refuses a mask of another size.
    mask = _as_handle(t, mask)
    full_shape = t.shape_of()
    mask_rank = mask.shape_of().shape_of()
    leading_shape = full_shape.slice(0, mask_rank)
    return mask.reshape(leading_shape).logical_and(mask).nonzero()


def _check_supported(items: list[Any]) -> None:
    ellipses = [item for item in items if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ...")
    arrays = [item for item in items if _is_array(item)]
    if not arrays:
        return
    # Beside an array, NumPy treats integers as advanced indices too, and reorders the axes unless all are adjacent.
    advanced = [position for position, item in enumerate(items) if _is_array(item) or isinstance(item, int)]
    are_adjacent = advanced[-1] - advanced[0] < len(advanced)
    if len(arrays) > 1 or not are_adjacent:
        raise IndexError("NumPy would combine these indices into coordinates; use gather_nd, or index in two steps")
    if is_bool(arrays[0]) and len(items) > 1:
        shape = _shape(arrays[0])
        if shape is None or len(shape) != 1:
            raise IndexError("a mask beside other indices must be known to have rank 1; index in two steps")


def _with_rank_checked(t: Any, front: list[Any], back: list[Any]) -> Any:
    """Check that `t` has an axis for each item before and after `...`. For an expression, the server checks it."""
    leading = [item for item in front if item is not None]
    trailing = [item for item in back if item is not None]
    shape = _shape(t)
    if shape is not None:
        if len(leading) + len(trailing) > len(shape):
            raise IndexError(f"there are too many indices for shape {list(shape)}")
        return t
    # An op fails by itself on an axis that does not exist. That is not enough if the two ends could overlap,
    # or if the item furthest from its end is `:`, which runs no op.
    ends_may_overlap = bool(leading and trailing)
    furthest_items = leading[-1:] + trailing[:1]
    if not ends_may_overlap and not any(map(_is_whole, furthest_items)):
        return t
    # This slice keeps every element, and fails if an axis is missing or repeated.
    axes = [*range(len(leading)), *range(-len(trailing), 0)]
    return t.slice([0] * len(axes), [_INT64_MAX] * len(axes), axes)


def _apply(t: Any, items: list[Any], direction: int) -> Any:
    """Apply items from the first axis on, or from the last if `direction` is -1, so that the rank need not be known."""
    axis = 0 if direction > 0 else -1
    for position, item in enumerate(items):
        if item is None:
            t = t.unsqueeze(axis)
            result_axes = 1
        elif isinstance(item, slice):
            if not _is_whole(item):
                t = _sliced(t, item, axis)
            result_axes = 1
        elif isinstance(item, int):
            t = t.gather(item, axis)
            result_axes = 0
        elif is_bool(item):
            # The reshape refuses a mask whose length is not that of the axis.
            mask = _as_handle(t, item).reshape(t.shape_of().gather(axis))
            t = t.gather(mask.nonzero().squeeze(1), axis)
            result_axes = 1
        else:
            shape = _shape(item)
            if shape is None and position < len(items) - 1:
                raise IndexError("indices that are an expression must come last; index in two steps")
            t = t.gather(item, axis)
            result_axes = 0 if shape is None else len(shape)
        axis += direction * result_axes
    return t


def _split_at_ellipsis(items: list[Any]) -> tuple[list[Any], list[Any]]:
    for position, item in enumerate(items):
        if item is Ellipsis:
            return items[:position], items[position + 1 :]
    return items, []


def indexed(t: Any, key: Any) -> Any:
    """Return the expression for `t[key]`."""
    if not isinstance(key, tuple):
        key = (key,)
    items = [_parse_item(each) for each in key]
    _check_supported(items)
    if len(items) == 1 and is_bool(items[0]):
        return t.gather_nd(_coordinates(t, items[0]))
    front, back = _split_at_ellipsis(items)
    t = _with_rank_checked(t, front, back)
    t = _apply(t, front, direction=1)
    return _apply(t, back[::-1], direction=-1)


def row_update(t: Any, key: Any, rows: Any) -> tuple[Any, Any]:
    """Return the index and the updates for `t[key] = rows`."""
    if not t._is_resident:
        raise TypeError("only a resident tensor can be written; put it first, or use scatter_nd_update")
    item: Any = key if isinstance(key, tuple) else _parse_item(key)
    if isinstance(item, tuple) or item is None or item is Ellipsis or not t.shape:
        raise IndexError("only rows can be written, by an integer, a slice, integers or a mask; see scatter_nd_update_")
    if isinstance(item, slice):
        item = np.arange(*item.indices(len(t)))
    if is_bool(item):
        index = _coordinates(t, item)
    elif _is_handle(item):
        index = item.unsqueeze(-1)
    else:
        index = np.asarray(item)[..., None]
    if _is_handle(rows):
        return index, rows
    values = as_tensor("rows", rows)
    if values.dtype != t.dtype:
        values = as_dtype("rows", values, t.dtype)
    if not _is_handle(index):
        indexed_axes = index.shape[-1]
        updates_shape = index.shape[:-1] + t.shape[indexed_axes:]
        return index, np.broadcast_to(values, updates_shape)
    # Only the server knows how many rows there are, so `where` broadcasts the values to their shape there.
    always = t._client.lazy(np.array(True))
    return index, always.where(values, t.gather_nd(index))
