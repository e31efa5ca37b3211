"""The kernel benchmark's cases, by family. `nbytes` is always the size of a case's largest data tensor."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._datatypes import BF16, BOOL, FP16, FP32, INT8, INT64, NAMES, UINT8, Array, DType

SIZES = {"4KB": 4 << 10, "1MB": 1 << 20, "64MB": 64 << 20}
_rng = np.random.default_rng(0)


class Case(NamedTuple):
    op: str
    label: str
    arguments: dict[str, Any]


def tensor(dtype: DType, nbytes: int, *trailing: int) -> Array:
    """Return a random tensor of about `nbytes`, whose axes after the first have the sizes `trailing`."""
    rows = max(nbytes // dtype.itemsize // int(np.prod(trailing)), 1)
    shape = (rows, *trailing)
    values: Array
    if dtype == BOOL:
        values = _rng.integers(0, 2, shape, INT8)
    elif dtype.kind == "i":
        values = _rng.integers(-100, 100, shape, INT8)
    else:
        values = _rng.random(shape, FP32) - np.float32(0.5)
    return values.astype(dtype, copy=False)


def _row_length(nbytes: int) -> int:
    return 1024 if nbytes >= 1 << 20 else 32


def _row_ids(rows: int, count: int, skewed: bool) -> Array:
    """Return random row ids. Skewed ones follow Zipf's law, so that a few rows are picked most of the time."""
    if not skewed:
        return _rng.integers(rows, size=count)
    by_popularity = _rng.permutation(rows)
    ranks = (_rng.zipf(1.2, count) - 1) % rows
    return np.asarray(by_popularity[ranks])


def _label(dtype: DType, row_shape: tuple[int, ...], skewed: bool) -> str:
    label = f"{NAMES[dtype]} {list(row_shape)}"
    return f"{label} skewed" if skewed else label


