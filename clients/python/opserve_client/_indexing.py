"""Turns NumPy's index forms on a handle into ops. A form whose NumPy meaning they cannot give is an error."""

import operator
from typing import Any

import numpy as np

from opserve_client._conditions import is_bool
from opserve_client._reference import Reference
from opserve_client._values import as_dtype, as_indices, as_tensor

_FAR = 2**63 - 1
_WHOLE = slice(None)


def _is_handle(value: Any) -> bool:
    return isinstance(value, Reference)


def _shape(tensor: Any) -> tuple[int, ...] | None:
    """Return the shape, which an expression does not know."""
    return getattr(tensor, "shape", None)


def _item(given: Any) -> Any:
    """Return None, `...`, a slice, an int, or a tensor of indices or truth values."""
    if given is None or given is Ellipsis or isinstance(given, slice) or _is_handle(given):
        return given
    array = as_indices("index", given) if isinstance(given, list | tuple | range) else as_tensor("index", given)
    if array.dtype.kind not in "iub" or (array.dtype.kind == "b" and not array.ndim):
        raise IndexError(f"an index must be an integer, a slice, None, ..., integers or a mask, not {given!r:.80}")
    return array if array.ndim else int(array)


def _is_array(item: Any) -> bool:
    return _is_handle(item) or isinstance(item, np.ndarray)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item == _WHOLE


def _sliced(t: Any, cut: slice, axis: int) -> Any:
    step = 1 if cut.step is None else operator.index(cut.step)
    first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
    start, end = (
        usual if each is None else operator.index(each) for each, usual in ((cut.start, first), (cut.stop, last))
    )
    return t.slice(*(max(min(each, _FAR), -_FAR) for each in (start, end)), axis, max(min(step, _FAR), -_FAR))


def _coordinates(t: Any, mask: Any) -> Any:
    """Return the coordinates that a mask selects. It must have the shape of the leading axes."""
    shape, own = _shape(t), _shape(mask)
    if shape is not None and own is not None:
        if shape[: len(own)] != own:
            raise IndexError(f"a mask of shape {list(own)} does not fit shape {list(shape)}")
        return mask.nonzero() if _is_handle(mask) else np.argwhere(mask)
    # Only the server knows the shapes. There, the reshape refuses a mask of another size.
    mask = mask if _is_handle(mask) else t._client.lazy(mask)
    leading = t.shape_of().slice(0, mask.shape_of().shape_of())
    return mask.reshape(leading).logical_and(mask).nonzero()


def _check_form(items: list[Any]) -> None:
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can have only one ...")
    arrays = [item for item in items if _is_array(item)]
    picking = [at for at, item in enumerate(items) if _is_array(item) or isinstance(item, int)]
    if len(arrays) > 1 or (arrays and picking[-1] - picking[0] >= len(picking)):
        raise IndexError("NumPy would combine these indices into coordinates; use gather_nd, or index in two steps")
    if arrays and is_bool(arrays[0]) and len(items) > 1 and len(_shape(arrays[0]) or ()) != 1:
        raise IndexError("a mask beside other indices must be known to have rank 1; index in two steps")


def _with_rank_checked(t: Any, front: list[Any], back: list[Any]) -> Any:
    ahead, behind = ([item for item in items if item is not None] for items in (front, back))
    if (shape := _shape(t)) is not None:
        if len(ahead) + len(behind) > len(shape):
            raise IndexError(f"there are too many indices for shape {list(shape)}")
        return t
    if not ((ahead and behind) or any(map(_is_whole, [*ahead[-1:], *behind[:1]]))):
        return t  # The ops themselves reach the furthest axis.
    axes = [*range(len(ahead)), *range(-len(behind), 0)]
    return t.slice([0] * len(axes), [_FAR] * len(axes), axes)


def _apply(t: Any, items: list[Any], direction: int) -> Any:
    """Apply items from the front, or with `direction` -1 from the back, where the rank need not be known."""
    axis = 0 if direction > 0 else -1
    for at, item in enumerate(items):
        if item is None:
            t, made = t.unsqueeze(axis), 1
        elif isinstance(item, slice):
            t, made = t if _is_whole(item) else _sliced(t, item, axis), 1
        elif isinstance(item, int):
            t, made = t.gather(item, axis), 0
        elif is_bool(item):
            mask = item if _is_handle(item) else t._client.lazy(item)
            # The reshape refuses a mask whose length is not that of the axis.
            t, made = t.gather(mask.reshape(t.shape_of().gather(axis)).nonzero().squeeze(1), axis), 1
        elif (shape := _shape(item)) is None and items[at + 1 :]:
            raise IndexError("indices that are an expression must come last; index in two steps")
        else:
            t, made = t.gather(item, axis), len(shape or ())
        axis += direction * made
    return t


def indexed(t: Any, key: Any) -> Any:
    items = [_item(each) for each in (key if isinstance(key, tuple) else (key,))]
    _check_form(items)
    if len(items) == 1 and is_bool(items[0]):
        return t.gather_nd(_coordinates(t, items[0]))
    split = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    front, back = items[:split], items[split + 1 :]
    return _apply(_apply(_with_rank_checked(t, front, back), front, 1), back[::-1], -1)


def row_update(t: Any, key: Any, rows: Any) -> tuple[Any, Any]:
    """Return the index and the updates for `t[key] = rows`."""
    if not t._is_resident:
        raise TypeError("only a resident tensor can be written; put it first, or use scatter_nd_update")
    if isinstance(key, tuple) or (item := _item(key)) is None or item is Ellipsis or not t.shape:
        raise IndexError("only rows can be written, by an integer, a slice, integers or a mask; see scatter_nd_update_")
    if isinstance(item, slice):
        item = np.arange(*item.indices(len(t)))
    if is_bool(item):
        index = _coordinates(t, item)
    else:
        index = item.unsqueeze(-1) if _is_handle(item) else np.asarray(item)[..., None]
    if _is_handle(rows):
        return index, rows
    values = as_tensor("rows", rows)
    values = values if values.dtype == t.dtype else as_dtype("rows", values, t.dtype)
    if not _is_handle(index):
        return index, np.broadcast_to(values, index.shape[:-1] + t.shape[index.shape[-1] :])
    # Only the server knows how many rows there are, so it does the broadcasting.
    return index, t._client.lazy(np.array(True)).where(values, t.gather_nd(index))
