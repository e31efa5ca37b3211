from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from opserve_kernels._datatypes import BF16

_RENAMED = {"max": "amax", "min": "amin", "less_than": "lt", "greater_than": "gt", "equal": "eq", "equal_all": "equal"}


def _shared(value: Any, device: str) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    tensor = (
        torch.from_numpy(value.view(np.int16)).view(torch.bfloat16) if value.dtype == BF16 else torch.from_numpy(value)
    )
    return tensor.to(device)


def _segment_calls(mode: str, data: Any, ids: Any, count: int) -> list[Callable[[], Any]]:
    shape, spread = (count, *data.shape[1:]), ids.view(-1, *[1] * (data.dim() - 1)).expand_as(data)
    if mode == "sum":
        found = [
            lambda: data.new_zeros(shape).index_add_(0, ids, data),
            lambda: data.new_zeros(shape).scatter_add_(0, spread, data),
        ]
    else:
        found = [lambda: data.new_full(shape, -torch.inf).scatter_reduce_(0, spread, data, "amax")]
    if (ids[1:] >= ids[:-1]).all():
        found.append(
            lambda: torch.segment_reduce(
                data, mode, offsets=torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))
            )
        )
    return found


def _scatter_calls(op: str, x: Any, rows: Any, updates: Any) -> list[Callable[[], Any]]:
    spread, suffix = rows.view(-1, *[1] * (x.dim() - 1)).expand_as(updates), "_" * op.endswith("_")
    by_rows, by_elements = ("index_add", "scatter_add") if "add" in op else ("index_copy", "scatter")
    return [
        partial(getattr(x, by_rows + suffix), 0, rows, updates),
        partial(getattr(x, by_elements + suffix), 0, spread, updates),
    ]


def calls(op: str, arguments: dict[str, Any], device: str = "cpu") -> list[Callable[[], Any]]:
    a = {name: _shared(value, device) for name, value in arguments.items()}
    x: Any = a.get("x")
    if "dims" in a or op.startswith("arg"):
        axis = a.get("dims", a.get("axis"))
        found: list[Callable[[], Any]] = [partial(getattr(x, _RENAMED.get(op, op)), *([] if axis is None else [axis]))]
        if op.startswith("arg") and axis is not None:
            found.append(lambda: getattr(x, op.removeprefix("arg"))(axis).indices)
        return found
    if op.startswith("segment"):
        return _segment_calls(op.removeprefix("segment_"), a["data"], a["segment_ids"], a["num_segments"])
    if op.startswith("scatter"):
        return _scatter_calls(op, x, a["index"][:, 0], a["updates"])
    match op:
        case "top_k":
            return [lambda: x.topk(a["k"]).values]
        case "normalize":
            return [partial(torch.nn.functional.normalize, x, dim=a["axis"])]
        case "cast":
            return [partial(x.to, getattr(torch, a["datatype"].name))]
        case "transpose":
            return [x.permute(a["perm"]).contiguous]
        case "gather":
            by_index = partial(x.__getitem__, (slice(None),) * a["axis"] + (a["indices"],))
            return [partial(x.index_select, a["axis"], a["indices"]), by_index]
        case "gather_nd":
            return [partial(x.__getitem__, a["index"].unbind(1))]
        case "embedding_bag":
            return [partial(torch.nn.functional.embedding_bag, a["indices"], x, a["offsets"], mode="sum")]
    return [partial(getattr(torch, _RENAMED.get(op, op)), *a.values())]