def _over_axes(ops: dict[str, tuple[DType, ...]], nbytes: int) -> Iterator[Case]:
    row = _row_length(nbytes)
    # A layout is the sizes of the axes after the first, and the axis to reduce.
    basic: dict[str, tuple[tuple[int, ...], int | None]] = {"rows": ((row,), 1), "columns": ((row,), 0)}
    fp32_only = {"whole": ((), None), "middle axis": ((row // 16, row // 16), 1), "short rows": ((8,), 1)}
    for op, dtypes in ops.items():
        axis_name = "axis" if op.startswith("arg") else "dims"
        for dtype in dtypes:
            layouts = basic | fp32_only if dtype == FP32 else basic
            for label, (trailing, axis) in layouts.items():
                x = tensor(dtype, nbytes, *trailing)
                # These values keep every contender from stopping early.
                if op == "all":
                    x[...] = True
                elif op == "any":
                    x[...] = False
                yield Case(op, f"{NAMES[dtype]} {label}", {"x": x, axis_name: axis})


def sums(nbytes: int) -> Iterator[Case]:
    return _over_axes({"sum": (FP32, FP16, BF16, INT8, INT64, BOOL), "mean": (FP16,)}, nbytes)


def extremes(nbytes: int) -> Iterator[Case]:
    return _over_axes({"max": (FP32, FP16, INT8), "min": (BF16, INT64)}, nbytes)


def truths(nbytes: int) -> Iterator[Case]:
    return _over_axes({"all": (BOOL,), "any": (BOOL, FP16)}, nbytes)


def searches(nbytes: int) -> Iterator[Case]:
    yield from _over_axes({"argmax": (FP32, FP16, INT8), "argmin": (INT64,)}, nbytes)
    yield Case("top_k", "FP32 whole, k=100", {"x": tensor(FP32, nbytes), "k": 100})
    yield Case("top_k", "FP32 rows, k=5", {"x": tensor(FP32, nbytes, _row_length(nbytes)), "k": 5})


def segments(nbytes: int) -> Iterator[Case]:
    for width in ((), (64,)):
        data = tensor(FP32, nbytes, *width)
        count = max(len(data) // 32, 1)
        ids = _rng.permutation(len(data)) % count
        for op in ("segment_sum", "segment_max"):
            for label, given in (("sorted", np.sort(ids)), ("unsorted", ids)):
                arguments = {"data": data, "segment_ids": given, "num_segments": count}
                yield Case(op, f"FP32 {list(width)} {label}", arguments)


def comparisons(nbytes: int) -> Iterator[Case]:
    for dtype in (FP32, FP16, BF16, INT8, INT64):
        yield Case("less_than", f"{NAMES[dtype]} same shape", {"x": tensor(dtype, nbytes), "y": tensor(dtype, nbytes)})
    x = tensor(FP32, nbytes, _row_length(nbytes))
    for label, other in (("number", 0.25), ("row", x[0]), ("column", x[:, :1].copy())):
        yield Case("greater_than", f"FP32 with a {label}", {"x": x, "y": other})
    x = tensor(FP32, nbytes, 4)
    yield Case("equal", "FP32 with a short row", {"x": x, "y": x[0]})


def logic(nbytes: int) -> Iterator[Case]:
    for op, dtype in (("logical_and", BOOL), ("logical_or", FP32), ("bitwise_xor", INT8), ("bitwise_and", INT64)):
        yield Case(op, NAMES[dtype], {"x": tensor(dtype, nbytes), "y": tensor(dtype, nbytes)})
    yield Case("logical_not", "BOOL", {"x": tensor(BOOL, nbytes)})


def closeness(nbytes: int) -> Iterator[Case]:
    for dtype in (FP32, FP16):
        x = tensor(dtype, nbytes)
        for op in ("isclose", "allclose", "equal_all"):
            yield Case(op, NAMES[dtype], {"x": x, "y": x.copy()})


def gathers(nbytes: int) -> Iterator[Case]:
    for width, skewed in (((), False), ((), True), ((16,), False), ((100,), False), ((100,), True), ((1024,), False)):
        x = tensor(FP32, nbytes, *width)
        label = _label(FP32, width, skewed)
        yield Case("gather", label, {"x": x, "indices": _row_ids(len(x), len(x), skewed), "axis": 0})
    yield Case("gather", "FP32 columns", {"x": x, "indices": _row_ids(1024, 1024, False), "axis": 1})
    yield Case("gather_nd", "FP32 elements", {"x": x, "index": _rng.integers(x.shape, size=(x.size // 4, 2))})


def scatters(nbytes: int) -> Iterator[Case]:
    for op, width, skewed in (
        ("scatter_nd_add", (), False),
        ("scatter_nd_add", (64,), False),
        ("scatter_nd_add_", (64,), False),
        ("scatter_nd_add_", (64,), True),
        ("scatter_nd_update", (), False),
        ("scatter_nd_update_", (64,), False),
    ):
        x = tensor(FP32, nbytes, *width)
        updates = tensor(FP32, nbytes, *width)
        # An update gets distinct rows, since the peers do not define which duplicate wins.
        rows = _rng.permutation(len(x)) if "update" in op else _row_ids(len(x), len(x), skewed)
        yield Case(op, _label(FP32, width, skewed), {"x": x, "index": rows[:, None], "updates": updates})


def bags(nbytes: int) -> Iterator[Case]:
    for dtype, width, skewed in (
        (FP32, 16, False),
        (FP32, 64, False),
        (FP32, 100, False),
        (FP32, 384, False),
        (FP32, 64, True),
        (FP16, 64, False),
    ):
        x = tensor(dtype, nbytes, width)
        count = max(len(x) // 32, 1)
        arguments = {"x": x, "indices": _row_ids(len(x), count * 32, skewed), "offsets": np.arange(count) * 32}
        yield Case("embedding_bag", _label(dtype, (width,), skewed), arguments)


def arithmetic(nbytes: int) -> Iterator[Case]:
    """Yield the ops that usually sit between a model and a reduction: arithmetic, casts, transposes and softmaxes."""
    row = _row_length(nbytes)
    for dtype in (FP32, FP16):
        x = tensor(dtype, nbytes, row)
        y = tensor(dtype, nbytes, row)
        name = NAMES[dtype]
        positive = (abs(y) + 1).astype(dtype)
        yield Case("add", f"{name} same shape", {"x": x, "y": y})
        yield Case("multiply", f"{name} with a row", {"x": x, "y": y[0]})
        yield Case("divide", f"{name} with a column", {"x": x, "y": positive[:, :1].copy()})
        yield Case("cast", f"{name} to the other", {"x": x, "datatype": FP16 if dtype == FP32 else FP32})
        yield Case("where", name, {"condition": tensor(BOOL, x.size, row), "x": x, "y": y})
        yield Case("transpose", f"{name} matrix", {"x": x, "perm": (1, 0)})
        yield Case("sigmoid", name, {"x": x})
        yield Case("exp", name, {"x": x})
        yield Case("log", name, {"x": positive})
        for op in ("softmax", "log_softmax", "normalize"):
            yield Case(op, f"{name} rows", {"x": x, "axis": 1})
    pixels = tensor(INT8, nbytes // 4).view(UINT8)
    yield Case("cast", "UINT8 to FP32", {"x": pixels, "datatype": FP32})
    yield Case("subtract", "INT64 same shape", {"x": tensor(INT64, nbytes), "y": tensor(INT64, nbytes)})
    images = tensor(FP32, nbytes, row // 4, 32, 3)
    yield Case("transpose", "FP32 to channels first", {"x": images, "perm": (0, 3, 1, 2)})
    yield Case("softmax", "FP32 columns", {"x": tensor(FP32, nbytes, row), "axis": 0})
    yield Case("softmax", "FP32 short rows", {"x": tensor(FP32, nbytes, 8), "axis": 1})


_IN_ORDER = (
    sums,
    extremes,
    truths,
    searches,
    segments,
    comparisons,
    logic,
    closeness,
    gathers,
    scatters,
    bags,
    arithmetic,
)
FAMILIES: dict[str, Callable[[int], Iterator[Case]]] = {family.__name__: family for family in _IN_ORDER}
