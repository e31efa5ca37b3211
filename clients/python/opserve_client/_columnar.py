"""Reads columns of pandas, Arrow and Polars, and masked arrays. NumPy alone would hide their missing values."""

from typing import Any

import numpy as np

from opserve_client._wire.tensors import Array


def _library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _holds_plain_floats(value: Any) -> bool:
    """Return whether a pandas column holds plain floats, in which NaN is a value like any other."""
    return isinstance(value.dtype, np.dtype) and value.dtype.kind in "fc"


def _missing_mask(value: Any) -> Any:
    """Return a mask of a column's missing values, or False if it can have none."""
    library = _library_of(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmask(value)
    if library == "pandas" and hasattr(value, "columns"):
        masks = [np.broadcast_to(_missing_mask(column), len(value)) for _, column in value.items()]
        return np.stack(masks, 1) if masks else False
    if library == "pandas" and hasattr(value, "isna"):
        return False if _holds_plain_floats(value) else value.isna()
    if library in ("pyarrow", "polars") and hasattr(value, "is_null"):
        return value.is_null()
    if library == "pyarrow" and hasattr(value, "columns"):
        return np.stack([_missing_mask(column) for column in value.columns], 1)
    if library == "polars" and hasattr(value, "get_columns"):
        return np.stack([_missing_mask(column) for column in value.get_columns()], 1)
    return False


def _check_none_missing(value: Any) -> None:
    missing = np.asarray(_missing_mask(value))
    if missing.any():
        position = [int(index) for index in np.unravel_index(missing.argmax(), missing.shape)]
        raise ValueError(f"its value at {position} is missing; fill or drop such values first")


def _from_arrow_lists(column: Any) -> Array:
    lengths = np.unique(column.value_lengths())
    if len(lengths) > 1:
        raise ValueError(f"its lists have different lengths, such as {lengths[0]} and {lengths[-1]}")
    # An empty column has a width only if its type is a fixed-size list.
    width = int(lengths[0]) if len(lengths) else getattr(column.type, "list_size", 0)
    try:
        values = from_column(column.flatten())
    except ValueError as error:
        raise ValueError(f"in its lists, laid end to end, {error}") from None
    return values.reshape(len(column), width, *values.shape[1:])


def is_columnar(value: Any) -> bool:
    return isinstance(value, np.ma.MaskedArray) or _library_of(value) in ("pandas", "pyarrow", "polars")


def from_column(value: Any) -> Array:
    """Return a column's values. If each is a vector, they become rows. A missing value is a ValueError."""
    _check_none_missing(value)
    if _library_of(value) == "pyarrow":
        column = value.combine_chunks() if hasattr(value, "chunks") else value
        if hasattr(column, "value_lengths"):
            return _from_arrow_lists(column)
    if hasattr(getattr(value, "dtype", None), "pyarrow_dtype"):  # This is a pandas column backed by Arrow.
        return from_column(getattr(value, "array", value).__arrow_array__())
    array = np.asarray(value)
    if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
        return np.array(array.tolist())
    return array
