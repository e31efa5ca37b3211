"""Converts between Arrow's arrays and the tensors of a table's columns."""

import json
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opserve._cli.table_files.batches import BadValueError
from opserve._storage.formats.table_schema import ANY_LENGTH, TIMESTAMP, ColumnType
from opserve._storage.formats.texts import as_texts
from opserve_client._wire.table_values import as_json_list
from opserve_kernels._api import NAMES, Array

MOMENTS = pa.timestamp("us", "UTC")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def is_text(arrow_type: Any) -> bool:
    if pa.types.is_dictionary(arrow_type):
        return is_text(arrow_type.value_type)
    return arrow_type in _TEXTS


def first_true(mask: Any) -> int:
    """Return the position of the first true value, or -1."""
    return int(pc.index(mask, True).as_py())


def _from_decimals(values: Any, may_round: bool) -> Any:
    if values.type.scale <= 0:
        try:
            return values.cast(pa.int64())
        except pa.ArrowInvalid:
            return values.cast(pa.string())
    decimals = values.to_pylist()
    for position, each in enumerate(() if may_round else decimals):
        if each is not None and Decimal(repr(float(each))) != each:
            raise BadValueError(position, f"is {each}, which FP64 would round")
    return pa.array([None if each is None else float(each) for each in decimals], pa.float64())


def simplified(values: Any, may_round: bool) -> Any:
    """Return an array without the encodings and the rare types that stand for plain ones."""
    arrow_type = values.type
    if pa.types.is_dictionary(arrow_type):
        return simplified(values.dictionary_decode(), may_round)
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        if values.null_count:
            raise BadValueError(first_true(values.is_null()), "is missing")
        return _nested(values.to_numpy_ndarray() if len(values) else np.empty((0, *arrow_type.shape), np.float32))
    if isinstance(arrow_type, pa.UuidType):
        return pa.array([each and str(each) for each in values.to_pylist()], pa.string())
    if isinstance(arrow_type, pa.JsonType):
        return values.storage
    if pa.types.is_decimal(arrow_type):
        return _from_decimals(values, may_round)
    if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
        if getattr(arrow_type, "unit", None) == "ns":
            values = pc.floor_temporal(values.cast(pa.timestamp("ns")), unit="microsecond")
        return values.cast(pa.timestamp("us")).cast(MOMENTS)
    return values


def _elements(values: Any) -> tuple[Any, tuple[int, ...]]:
    """Return the elements of lists that all have one shape, and that shape."""
    shape: list[int] = []
    while True:
        if values.null_count:
            position = first_true(values.is_null()) // int(np.prod(shape))
            raise BadValueError(position, "lacks a number" if shape else "is missing, which a vector cannot be")
        if not isinstance(values.type, _LISTS):
            return values, tuple(shape)
        lengths = pc.list_value_length(values).to_numpy()
        width = int(lengths[0]) if lengths.size else getattr(values.type, "list_size", 0)
        if (lengths != width).any():
            at = int((lengths != width).argmax())
            raise BadValueError(at // int(np.prod(shape)), f"has a list of {lengths[at]}, where others have {width}")
        shape.append(width)
        values = values.flatten()


def _is_list_of_texts(values: Any) -> bool:
    if not isinstance(values.type, _LISTS):
        return False
    return is_text(values.type.value_type) or pa.types.is_null(values.type.value_type)


def type_of(values: Any) -> ColumnType | None:
    """Return the type of a column that holds a `simplified` array, or None if the array does not tell."""
    has_gaps = values.null_count > 0
    if pa.types.is_null(values.type):
        return None
    if is_text(values.type):
        return ColumnType("BYTES", (), has_gaps)
    if values.type == MOMENTS:
        return ColumnType(TIMESTAMP, (), has_gaps)
    if _is_list_of_texts(values):
        return ColumnType("BYTES", ANY_LENGTH)
    elements, shape = _elements(values) if isinstance(values.type, _LISTS) else (values, ())
    if not (pa.types.is_integer(elements.type) or pa.types.is_floating(elements.type) or elements.type == pa.bool_()):
        raise TypeError(f"holds {values.type}, which no column can")
    if 0 in shape:
        if len(values):
            raise BadValueError(0, "is an empty list of numbers")
        return None
    return ColumnType(NAMES[np.dtype(elements.type.to_pandas_dtype())], shape, has_gaps)


def _json_lists(values: Any) -> Array:
    """A missing list is taken for an empty one."""
    lists = values.cast(pa.large_list(pa.large_string())).to_pylist()
    for position, texts in enumerate(lists):
        if texts and None in texts:
            raise BadValueError(position, "has a null among its texts")
    return as_texts([as_json_list(texts or []) for texts in lists])


def to_tensor(values: Any, column: ColumnType) -> tuple[Array, Array | None]:
    """Return a `simplified` array as a tensor for a column, and a mask if values are missing. Numbers stay as wide."""
    valid = values.is_valid().to_numpy(zero_copy_only=False) if values.null_count else None
    if column.is_list:
        return _json_lists(values), None
    if column.is_text:
        texts = values if is_text(values.type) else values.cast(pa.string())
        tensor = as_texts([each or b"" for each in texts.cast(pa.large_binary()).to_pylist()])
        return tensor, valid if column.nullable else None
    if column.shape:
        elements, shape = _elements(values)
        return elements.to_numpy(zero_copy_only=False).reshape(len(values), *shape), None
    if values.type == MOMENTS or pa.types.is_null(values.type):
        values = values.cast(pa.int64())
    if valid is None:
        return values.to_numpy(zero_copy_only=False), None
    present = values.drop_null().to_numpy(zero_copy_only=False)
    tensor = np.zeros(len(values), present.dtype)
    tensor[valid] = present
    return tensor, valid


def _nested(tensor: Array) -> Any:
    values = pa.array(tensor.reshape(-1))
    for size in reversed(tensor.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def to_arrow(tensor: Array, valid: Array | None, column: ColumnType) -> Any:
    missing = None if valid is None else ~valid
    if column.is_list:
        return pa.array([json.loads(each) for each in tensor], pa.list_(pa.string()))
    if column.shape:
        return _nested(tensor)
    return pa.array(tensor, pa.string() if column.is_text else MOMENTS if column.is_timestamp else None, missing)
