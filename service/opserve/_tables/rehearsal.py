"""Warm-up: the calls that a table's verbs will make, on dummy rows, so that their loops are compiled beforehand."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opserve._storage.formats.table_schema import KEY, ColumnType, Schema, stored_columns
from opserve._tensors.backends import BackendChoice
from opserve._tensors.fitting import fitted
from opserve._tensors.searches import NEAREST
from opserve_kernels._api import BOOL, FLOATS, FP32, FP64, INT64, INTEGERS, Backend
from opserve_kernels._api.tables import KeyIndex

Calls: TypeAlias = Iterator[Callable[[], object]]
_SIZES = (1 << 8, 1 << 20)  # A column of so many bytes takes the loops for one thread, and then those for several.
_MAX_ROW_BYTES = 1 << 20
_QUERY_COUNTS = (1, 2, 32)  # Searches that share a pass take other loops than a lone one.
_COMPARISONS = ("greater_equal", "equal", "less_than", "greater_than", "less_equal", "not_equal")


def _use_an_index(count: int) -> None:
    index = KeyIndex()
    index.make_room(1, np.arange(0))
    index.find(np.arange(count))


def _column(spec: ColumnType, nbytes: int) -> Any:
    return np.ones((max(nbytes // spec.nbytes, 2), *spec.shape), spec.dtype)


def _reads(schema: Schema, nbytes: int, call: Callable[..., object]) -> Calls:
    numbers = {spec: None for name, spec in stored_columns(schema).items() if name != KEY and not spec.is_text}
    columns = [_column(spec, nbytes) for spec in numbers]
    vectors = [x for x in columns if x.ndim == 2 and x.dtype in NEAREST.datatypes]
    for x in vectors:
        yield partial(call, "nearest", x=x, queries=np.ones((1, x.shape[1]), FP32), k=1)
    for x in columns:
        yield partial(call, "gather", x=x, indices=np.arange(len(x)))
    for op in _COMPARISONS:
        yield from (partial(call, op, x=x, y=1) for x in columns if x.ndim == 1)
    mask = np.ones(nbytes, BOOL)
    yield partial(call, "logical_and", x=mask, y=mask)
    yield partial(call, "logical_or", x=mask, y=mask)
    yield partial(call, "logical_not", x=mask)
    yield partial(call, "gather", x=mask, indices=np.arange(nbytes // INT64.itemsize))  # A filter on text does this.
    for x in vectors:
        for count in _QUERY_COUNTS:
            for dtype in dict.fromkeys([FP32, x.dtype]):
                yield partial(call, "nearest", x=x, queries=np.ones((count, x.shape[1]), dtype), k=1)
        if x.dtype in FLOATS:
            yield partial(call, "embedding_bag", x=x, indices=np.arange(len(x) // 2 * 2).reshape(-1, 2))


def _writes(schema: Schema, nbytes: int) -> Calls:
    for name, spec in schema.items():
        if spec.dtype in FLOATS:
            yield partial(fitted, name, np.ones(nbytes // 2, FP32), spec.dtype)
            yield partial(fitted, name, np.ones(nbytes // 2, FP64), spec.dtype)
        elif spec.dtype in INTEGERS:
            yield partial(fitted, name, np.ones(nbytes // 2, INT64), spec.dtype)


def table_rehearsal(schema: Schema, backend: Backend) -> Calls:
    """Yield the warm-up calls. Reads come first, since a new table's first write compiles its own loops anyway."""
    schema = {name: spec for name, spec in schema.items() if spec.nbytes <= _MAX_ROW_BYTES}
    backends = BackendChoice(backend if backend.follows_the_data else None, backend).for_tables()
    for nbytes in _SIZES:
        yield from _reads(schema, nbytes, backends.rehearse)
        yield partial(_use_an_index, nbytes // INT64.itemsize)
        yield from _writes(schema, nbytes)
