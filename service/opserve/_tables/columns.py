"""Finds a table's columns by name, and names the tensors in which they travel."""

from collections.abc import Sequence

from opserve._storage.formats.table_schema import KEY, ColumnType, Schema, stored_columns, validated_by
from opserve_client._wire.table_values import COLUMN_PREFIX, VALID_PREFIX
from opserve_kernels._api import FP64, OPS, InvalidArgumentError, names_of, show, suggest

_SEARCHED = OPS["nearest"].datatypes
_VECTORS = f"of vectors of {', '.join(names_of(_SEARCHED))}"


def value_columns(schema: Schema) -> list[str]:
    return [name for name in schema if name != KEY]


def check_column(name: str, known: Sequence[str]) -> None:
    if name not in known:
        listed = ", ".join(known) or "none"
        raise InvalidArgumentError(f"the table has no column {show(name)} (it has {listed}){suggest(name, known)}")


def tensor_name(stored_name: str) -> str:
    if stored_name == KEY:
        return "keys"
    nullable = validated_by(stored_name)
    return COLUMN_PREFIX + stored_name if nullable is None else VALID_PREFIX + nullable


def wanted_columns(schema: Schema, names: Sequence[str] | None) -> Schema:
    """Return the stored columns that a read of these columns gives. None stands for all."""
    known = value_columns(schema)
    for name in names or ():
        check_column(name, known)
    return stored_columns({name: schema[name] for name in (known if names is None else names)})


def chosen_column(schema: Schema, name: str | None, fitting: Sequence[str], needs: str) -> str:
    """Return the column that is named, or the only one of those that fit. `needs` says what makes one fit."""
    if name is not None:
        check_column(name, value_columns(schema))
        return name
    if not fitting:
        raise InvalidArgumentError(f"the table has no column {needs}")
    if len(fitting) > 1:
        raise InvalidArgumentError(f"the argument 'column' must say which of {', '.join(fitting)} is meant")
    return fitting[0]


def _is_searchable(column: ColumnType) -> bool:
    return len(column.shape) == 1 and column.dtype in _SEARCHED


def searched_columns(schema: Schema) -> list[str]:
    """Return the columns that `search` may default to. FP64 ones, often coordinates, count only if all are FP64."""
    vectors = [name for name, column in schema.items() if _is_searchable(column)]
    return [name for name in vectors if schema[name].dtype != FP64] or vectors


def searched_column(schema: Schema, name: str | None) -> str:

    name = chosen_column(schema, name, searched_columns(schema), _VECTORS)
    if not _is_searchable(schema[name]):
        raise InvalidArgumentError(f"search needs a column {_VECTORS}, and {name!r} is not")
    return name
