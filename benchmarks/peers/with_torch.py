from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from opserve_kernels._datatypes import BF16

_RENAMED = {"max": "amax", "min": "amin", "less_than": "lt", "greater_than": "gt", "equal": "eq", "equal_all": "equal"}


def _to_torch(value: Any, device: str) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == BF16:  # PyTorch does not know NumPy's bfloat16, so the raw bits are passed.
        tensor = torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(value)
    return tensor.to(device)


def _expanded(ids: Any, like: Any) -> Any:
    """Repeat each row's id for every element of the row, as PyTorch's scatter functions require."""
    trailing_ones = [1] * (like.dim() - 1)
    return ids.view(-1, *trailing_ones).expand_as(like)


def _segment_calls(mode: str, data: Any, ids: Any, count: int) -> list[Callable[[], Any]]:
    shape = (count, *data.shape[1:])
    element_ids = _expanded(ids, data)
    if mode == "sum":
        found = [
            lambda: data.new_zeros(shape).index_add_(0, ids, data),
            lambda: data.new_zeros(shape).scatter_add_(0, element_ids, data),
        ]
    else:
        found = [lambda: data.new_full(shape, -torch.inf).scatter_reduce_(0, element_ids, data, "amax")]

    def reduce_sorted() -> Any:
        offsets = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))
        return torch.segment_reduce(data, mode, offsets=offsets)

    is_sorted = (ids[1:] >= ids[:-1]).all()
    if is_sorted:
        found.append(reduce_sorted)
    return found


def _scatter_calls(op: str, x: Any, rows: Any, updates: Any) -> list[Callable[[], Any]]:
    element_ids = _expanded(rows, updates)
    suffix = "_" if op.endswith("_") else ""
    by_rows = "index_add" if "add" in op else "index_copy"
    by_elements = "scatter_add" if "add" in op else "scatter"
    return [
        partial(getattr(x, by_rows + suffix), 0, rows, updates),
        partial(getattr(x, by_elements + suffix), 0, element_ids, updates),
    ]


def calls(op: str, arguments: dict[str, Any], device: str = "cpu") -> list[Callable[[], Any]]:
    given = {name: _to_torch(value, device) for name, value in arguments.items()}
    x: Any = given.get("x")
    if "dims" in given or op.startswith("arg"):
        axis = given.get("dims", given.get("axis"))
        method = getattr(x, _RENAMED.get(op, op))
        if axis is None:
            return [method]
        found: list[Callable[[], Any]] = [partial(method, axis)]
        if op.startswith("arg"):
            found.append(lambda: getattr(x, op.removeprefix("arg"))(axis).indices)
        return found
    if op.startswith("segment"):
        return _segment_calls(op.removeprefix("segment_"), given["data"], given["segment_ids"], given["num_segments"])
    if op.startswith("scatter"):
        return _scatter_calls(op, x, given["index"][:, 0], given["updates"])
    match op:
        case "top_k":
            return [lambda: x.topk(given["k"]).values]
        case "normalize":
            return [partial(torch.nn.functional.normalize, x, dim=given["axis"])]
        case "cast":
            return [partial(x.to, getattr(torch, given["datatype"].name))]
        case "transpose":
            return [x.permute(given["perm"]).contiguous]
        case "gather":
            leading_axes = (slice(None),) * given["axis"]
            by_index = partial(x.__getitem__, (*leading_axes, given["indices"]))
            return [partial(x.index_select, given["axis"], given["indices"]), by_index]
        case "gather_nd":
            return [partial(x.__getitem__, given["index"].unbind(1))]
        case "embedding_bag":
            return [partial(torch.nn.functional.embedding_bag, given["indices"], x, given["offsets"], mode="sum")]
    return [partial(getattr(torch, _RENAMED.get(op, op)), *given.values())]
