"""The kernel benchmark's cases, each with NumPy's best call for the same job."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import BF16, BOOL, FP16, FP32, FP64, INT8, INT64, NAMES, Array, DType

_rng = np.random.default_rng(0)


class Case(NamedTuple):
    label: str
    op: str
    arguments: dict[str, Any]
    numpy: Callable[[], Any]


def tensor(dtype: DType, nbytes: int, *trailing: int) -> Array:
    shape = (max(nbytes // dtype.itemsize // int(np.prod(trailing)), 1), *trailing)
    if dtype == BOOL:
        return _rng.random(shape) < 0.5
    return (
        _rng.integers(-100, 100, shape, dtype) if dtype.kind == "i" else _rng.standard_normal(shape, FP32).astype(dtype)
    )


def _layouts(dtype: DType, nbytes: int) -> Iterator[tuple[str, Array, int | None]]:
    yield "rows", tensor(dtype, nbytes, 1024), 1
    yield "columns", tensor(dtype, nbytes, 1024), 0
    if dtype == FP32:
        yield "whole", tensor(dtype, nbytes), None
        yield "middle axis", tensor(dtype, nbytes, 64, 64), 1
        yield "short rows", tensor(dtype, nbytes, 8), 1


def _over_axes(ops: dict[str, tuple[DType, ...]], nbytes: int) -> Iterator[Case]:
    for op, dtypes in ops.items():
        for dtype in dtypes:
            for label, x, axis in _layouts(dtype, nbytes):
                if op in ("all", "any"):  # Neither side may stop early.
                    x[...] = op == "all"
                if op == "prod":
                    x = np.sign(x)
                where = {"axis": axis} if op.startswith("arg") else {"dims": axis}
                # Summed in their own type, halves give a wrong answer.
                wide = {"dtype": FP32} if op in ("sum", "mean") and dtype in (FP16, BF16) else {}
                yield Case(f"{NAMES[dtype]} {label}", op, {"x": x, **where}, partial(getattr(x, op), axis, **wide))


def sums(nbytes: int) -> Iterator[Case]:
    return _over_axes({"sum": (FP32, FP64, FP16, BF16, INT8, INT64, BOOL), "mean": (FP64,), "prod": (FP64,)}, nbytes)


def extremes(nbytes: int) -> Iterator[Case]:
    return _over_axes({"max": (FP32, FP16, INT8, INT64), "min": (FP64, BF16)}, nbytes)


def truths(nbytes: int) -> Iterator[Case]:
    return _over_axes({"all": (BOOL,), "any": (BOOL, FP32)}, nbytes)


def _top_values(x: Array, k: int) -> Array:
    best = np.take_along_axis(x, x.argpartition(-k)[..., -k:], -1)
    return np.sort(best)[..., ::-1]


def searches(nbytes: int) -> Iterator[Case]:
    yield from _over_axes({"argmax": (FP32, FP16, INT8, INT64), "argmin": (FP64,)}, nbytes)
    for label, trailing, k in (("whole", (), 100), ("rows", (1024,), 5)):
        x = tensor(FP32, nbytes, *trailing)
        yield Case(f"FP32 {label}, k={k}", "top_k", {"x": x, "k": k}, partial(_top_values, x, k))


def _reduce_sorted(ufunc: np.ufunc, data: Array, ids: Array) -> Array:
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    out = np.zeros((ids[-1] + 1, *data.shape[1:]), data.dtype)
    out[ids[starts]] = ufunc.reduceat(data, starts)
    return out


def _reduce_unsorted(ufunc: np.ufunc, data: Array, ids: Array) -> Array:
    out = np.full((ids.max() + 1, *data.shape[1:]), 0 if ufunc is np.add else -np.inf, data.dtype)
    ufunc.at(out, ids, data)
    return out


def segments(nbytes: int) -> Iterator[Case]:
    for width in ((), (64,)):
        data = tensor(FP32, nbytes, *width)
        ids = _rng.permutation(len(data)) // 32
        for op, ufunc in (("segment_sum", np.add), ("segment_max", np.maximum)):
            for label, given, reduce in (("sorted", np.sort(ids), _reduce_sorted), ("unsorted", ids, _reduce_unsorted)):
                arguments = {"data": data, "segment_ids": given}
                yield Case(f"FP32 {list(width)} {label}", op, arguments, partial(reduce, ufunc, data, given))


def comparisons(nbytes: int) -> Iterator[Case]:
    for dtype in (FP32, FP16, INT8, INT64):
        x, y = tensor(dtype, nbytes, 1024), tensor(dtype, nbytes, 1024)
        yield Case(f"{NAMES[dtype]} same shape", "less_than", {"x": x, "y": y}, partial(np.less, x, y))
    x = tensor(FP32, nbytes, 1024)
    for label, other in (("number", 0.5), ("row", x[0]), ("column", x[:, :1].copy())):
        yield Case(f"FP32 with a {label}", "greater_than", {"x": x, "y": other}, partial(np.greater, x, other))
    x = tensor(FP32, nbytes, 4)
    yield Case("FP32 with a short row", "equal", {"x": x, "y": x[0]}, partial(np.equal, x, x[0]))


def logic(nbytes: int) -> Iterator[Case]:
    for op, dtype in (("logical_and", BOOL), ("logical_or", FP32), ("bitwise_xor", INT8), ("bitwise_and", INT64)):
        x, y = tensor(dtype, nbytes), tensor(dtype, nbytes)
        yield Case(NAMES[dtype], op, {"x": x, "y": y}, partial(getattr(np, op), x, y))
    x = tensor(BOOL, nbytes)
    yield Case("BOOL", "logical_not", {"x": x}, partial(np.logical_not, x))


def closeness(nbytes: int) -> Iterator[Case]:
    for dtype in (FP32, FP64):
        x = tensor(dtype, nbytes)
        for op, peer in (("isclose", "isclose"), ("allclose", "allclose"), ("equal_all", "array_equal")):
            y = x.copy()
            yield Case(NAMES[dtype], op, {"x": x, "y": y}, partial(getattr(np, peer), x, y))


def gathers(nbytes: int) -> Iterator[Case]:
    for width in ((), (16,), (100,), (1024,)):
        x = tensor(FP32, nbytes, *width)
        indices = _rng.integers(len(x), size=len(x))
        yield Case(f"FP32 {list(width)} rows", "gather", {"x": x, "indices": indices}, partial(x.take, indices, 0))
    indices = _rng.integers(1024, size=1024)
    yield Case("FP32 columns", "gather", {"x": x, "indices": indices, "axis": 1}, partial(x.take, indices, 1))
    index = _rng.integers(x.shape, size=(x.size // 4, 2))
    yield Case("FP32 elements", "gather_nd", {"x": x, "index": index}, lambda: x[index[:, 0], index[:, 1]])


def _add_at(x: Array, rows: Array, updates: Array) -> Array:
    out = x.copy()
    np.add.at(out, rows, updates)
    return out


def scatters(nbytes: int) -> Iterator[Case]:
    for width in ((), (64,)):
        x, updates = tensor(FP32, nbytes, *width), tensor(FP32, nbytes, *width)
        rows = _rng.integers(len(x), size=len(x))
        arguments = {"x": x, "index": rows[:, None], "updates": updates}
        yield Case(f"FP32 {list(width)} rows", "scatter_nd_add", arguments, partial(_add_at, x, rows, updates))


def _assigned(x: Array, rows: Array, updates: Array) -> Array:
    out = x.copy()
    out[rows] = updates
    return out


def _bag_sums(x: Array, indices: Array) -> Array:
    return np.asarray(x.take(indices, 0).sum(1, dtype=FP32))


def tables(nbytes: int) -> Iterator[Case]:
    for dtype, width in ((FP32, 16), (FP32, 64), (FP32, 100), (FP32, 384), (FP16, 64)):
        x = tensor(dtype, nbytes, width)
        bags = _rng.integers(len(x), size=(max(len(x) // 32, 1), 32))
        arguments = {"x": x, "indices": bags.ravel(), "offsets": np.arange(len(bags)) * 32}
        yield Case(f"{NAMES[dtype]} [{width}] rows", "embedding_bag", arguments, partial(_bag_sums, x, bags))
    for trailing in ((), (64,)):
        x, updates = tensor(FP32, nbytes, *trailing), tensor(FP32, nbytes, *trailing)
        rows = _rng.permutation(len(x))
        arguments = {"x": x, "index": rows[:, None], "updates": updates}
        yield Case(f"FP32 {list(trailing)} rows", "scatter_nd_update", arguments, partial(_assigned, x, rows, updates))


FAMILIES: dict[str, Callable[[int], Iterator[Case]]] = {
    family.__name__: family
    for family in (sums, extremes, truths, searches, segments, comparisons, logic, closeness, gathers, scatters, tables)
}
